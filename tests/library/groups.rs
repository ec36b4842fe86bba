//! Groups of unlike calls become one launch.

use std::collections::BTreeSet;

use collbench::DataType::{F32, I8, U32};
use collbench::{Algorithm, Call, Choice, Config, Device, Options, Protocol, ReduceOp};

use crate::{gpu, on_ranks};

fn unlike_calls_share_a_launch(device: &Device) {
    for (nodes, protocol) in
        [1, 2].into_iter().flat_map(|nodes| Protocol::ALL.iter().map(move |&protocol| (nodes, protocol)))
    {
        let config = Config { virtual_nodes: nodes, ..Config::default() };
        on_ranks(device, 3, &config, |rank| {
            let me = rank.number;
            let (floats, bytes) =
                (rank.buffer(&vec![me as f32 + 1.0; 5000]), rank.buffer(&[me as i8 - 5; 33]));
            let (word, words) = (rank.buffer(&[me * 11]), rank.buffer(&[0u32; 3]));
            let mut calls = vec![
                Call::all_reduce(&floats, &floats, 5000, F32, ReduceOp::PreMulSum)
                    .with_scalar(f64::from(me) + 0.5),
                Call::all_reduce(&bytes, &bytes, 33, I8, ReduceOp::Avg),
                Call::all_gather(&word, &words, 1, U32),
            ];
            // Rank 0 sends twice to rank 2, more than a FIFO holds, and once to itself. Rank 1 has no part.
            let messages = [rank.buffer(&vec![me + 100; 300_000]), rank.buffer(&[me + 200])];
            let copy = rank.buffer(&[0u32]);
            match me {
                0 => calls.extend([
                    Call::send(&messages[0], 300_000, U32, 2),
                    Call::receive(&copy, 1, U32, 0),
                    Call::send(&messages[1], 1, U32, 2),
                    Call::send(&messages[1], 1, U32, 0),
                ]),
                2 => {
                    calls = [
                        vec![
                            Call::receive(&messages[0], 300_000, U32, 0),
                            Call::receive(&messages[1], 1, U32, 0),
                        ],
                        calls,
                    ]
                    .concat()
                }
                _ => {}
            }
            let mut options = Options::default();
            (options.protocol, options.channels) = (Some(protocol), Some(6));
            rank.communicator.prepare(&calls, &options).unwrap().launch(&mut rank.stream).unwrap();

            assert_eq!(rank.read::<f32>(&floats), [0.5 + 3.0 + 7.5; 5000]);
            assert_eq!(rank.read::<i8>(&bytes), [-4; 33]);
            assert_eq!(rank.read::<u32>(&words), [0, 11, 22]);
            assert!(rank.read::<u32>(&messages[0]).iter().all(|&value| value == 100 + me % 2));
            assert_eq!(rank.read::<u32>(&messages[1]), [200 + me % 2]);
            assert_eq!(rank.read::<u32>(&copy), [if me == 0 { 200 } else { 0 }]);
        });
    }
}

#[test]
fn unlike_calls_share_a_launch_on_the_host() {
    unlike_calls_share_a_launch(&Device::cpu_shuffled(5));
}

#[test]
#[ignore = "needs a GPU"]
fn unlike_calls_share_a_launch_on_the_gpu() {
    unlike_calls_share_a_launch(&gpu());
}

#[test]
fn small_calls_are_spread_over_the_channels() {
    on_ranks(&Device::cpu(), 2, &Config::default(), |rank| {
        let buffers: Vec<_> = (0..8u32).map(|call| rank.buffer(&[call])).collect();
        let calls: Vec<Call> =
            buffers.iter().map(|buffer| Call::all_reduce(buffer, buffer, 1, U32, ReduceOp::Sum)).collect();
        let mut options = Options::default();
        (options.algorithm, options.channels, options.traced) =
            (Choice::BuiltIn(Algorithm::Ring), Some(4), true);
        let group = rank.communicator.prepare(&calls, &options).unwrap();
        group.launch(&mut rank.stream).unwrap();
        assert!(buffers.iter().zip(0..).all(|(buffer, call)| rank.read::<u32>(buffer) == [2 * call]));
        let channels: BTreeSet<u32> = group.trace().unwrap().kernel.iter().map(|step| step.channel).collect();
        assert_eq!((group.used().channels, channels.len()), (4, 4));
    });
}
