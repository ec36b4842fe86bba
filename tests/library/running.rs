//! `run` gives right results on any buffers, waits for nobody, and names ranks that disagree.

use std::sync::Barrier;
use std::time::Duration;

use collbench::DataType::{F32, U8, U32};
use collbench::ReduceOp::{Max, Sum};
use collbench::{Buffer, Call, Config, Device, Error, MscclFile};
use fastrand::Rng;

use crate::{Rank, gpu, on_ranks};

fn value(rank: u32, index: usize) -> u8 {
    (index % 251) as u8 ^ (rank as u8).wrapping_mul(37)
}

/// A buffer of this rank's values that starts anywhere.
fn filled(rank: &mut Rank, bytes: usize, own: &mut Rng) -> Buffer {
    let (number, offset) = (rank.number, if own.bool() { 0 } else { own.usize(..20) });
    let values = std::iter::repeat_n(0, offset).chain((0..bytes).map(|index| value(number, index)));
    rank.buffer(&Vec::from_iter(values)).slice(offset as u64, bytes as u64).unwrap()
}

/// Each rank draws its own alignments and placement. Sizes come back, so that programs are used again.
pub fn any_call_on_any_buffers(rank: &mut Rank, largest: usize) {
    let (me, ranks) = (rank.number, rank.communicator.ranks());
    let (mut shared, mut own, n) =
        (Rng::with_seed(ranks.into()), Rng::with_seed(100 + u64::from(me)), ranks as usize);
    let sum = |index: usize| (0..ranks).fold(0u8, |sum, from| sum.wrapping_add(value(from, index)));
    for turn in 0..120 {
        let size = shared.choice([0, 1, 48, 4099, 1 << 16, largest]).unwrap();
        let (count, root, in_place) = (size as u64, shared.u32(..ranks), own.bool());
        let (whole, other) = (filled(rank, n * size, &mut own), filled(rank, n * size, &mut own));
        let output = if in_place { &whole } else { &other };
        let block = |buffer: &Buffer| buffer.slice(u64::from(me) * count, count).unwrap();
        let (mine, at) = (me as usize * size, |index: usize| ((index / size) as u32, index % size));
        let (call, result, bytes, expected): (_, _, _, &dyn Fn(usize) -> u8) = match turn % 8 {
            0 => (Call::all_reduce(&whole, output, count, U8, Sum), output.clone(), size, &sum),
            1 => (Call::reduce_scatter(&whole, &block(output), count, U8, Sum), block(output), size, &|i| {
                sum(mine + i)
            }),
            2 => (Call::all_gather(&block(&whole), output, count, U8), output.clone(), n * size, &|i| {
                value(at(i).0, i)
            }),
            3 => (Call::all_to_all(&whole, output, count, U8), output.clone(), n * size, &|i| {
                value(at(i).0, mine + at(i).1)
            }),
            4 => (Call::broadcast(Some(&whole), output, count, U8, root), output.clone(), size, &|i| {
                value(root, i)
            }),
            5 => (Call::reduce(&whole, Some(output), count, U8, Sum, root), output.clone(), size, &|i| {
                if me == root { sum(i) } else { value(me, i) }
            }),
            6 => (
                Call::gather(&block(&whole), Some(output), count, U8, root),
                output.clone(),
                n * size,
                &|i| value(if me == root { at(i).0 } else { me }, i),
            ),
            _ => (Call::scatter(Some(&whole), &block(output), count, U8, root), block(output), size, &|i| {
                value(root, mine + i)
            }),
        };
        rank.communicator.run(&[call], &mut rank.stream).unwrap();
        let found = rank.read::<u8>(&result);
        let wrong = (0..bytes).find(|&index| found[index] != expected(index));
        assert_eq!(wrong, None, "turn {turn}: {size} bytes on rank {me} of {ranks}");
    }
}

