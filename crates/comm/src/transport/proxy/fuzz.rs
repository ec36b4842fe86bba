//! A fuzz target for what a proxy hears from a peer that knows its secret: messages, and credits.

use std::io::Write;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use collbench_core::collective::Protocol;
use collbench_core::event::Direction;
use collbench_schedule::flat::Wire;
use collbench_testing::fuzz::say;

use super::{Fifos, MessageHeader, Receiving, Sending, Service};
use crate::device::Device;
use crate::transport::Tcp;
use crate::transport::fifo::{Half, HalfSpec};

pub const SLOT_BYTES: u64 = 64;
const PATIENCE: Duration = Duration::from_secs(60);
const ROUNDS: usize = 8;

/// What TCP offers: an address, a secret and an id.
type Contact = (SocketAddr, [u64; 2], u64);

pub fn spec(direction: Direction) -> HalfSpec {
    HalfSpec {
        direction,
        proxied: true,
        adapter: 0,
        on_host: true,
        is_exported: false,
        has_slots: true,
        slot_bytes: SLOT_BYTES,
        has_shadows: false,
    }
}

pub fn wire(protocol: Protocol) -> Wire {
    Wire { protocol, slot_bytes: SLOT_BYTES, flag_mask: 0xff }
}

/// Receives on connections 0, under Simple, and 1, under LL, and sends on 2.
pub fn fifos(halves: &[Half]) -> Fifos {
    let receiver = |name: u64, protocol| {
        (name, Receiving::new(halves[name as usize].clone(), wire(protocol), Arc::default()))
    };
    let sender = Sending::new(halves[2].clone(), wire(Protocol::Simple), Arc::default(), 1, 0);
    Fifos {
        senders: [(2, sender)].into(),
        receivers: [receiver(0, Protocol::Simple), receiver(1, Protocol::Ll)].into(),
        active_senders: [(2, u32::MAX)].into(),
        ..Fifos::default()
    }
}

/// Also gives its own contact.
fn serve(halves: &[Half], peer: SocketAddr) -> (Service, Contact) {
    let network = Box::new(Tcp::listen(Ipv4Addr::LOCALHOST.into(), PATIENCE).unwrap());
    let mut service = Service { network, fifos: fifos(halves) };
    let theirs = postcard::to_stdvec::<Contact>(&(peer, [0; 2], 0)).unwrap();
    (0..3).for_each(|name| service.network.join(name, &halves[name as usize], &theirs).unwrap());
    let contact = postcard::from_bytes(&service.network.offer(&halves[0]).unwrap()).unwrap();
    (service, contact)
}

#[test]
fn fuzz_proxy() {
    let message = |name, number, bytes| {
        [bytemuck::bytes_of(&MessageHeader { name, number, bytes }), &vec![7; bytes as usize]].concat()
    };
    let seed = [message(0, 1, 24), message(1, 1, 48), message(0, 2, 0), message(2, 1, 0)].concat();
    let peer = TcpListener::bind("127.0.0.1:0").unwrap();
    collbench_testing::fuzz::run(&[&seed], |bytes| {
        let specs = [Direction::Recv, Direction::Recv, Direction::Send].map(spec);
        let halves = Half::allocate(&Device::cpu(), &specs).unwrap();
        let (mut service, (address, [name, number], _)) = serve(&halves, peer.local_addr().unwrap());
        let _credits = say(&peer, bytes);
        let mut messages = TcpStream::connect(address).unwrap();
        socket2::SockRef::from(&messages).set_linger(Some(Duration::ZERO)).unwrap();
        messages
            .write_all(&[bytemuck::bytes_of(&MessageHeader { name, number, bytes: 0 }), bytes].concat())
            .unwrap();
        // The seed must arrive, however slow the machine is.
        let (began, is_due) =
            (Instant::now(), || bytes == seed && halves[1].tail().load(Ordering::Acquire) == 0);
        for _ in (0..).take_while(|&round| round < ROUNDS || is_due() && began.elapsed() < PATIENCE) {
            if service.round().is_err() {
                break;
            }
            // As a kernel that takes whatever comes.
            halves[..2]
                .iter()
                .for_each(|half| half.head().store(half.tail().load(Ordering::Acquire), Ordering::Release));
        }
        assert!(!is_due());
        // It lies behind the receivers' slots, where an overrun would land.
        assert_eq!(halves[2].tail().load(Ordering::Acquire), 0);
    });
}
