//! Collectives on buffers that all ranks have registered together.

use collbench::DataType::U32;
use collbench::ReduceOp::Sum;
use collbench::{Buffer, Call, Config, Device, Error, Window};

use crate::recording::Launches;
use crate::{Rank, gpu, on_ranks};

const LARGEST: u64 = 100_001;

fn window(rank: &mut Rank, elements: u64) -> (Buffer, Window) {
    let buffer = rank.communicator.device().alloc(4 * elements).unwrap();
    // SAFETY: no test touches a window after a failure.
    let window = unsafe { rank.communicator.register_window(&buffer) }.unwrap();
    (buffer, window)
}

fn every_collective_is_right(device: &Device) {
    let launches = Launches::default();
    on_ranks(device, 3, &launches.config(), |rank| {
        let (me, (memory, registered)) = (u64::from(rank.number), window(rank, 7 * LARGEST));
        let value = |rank: u64, index: u64| (rank * 1_000_003 + index) as u32;
        let sum = |index| (0..3).map(|rank| value(rank, index)).sum::<u32>();
        for (count, in_place, kind) in
            (0..24).map(|turn| ([1, 4096, LARGEST][turn % 3], turn / 3 % 2 == 1, turn / 6))
        {
            let whole = memory.slice(4 * (count % 5), 12 * count).unwrap();
            let output =
                if in_place { whole.clone() } else { memory.slice(16 * LARGEST, 12 * count).unwrap() };
            let block = |buffer: &Buffer| buffer.slice(4 * me * count, 4 * count).unwrap();
            let small = |buffer: &Buffer| if in_place { block(buffer) } else { buffer.clone() };
            let values = Vec::from_iter((0..3 * count).map(|index| value(me, index)));
            rank.stream.write(&whole, bytemuck::cast_slice(&values)).unwrap();
            let (call, result, expected): (_, _, Vec<u32>) = match kind {
                0 => (
                    Call::all_reduce(&whole, &output, count, U32, Sum),
                    output,
                    (0..count).map(sum).collect(),
                ),
                1 => {
                    let expected = (0..count).map(|index| sum(me * count + index)).collect();
                    (Call::reduce_scatter(&whole, &small(&output), count, U32, Sum), small(&output), expected)
                }
                2 => {
                    let expected =
                        (0..3 * count).map(|at| value(at / count, if in_place { at } else { at % count }));
                    (Call::all_gather(&small(&whole), &output, count, U32), output, expected.collect())
                }
                _ => {
                    let expected = (0..3 * count).map(|at| value(at / count, me * count + at % count));
                    (Call::all_to_all(&whole, &output, count, U32), output, expected.collect())
                }
            };
            rank.communicator.run(&[call], &mut rank.stream).unwrap();
            assert!(
                rank.read::<u32>(&result).starts_with(&expected),
                "kind {kind}, {count} elements, {in_place}"
            );
        }
        rank.communicator.deregister_window(registered).unwrap();
        rank.communicator.run(&[Call::all_reduce(&memory, &memory, 1, U32, Sum)], &mut rank.stream).unwrap();
        rank.stream.synchronize().unwrap();
        assert!(matches!(rank.communicator.deregister_window(registered), Err(Error::Invalid(_))));
    });
    let in_windows = Vec::from_iter(launches.of(1).iter().map(|(launch, _)| launch.is_symmetric));
    assert_eq!(in_windows, [vec![true; 24], vec![false]].concat());
}

#[test]
fn every_collective_is_right_in_a_window() {
    every_collective_is_right(&Device::cpu());
    every_collective_is_right(&Device::cpu_shuffled(3));
}

#[test]
#[ignore = "needs a GPU"]
fn every_collective_is_right_in_a_window_on_the_gpu() {
    every_collective_is_right(&gpu());
}

#[test]
fn different_offsets_are_named() {
    on_ranks(&Device::cpu(), 2, &Config::default(), |rank| {
        let buffer = window(rank, 64).0.slice(16 * u64::from(rank.number), 16).unwrap();
        let outcome =
            rank.communicator.run(&[Call::all_reduce(&buffer, &buffer, 4, U32, Sum)], &mut rank.stream);
        let message = outcome.and_then(|()| rank.stream.synchronize()).unwrap_err().to_string();
        assert!(
            message.contains("rank 1 has allreduce of 4 u32 with sum from byte 16 of window 1"),
            "{message}"
        );
    });
}

#[test]
fn ranks_on_two_nodes_get_no_window() {
    on_ranks(&Device::cpu(), 2, &Config { virtual_nodes: 2, ..Config::default() }, |rank| {
        let buffer = rank.buffer(&[0u8]);
        // SAFETY: no call uses it.
        assert!(matches!(unsafe { rank.communicator.register_window(&buffer) }, Err(Error::Unsupported(_))));
    });
}