/// It takes several launches, and each rank lists its transfers in another order.
pub fn a_long_mixed_group(rank: &mut Rank) {
    const EACH: u32 = 40;
    let (me, ranks) = (rank.number, rank.communicator.ranks());
    let sums = Vec::from_iter((0..EACH).map(|index| rank.buffer(&[index + me])));
    let mut calls = Vec::from_iter(sums.iter().map(|sum| Call::all_reduce(sum, sum, 1, U32, Max)));
    let mut received = Vec::new();
    for peer in (0..ranks).map(|step| (step + 2 * me) % ranks) {
        for index in 0..EACH {
            let (input, output) = (rank.buffer(&[[me, peer, index]; 3000]), rank.buffer(&[0u32; 9000]));
            calls.extend([Call::receive(&output, 9000, U32, peer), Call::send(&input, 9000, U32, peer)]);
            received.push((output, [peer, me, index]));
        }
    }
    let (sends, receives) =
        (Vec::from_iter((0..ranks.into()).map(|to: u64| to + 1)), vec![u64::from(me) + 1; ranks as usize]);
    let (input, output) = (rank.buffer(&[me; 64]), rank.buffer(&[0u32; 64]));
    calls.push(Call::all_to_all_v(&input, &output, &sends, &receives, U32));
    rank.communicator.run(&calls, &mut rank.stream).unwrap();
    (0..).zip(sums).for_each(|(index, sum)| assert_eq!(rank.read::<u32>(&sum), [index + ranks - 1]));
    received
        .into_iter()
        .for_each(|(output, expected)| assert_eq!(rank.read::<[u32; 3]>(&output), [expected; 3000]));
    let expected = Vec::from_iter((0..ranks).flat_map(|from| vec![from; me as usize + 1]));
    assert_eq!(rank.read::<u32>(&output)[..expected.len()], expected);
}

/// Each rank makes all of its calls while the others make none. The sizes are new, and outnumber the cache.
fn later_calls_wait_for_nobody(device: &Device) {
    const SIZES: u64 = 1100;
    let turn = Barrier::new(2);
    on_ranks(device, 2, &Config::default(), |rank| {
        let (input, outputs) = (
            rank.buffer(&[rank.number as u8 + 1; SIZES as usize]),
            rank.buffer(&vec![0u8; (SIZES * SIZES) as usize]),
        );
        let output = |size| outputs.slice(size * SIZES, size).unwrap();
        let sum = |rank: &mut Rank, size| {
            rank.communicator
                .run(&[Call::all_reduce(&input, &output(size), size, U8, Sum)], &mut rank.stream)
                .unwrap()
        };
        for size in [1, SIZES - 1] {
            sum(rank, size);
        }
        rank.stream.synchronize().unwrap();
        // A GPU's queue holds about a thousand launches.
        for sizes in [2..400, 400..800, 800..SIZES] {
            for runner in 0..2 {
                sizes
                    .clone()
                    .filter(|_| runner == rank.number)
                    .collect::<Vec<_>>()
                    .into_iter()
                    .for_each(|size| sum(rank, size));
                turn.wait();
            }
        }
        for size in 1..SIZES {
            assert_eq!(rank.read::<u8>(&output(size)), vec![3; size as usize]);
        }
    });
}

/// Rank 1 makes the `odd` call, and the others the `usual`. All have made both before, so none needs to connect.
fn disagreement(device: &Device, usual: fn(&Buffer) -> Call, odd: fn(&Buffer) -> Call, expected: [&str; 2]) {
    let warm = Barrier::new(3);
    on_ranks(device, 3, &Config { timeout: Duration::from_secs(600), ..Config::default() }, |rank| {
        let buffer = rank.buffer(&vec![0u8; 1 << 20]);
        [usual, odd]
            .iter()
            .for_each(|call| rank.communicator.run(&[call(&buffer)], &mut rank.stream).unwrap());
        rank.stream.synchronize().unwrap();
        warm.wait();
        let outcome =
            rank.communicator.run(&[if rank.number == 1 { odd } else { usual }(&buffer)], &mut rank.stream);
        let Err(Error::Failed(message)) = outcome.and_then(|()| rank.stream.synchronize()) else {
            panic!("it passed")
        };
        let named =
            ["the ranks disagree on collective 2: ", &format!("rank 1 has {}", expected[1]), expected[0]]
                .map(String::from);
        assert!(named.iter().all(|part| message.contains(part)), "{message}");
    });
}

