//! One suite for every way in which ranks on the host are joined: shared memory, TCP and libfabric's tcp provider.

use std::collections::BTreeSet;

use collbench::{Call, Communicator, Config, DataType, Device, Direction, Options, Protocol, Transport};

use crate::process::Process;
use crate::{ENDLESS, Row, Site, all_succeed, command};

const PROVIDER: &str = "FI_PROVIDER=tcp";
const GIB: u64 = 1 << 30;

macro_rules! suite {
    ($module:ident, $transport:ident $(, $ignored:meta)?) => {
        mod $module {
            use super::*;

            #[test]
            $(#[$ignored])?
            fn every_protocol_is_exact_and_timed() {
                super::every_protocol_is_exact_and_timed(Transport::$transport);
            }

            #[test]
            $(#[$ignored])?
            fn a_killed_peer_is_named() {
                super::a_killed_peer_is_named(Transport::$transport);
            }

            #[test]
            $(#[$ignored])?
            fn a_stalled_peer_is_waited_for() {
                super::a_stalled_peer_is_waited_for(Transport::$transport);
            }

            #[test]
            $(#[$ignored])?
            fn a_message_over_1_gib_arrives() {
                super::a_message_over_1_gib_arrives(Transport::$transport);
            }
        }
    };
}

suite!(shm, Shm);
suite!(tcp, Tcp);
suite!(real_fabric, Fabric, ignore = "needs libfabric");

fn every_protocol_is_exact_and_timed(transport: Transport) {
    let site = Site::new();
    let axes = "--collectives allreduce,sendrecv --algorithms ring,direct --channels 2 --sizes 12,300000";
    let arguments =
        format!("--backend cpu --transport {transport} {axes} --buffers plain,registered --cell-time 1ms");
    all_succeed(&site.run(&arguments, &[PROVIDER; 2]));
    let rows = Vec::from_iter(site.rows().into_iter().filter(|row| row["status"] != "skipped"));
    let values =
        |column: &str| Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| row[column].as_str())));
    assert_eq!((rows.len(), values("status"), values("transport")), (36, vec!["ok"], vec![transport.name()]));
    assert_eq!(values("protocol_used"), ["ll", "ll128", "simple"]);

    let (steps, has_proxy) = (site.table("steps.csv"), transport != Transport::Shm);
    for row in &rows {
        let is_proxys = |step: &&Row| step["cell"] == row["cell"] && step["source"] == "proxy";
        let phases = BTreeSet::from_iter(steps.iter().filter(is_proxys).map(|step| step["phase"].as_str()));
        let all =
            ["recv_flush", "recv_gpu_wait", "recv_wait", "send_gpu_wait", "send_peer_wait", "send_wire"];
        assert_eq!(Vec::from_iter(phases), all[..if has_proxy { 6 } else { 0 }], "{row:?}");

        let has_parcels =
            row["protocol"] == "simple" && (row["algorithm"] == "ring" || row["collective"] == "sendrecv");
        let passage = ["zero copy on the network", "staged on the network", "nothing was registered"];
        let expected = passage[if has_proxy { usize::from(!has_parcels) } else { 2 }];
        let said = passage.into_iter().find(|words| row["note"].contains(words));
        assert_eq!(said, (row["buffers"] == "registered").then_some(expected), "{row:?}");
    }
}

fn a_killed_peer_is_named(transport: Transport) {
    let site = Site::new();
    // Longer than a test waits, so it is not the time-out that ends the survivor.
    let arguments = format!("{ENDLESS} --transport {transport} --buffers plain,registered --timeout 1h");
    let mut processes = site.start(&arguments, &[PROVIDER; 2]);
    site.wait_for_rows(6);
    let victim = processes.remove(1);
    victim.signal(libc::SIGKILL);
    processes.remove(0).wait().assert(1, "rank 1 on ");
    victim.wait();
    assert_eq!(site.distinct("status transport"), [format!("ok {transport}")]);
}

/// The sender of a registered broadcast may not write before its receiver has begun. Each time-out ends a communicator.
fn a_stalled_peer_is_waited_for(transport: Transport) {
    let site = Site::new();
    let cells = "--collectives broadcast --algorithms ring --protocols simple --channels 1 --sizes 64K,128K";
    let arguments = format!("--backend cpu --transport {transport} {cells} --buffers registered");
    site.run(&format!("{arguments} --plant-fault stall --timeout 300ms"), &[PROVIDER; 2])[0].assert(1, "");
    let awaited = if transport == Transport::Shm { "data from" } else { "a free slot at" };
    let is_named = |row: &&Row| row["note"].contains(&format!("rank 0 waited for {awaited} rank 1"));
    assert_eq!(
        (site.rows().iter().filter(is_named).count(), site.distinct("status")),
        (2, vec!["timeout".into()])
    );
}

fn a_message_over_1_gib_arrives(transport: Transport) {
    if transport == Transport::Fabric && std::env::var("FI_PROVIDER").as_deref() != Ok("tcp") {
        // Threads cannot safely change their environment, so the test starts itself again.
        let (binary, test) = (std::env::current_exe().unwrap(), std::thread::current());
        let line = format!("env {PROVIDER} {} --ignored --exact {}", binary.display(), test.name().unwrap());
        let ended = Process::start(command(&line)).wait();
        return assert!(ended.stdout.contains(" 1 passed"), "{}{}", ended.stdout, ended.stderr);
    }
    let config = Config { transport: Some(transport), ..Config::default() };
    let communicators = Communicator::local(&[Device::cpu(), Device::cpu()], &config).unwrap();
    let threads =
        Vec::from_iter(communicators.into_iter().map(|each| std::thread::spawn(|| carry_over_1_gib(each))));
    let expected = if transport == Transport::Shm { &[][..] } else { &[GIB, 4104] };
    threads.into_iter().for_each(|thread| assert_eq!(thread.join().unwrap(), expected));
}

/// Rank 0 sends to rank 1, which checks every byte. Returns the sizes of the proxy's messages.
fn carry_over_1_gib(mut communicator: Communicator) -> Vec<u64> {
    const BYTES: u64 = GIB + 4104;
    const PIECE: u64 = 1 << 20;
    let (rank, device) = (communicator.rank(), communicator.device().clone());
    let (buffer, mut stream) = (device.alloc(BYTES).unwrap(), device.stream().unwrap());
    // Each piece has its offset at both ends and zeros between, so most of the sender's pages take no memory.
    let pieces = || (0..BYTES).step_by(PIECE as usize).map(|offset| (offset, PIECE.min(BYTES - offset)));
    let mark = |offset: u64| (!offset).to_le_bytes();
    for (offset, bytes) in pieces().filter(|_| rank == 0) {
        for end in [offset, offset + bytes - 8] {
            stream.write(&buffer.slice(end, 8).unwrap(), &mark(offset)).unwrap();
        }
    }
    let call = [Call::send, Call::receive][rank as usize](&buffer, BYTES, DataType::U8, 1 - rank);
    let mut options = Options::default();
    (options.protocol, options.channels) = (Some(Protocol::Simple), Some(1));
    (options.registered, options.traced) = (true, true);
    let prepared = communicator.prepare(&[call], &options).unwrap();
    prepared.launch(&mut stream).and_then(|()| stream.synchronize()).unwrap();

    let zeros = vec![0; PIECE as usize];
    for (offset, bytes) in pieces().filter(|_| rank == 1) {
        let found = stream.read(&buffer.slice(offset, bytes).unwrap()).unwrap();
        let (first, (between, last)) = (&found[..8], found[8..].split_at(bytes as usize - 16));
        assert!([first, last] == [mark(offset); 2] && between == &zeros[..between.len()], "at {offset}");
    }
    let steps = prepared.trace().unwrap().proxy;
    assert!(steps.iter().all(|step| step.direction == [Direction::Send, Direction::Recv][rank as usize]));
    steps.iter().map(|step| step.bytes).collect()
}
