//! Step times blame the right wait, and lie on the host's clock.

use std::sync::Barrier;
use std::time::{Duration, SystemTime};

use collbench::{Call, Config, DataType, Device, Direction, Options, Protocol};

use crate::{gpu, on_ranks};

const DELAY: Duration = Duration::from_millis(200);
const RECV_WAIT: usize = 1;
const SEND_WAIT: usize = 2;

fn wall_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64
}

/// Rank 0 sends more than the FIFOs hold to rank 1, and one of the two is late.
fn a_late_peer_shows_as_the_right_wait(device: &Device) {
    const BYTES: u64 = 4 << 20;
    for (nodes, &protocol) in
        [1, 2].into_iter().flat_map(|nodes| Protocol::ALL.iter().map(move |protocol| (nodes, protocol)))
    {
        let (mut config, launched) = (Config::default(), Barrier::new(2));
        config.virtual_nodes = nodes;
        // A GPU's default would hold all the bytes.
        for fifo_bytes in
            [&mut config.ll_fifo_bytes, &mut config.ll128_fifo_bytes, &mut config.simple_fifo_bytes]
        {
            *fifo_bytes = Some(BYTES / 8);
        }
        on_ranks(device, 2, &config, |rank| {
            let (me, buffer) = (rank.number, rank.buffer(&vec![1u8; BYTES as usize]));
            let call = if me == 0 {
                Call::send(&buffer, BYTES, DataType::U8, 1)
            } else {
                Call::receive(&buffer, BYTES, DataType::U8, 0)
            };
            let mut options = Options::default();
            (options.protocol, options.channels, options.zero_copy, options.traced) =
                (Some(protocol), Some(1), false, true);
            let transfer = rank.communicator.prepare(&[call], &options).unwrap();
            for (late, phase) in [(0, RECV_WAIT), (1, SEND_WAIT)] {
                launched.wait();
                if me == late {
                    std::thread::sleep(DELAY);
                }
                let began_ns = wall_ns();
                transfer.launch(&mut rank.stream).unwrap();
                rank.stream.synchronize().unwrap();
                let (trace, ended_ns) = (transfer.trace().unwrap(), wall_ns());

                let slack_ns = 5_000_000;
                assert!(
                    trace.kernel.iter().all(
                        |step| step.start_ns + slack_ns > began_ns && step.end_ns() < ended_ns + slack_ns
                    )
                );
                assert_eq!(trace.kernel.iter().map(|step| step.bytes).sum::<u64>(), BYTES);
                assert_eq!(trace.proxy.len(), if nodes == 2 { trace.kernel.len() } else { 0 });
                assert!(trace.proxy.iter().all(|step| (step.direction == Direction::Send) == (me == 0)));
                if me != late {
                    let half_ns = DELAY.as_nanos() as u64 / 2;
                    assert!(
                        trace.kernel.iter().any(|step| step.phase_ns[phase] > half_ns),
                        "{protocol} on {nodes} nodes"
                    );
                    // A receiving proxy waits for the data, and a sending one for the peer's credit.
                    assert!(
                        nodes == 1 || trace.proxy.iter().any(|step| step.phase_ns[late as usize] > half_ns)
                    );
                }
            }
        });
    }
}

#[test]
fn a_late_peer_shows_as_the_right_wait_on_the_host() {
    a_late_peer_shows_as_the_right_wait(&Device::cpu());
}

#[test]
#[ignore = "needs a GPU"]
fn a_late_peer_shows_as_the_right_wait_on_the_gpu() {
    a_late_peer_shows_as_the_right_wait(&gpu());
}