fn ranks_that_disagree_are_named(device: &Device) {
    let small = |buffer: &Buffer| Call::all_reduce(buffer, buffer, 4, U32, Sum);
    // The same messages would pass, with another meaning.
    let as_floats = |buffer: &Buffer| Call::all_reduce(buffer, buffer, 4, F32, Sum);
    disagreement(device, small, as_floats, ["allreduce of 4 u32 with sum", "allreduce of 4 f32 with sum"]);
    let large = |buffer: &Buffer| Call::all_reduce(buffer, buffer, 1 << 18, U32, Sum);
    let less_large = |buffer: &Buffer| Call::all_reduce(buffer, buffer, 1 << 17, U32, Sum);
    disagreement(device, large, less_large, ["allreduce of 262144 u32", "allreduce of 131072 u32"]);
    let broadcast = |buffer: &Buffer| Call::broadcast(Some(buffer), buffer, 4, U32, 1);
    disagreement(device, small, broadcast, ["allreduce of 4 u32", "broadcast of 4 u32 at root 1"]);

    on_ranks(device, 2, &Config { timeout: Duration::from_secs(600), ..Config::default() }, |rank| {
        let buffer = rank.buffer(&[0u8]);
        let outcome = rank.communicator.run(&[Call::send(&buffer, 1, U8, 1 - rank.number)], &mut rank.stream);
        assert_eq!(
            outcome.and_then(|()| rank.stream.synchronize()).unwrap_err().to_string(),
            "the ranks disagree on transfer 0 from rank 0 to rank 1: rank 0 has sendrecv of 1 u8, and rank 1 has nothing \
             to match it"
        );
    });
}

fn running_works(device: &Device, largest: usize) {
    for (ranks, virtual_nodes) in [(1, 1), (2, 1), (3, 1), (5, 1), (4, 2)] {
        on_ranks(device, ranks, &Config { virtual_nodes, ..Config::default() }, |rank| {
            any_call_on_any_buffers(rank, largest);
            a_long_mixed_group(rank);
        });
    }
    later_calls_wait_for_nobody(device);
    ranks_that_disagree_are_named(device);
}

#[test]
fn running_works_on_the_host() {
    running_works(&Device::cpu(), 100_003);
}

#[test]
fn running_works_with_steps_in_any_order() {
    on_ranks(&Device::cpu_shuffled(5), 3, &Config::default(), |rank| any_call_on_any_buffers(rank, 70_001));
}

#[test]
#[ignore = "needs a GPU"]
fn running_works_on_the_gpu() {
    running_works(&gpu(), 300_016);
}

#[test]
fn a_first_call_that_disagrees_is_named_too() {
    on_ranks(&Device::cpu(), 2, &Config { timeout: Duration::from_secs(600), ..Config::default() }, |rank| {
        let buffer = rank.buffer(&[0u8; 8]);
        let call = match rank.number {
            0 => Call::all_reduce(&buffer, &buffer, 8, U8, Sum),
            _ => Call::broadcast(Some(&buffer), &buffer, 8, U8, 0),
        };
        let outcome =
            rank.communicator.run(&[call], &mut rank.stream).and_then(|()| rank.stream.synchronize());
        let message = outcome.unwrap_err().to_string();
        assert!(
            message.contains("rank 0 has allreduce of 8 u8") && message.contains("rank 1 has broadcast"),
            "{message}"
        );
    });
}

/// A rank without the file chooses otherwise, which shows that the others took it.
#[test]
fn run_takes_an_msccl_file_that_fits() {
    let in_place_only = include_str!("../../configs/allreduce-allpairs-4n.xml")
        .replace(r#"outofplace="1""#, r#"outofplace="0""#);
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, in_place_only).unwrap();
    let (file, has_read) = (MscclFile::load(path.path()).unwrap(), Barrier::new(4));
    on_ranks(&Device::cpu(), 4, &Config { msccl_files: vec![file.clone()], ..Config::default() }, |rank| {
        let (buffer, other) = (rank.buffer(&[rank.number; 64]), rank.buffer(&[0u32; 64]));
        for _ in 0..2 {
            rank.communicator
                .run(&[Call::all_reduce(&buffer, &buffer, 64, U32, Sum)], &mut rank.stream)
                .unwrap();
        }
        assert_eq!(rank.read::<u32>(&buffer), [24; 64]);
        has_read.wait();
        let output = if rank.number == 3 { &other } else { &buffer };
        let outcome =
            rank.communicator.run(&[Call::all_reduce(&buffer, output, 64, U32, Sum)], &mut rank.stream);
        let message = outcome.and_then(|()| rank.stream.synchronize()).unwrap_err().to_string();
        assert!(message.contains(&format!("with sum by msccl:{}", file.name())), "{message}");
    });
}
