//! Fuzz targets for what the fabric hears from a peer: control messages, and the contact that it offers. They need no
//! libfabric.

use std::sync::atomic::Ordering;

use bytemuck::pod_read_unaligned;
use collbench_schedule::{AddressEntry, FIFO_SLOTS};
use collbench_testing::fuzz::run;

use super::*;
use crate::device::Device;
use crate::transport::fifo::HalfSpec;
use crate::transport::proxy::fuzz::{SLOT_BYTES, fifos, spec};

const SECRET: [u64; 2] = [7, 9];

/// It has no adapter, and receives on connections 0 and 1.
fn fabric() -> Fabric {
    let provider = Provider {
        version: String::new(),
        name: String::new(),
        rdma_obstacle: None,
        is_ordered: false,
        has_gpu_memory: false,
        message_bytes: SLOT_BYTES,
        adapters: Vec::new(),
        entries: Vec::new(),
    };
    let path = RemoteEnd { adapter: 0, peer: endpoint::Peer::default(), secret: SECRET };
    let receivers = BTreeMap::from([0, 1].map(|name| (name, Receiver::new(path))));
    Fabric { secret: SECRET, receivers, ..Fabric::new(Arc::new(provider), Duration::MAX).unwrap() }
}

/// A receiver may publish only the unbroken run of messages of which it has been told by a holder of the secret.
#[test]
fn fuzz_fabric_control_messages() {
    let control = |secret, is_credit, name, number, bytes| Notification {
        secret,
        is_credit,
        message: MessageHeader { name, number, bytes },
    };
    let controls = [
        control(SECRET, 0, 0, 2, 24),
        control([7, 8], 0, 0, 3, 8),
        control(SECRET, 0, 1, 1, 48),
        control(SECRET, 1, 2, 12, 0),
        control(SECRET, 0, 0, 1, 0),
    ];
    let seed: &[u8] = bytemuck::cast_slice(&controls);
    run(&[seed], |bytes| {
        let shadowed = HalfSpec { has_shadows: true, ..spec(Direction::Recv) };
        let specs = [spec(Direction::Recv), shadowed, spec(Direction::Send)];
        let halves = Half::allocate(&Device::cpu(), &specs).unwrap();
        let (mut fabric, mut fifos, mut told) = (fabric(), fifos(&halves), BTreeSet::new());
        for control in bytes.chunks_exact(size_of::<Notification>()).map(pod_read_unaligned::<Notification>) {
            let MessageHeader { name, number, bytes } = control.message;
            if control.secret == SECRET && control.is_credit == 0 && bytes <= SLOT_BYTES {
                told.insert((name, number));
            }
            if fabric.handle(Completion::Received(control), &mut fifos).is_err() {
                assert_eq!(control.secret, SECRET, "a stranger stopped the proxy");
                break;
            }
        }
        let published = [0, 1, 2].map(|name| halves[name].tail().load(Ordering::Acquire));
        for (name, &last) in (0..).zip(&published[..2]) {
            assert!(last <= FIFO_SLOTS && (1..=last).all(|number| told.contains(&(name, number))));
        }
        // The sender lies behind the receivers' slots, where an overrun would land.
        assert_eq!(published[2], 0);
        assert!(bytes != seed || published == [2, 1, 0]);
    });
}

#[test]
fn fuzz_fabric_contact() {
    let entry = |offset| AddressEntry { buffer: Remote::default(), offset, bytes: 64, pass_stride: 128 };
    let mut targets = AddressTable::default();
    targets.push(vec![entry(0), entry(64)], 3);
    targets.push(vec![entry(384)], 1);
    let seed = postcard::to_stdvec(&Contact { address: vec![2; 16], secret: SECRET, targets }).unwrap();
    run(&[&seed], |bytes| {
        let Ok(Contact { targets, .. }) = postcard::from_bytes(bytes) else { return };
        let entries = (0..8).chain([targets.messages(), u64::MAX]).filter_map(|number| targets.entry(number));
        let places = Vec::from_iter(entries.map(|entry| entry.buffer.at(entry.offset).address));
        assert!(bytes != seed || places[..7] == [0, 64, 128, 192, 256, 320, 384]);
    });
}
