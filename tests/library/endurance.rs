//! Many operations back to back on one communicator, mixing everything, while LL's flags keep coming round.

use collbench::DataType::U32;
use collbench::ReduceOp::Sum;
use collbench::{Algorithm, Call, Choice, Config, Device, Error, Options, Protocol};
use fastrand::Rng;

use crate::{gpu, on_ranks};

const RANKS: u32 = 4;
/// Each has buffers of its own and runs once in a round, so that every result is seen.
const OPERATIONS: usize = 500;

fn value(round: u32, rank: u32, element: usize) -> u32 {
    (element as u32 ^ round << 22)
        .wrapping_mul(0x9e37_79b9)
        .rotate_left(7 * rank + 5)
        .wrapping_mul(2 * rank + 3)
}

/// What output element `at` of `rank` must hold, for an operation on `count` elements a rank from `first` on.
fn wanted(collective: u32, round: u32, rank: u32, first: usize, count: usize, at: usize) -> Option<u32> {
    let sum =
        |element| (0..RANKS).fold(0u32, |sum, rank| sum.wrapping_add(value(round, rank, first + element)));
    let own = rank as usize * count;
    match collective {
        0 => Some(sum(at)),
        1 => Some(value(round, (at / count) as u32, first + at % count)),
        2 => (at < count).then(|| sum(own + at)),
        3 => Some(value(round, (at / count) as u32, first + own + at % count)),
        _ => Some(value(round, 1, first + at)),
    }
}

fn every_result_is_exact(device: &Device, nodes: u32, rounds: u32) {
    let mut config = Config::default();
    (config.virtual_nodes, config.test_hooks.ll_flag_bits) = (nodes, 4);
    on_ranks(device, RANKS as usize, &config, |rank| {
        let mut rng = Rng::with_seed(100_000);
        // Long messages leave flags in lines that the many short ones do not overwrite.
        let counts: Vec<usize> =
            (0..OPERATIONS).map(|_| rng.choice([4, 30, 30, 300, 300, 8000]).unwrap()).collect();
        let counts: Vec<usize> = counts.into_iter().map(|most| rng.usize(1..most)).collect();
        let elements = counts.iter().sum::<usize>() * RANKS as usize;
        let (inputs, outputs) = (rank.buffer(&vec![0u32; elements]), rank.buffer(&vec![0u32; elements]));

        let (mut operations, mut first) = (Vec::new(), 0);
        for count in counts {
            let (block, whole) = (count as u64, count as u64 * u64::from(RANKS));
            let [input, output] =
                [&inputs, &outputs].map(|buffer| buffer.slice(4 * first as u64, 4 * whole).unwrap());
            let collective = rng.u32(..5);
            let call = match collective {
                0 => Call::all_reduce(&input, &output, whole, U32, Sum),
                1 => Call::all_gather(&input, &output, block, U32),
                2 => Call::reduce_scatter(&input, &output, block, U32, Sum),
                3 => Call::all_to_all(&input, &output, block, U32),
                _ => Call::broadcast(Some(&input), &output, whole, U32, 1),
            };
            let prepared = loop {
                let options = Options {
                    algorithm: Choice::BuiltIn(*rng.choice(&Algorithm::NATIVE).unwrap()),
                    protocol: rng.choice(Protocol::ALL).copied(),
                    channels: Some(rng.u32(1..=4)),
                    zero_copy: rng.bool(),
                    ..Options::default()
                };
                match rank.communicator.prepare(std::slice::from_ref(&call), &options) {
                    Err(Error::Unsupported(_)) => continue,
                    outcome => break outcome.unwrap(),
                }
            };
            operations.push((prepared, collective, first, count));
            first += whole as usize;
        }

        for round in 0..rounds {
            let fresh: Vec<u32> = (0..elements).map(|element| value(round, rank.number, element)).collect();
            rank.stream.write(&inputs, bytemuck::cast_slice(&fresh)).unwrap();
            rng.shuffle(&mut operations);
            operations.iter().for_each(|(prepared, ..)| prepared.launch(&mut rank.stream).unwrap());
            let found = rank.read::<u32>(&outputs);
            for (prepared, collective, first, count) in &operations {
                let right = |at| {
                    wanted(*collective, round, rank.number, *first, *count, at)
                        .is_none_or(|wanted| found[first + at] == wanted)
                };
                assert!(
                    (0..count * RANKS as usize).all(right),
                    "round {round}: collective {collective} of {count} with {:?}",
                    prepared.used()
                );
            }
        }
    });
}

#[test]
fn mixed_operations_stay_exact_on_the_host() {
    every_result_is_exact(&Device::cpu(), 2, 4);
}

#[test]
#[ignore = "needs a GPU"]
fn a_hundred_thousand_mixed_operations_stay_exact_on_the_gpu() {
    every_result_is_exact(&gpu(), 1, 200);
    every_result_is_exact(&gpu(), 2, 20);
}
