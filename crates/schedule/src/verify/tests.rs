//! Every built-in algorithm passes the verifier, and stops passing when something is taken from it.

use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective, Placement, Protocol};
use collbench_topology::Channels;

use super::{FaultKind, built_in, prove_schedules};
use crate::{Schedule, Shape, Step};

fn shape(collective: Collective, ranks: u32, placement: Placement, block_bytes: u64) -> Shape {
    let (protocol, root) = (Protocol::Simple, ranks * 2 / 3);
    Shape {
        collective,
        rank: 0,
        ranks,
        root,
        block_bytes,
        element_bytes: 4,
        placement,
        protocol,
        channels: 1,
        slot_bytes: 4096,
    }
}

/// Proves the algorithm for each of its collectives and both placements. `vary` gives the calls to try.
fn prove_all(algorithm: Algorithm, channels: &Channels, vary: impl Fn(Shape) -> Vec<(Shape, bool)>) -> usize {
    let (ranks, nodes) = (channels.wiring.ranks(), channels.wiring.nodes().len() as u32);
    let mut proven = 0;
    for (&collective, &placement) in
        Collective::ALL.iter().flat_map(|it| Placement::ALL.iter().map(move |each| (it, each)))
    {
        // As in NCCL, transfers that overwrite what is still to be sent are the caller's mistake.
        if placement == Placement::In && matches!(collective, Collective::SendRecv | Collective::AllToAllV) {
            continue;
        }
        for (shape, zero_copy) in vary(shape(collective, ranks, placement, 0)) {
            if algorithm.refusal(collective, Some(shape.protocol), nodes).is_none() {
                let schedules = built_in(algorithm, &shape, channels, zero_copy).unwrap();
                if let Err(faults) = prove_schedules(&schedules, &shape, true) {
                    panic!(
                        "{algorithm}, {nodes} nodes, zero copy {zero_copy}, {shape:?}: {:#?}",
                        faults.kept()[0]
                    );
                }
                proven += 1;
            }
        }
    }
    proven
}

#[test]
fn algorithms_hold_for_many_rank_and_node_counts() {
    for &algorithm in &Algorithm::NATIVE {
        let mut proven = 0;
        for ranks in (1..=13).chain([16, 17, 24, 33]) {
            for nodes in [1, 2, 3, 5, ranks].into_iter().filter(|&nodes| nodes <= ranks) {
                proven += prove_all(algorithm, &Channels::even(ranks, nodes), |shape| {
                    // Two channels take both trees, and every chunk fills a slot, so PAT sends whole batches.
                    let chunks = if shape.collective == Collective::AllReduce { ranks } else { 1 };
                    let shape = Shape { channels: 2, block_bytes: 2 * 4096 * u64::from(chunks), ..shape };
                    vec![(shape, false), (shape, true)]
                });
            }
        }
        assert!(proven > 200, "{algorithm}: {proven}");
    }
}

#[test]
fn algorithms_hold_when_every_node_and_channel_has_its_own_order() {
    for &algorithm in &Algorithm::NATIVE {
        let mut proven = 0;
        for (ranks, nodes, seed) in [(5, 1, 0), (8, 2, 1), (7, 3, 2), (11, 4, 3), (9, 6, 4)] {
            proven += prove_all(algorithm, &Channels::shuffled(ranks, nodes, seed), |shape| {
                let shape = Shape { channels: 5, block_bytes: 160 << 10, slot_bytes: 16 << 10, ..shape };
                vec![(shape, false), (shape, true)]
            });
        }
        assert!(proven >= 16, "{algorithm}: {proven}");
    }
}

#[test]
fn algorithms_hold_for_empty_ragged_and_long_calls() {
    for &algorithm in &Algorithm::NATIVE {
        let mut proven = 0;
        for (ranks, nodes) in [(1, 1), (2, 1), (3, 1), (4, 2), (7, 3)] {
            proven += prove_all(algorithm, &Channels::even(ranks, nodes), |shape| {
                let flagged =
                    |protocol, block_bytes| (Shape { protocol, block_bytes, slot_bytes: 512, ..shape }, true);
                let mut calls = vec![
                    flagged(Protocol::Ll, 4),
                    flagged(Protocol::Ll, 2064),
                    flagged(Protocol::Ll128, 4080),
                ];
                // The last two are sliced, and long enough for the forms that write after a handshake.
                for (block_bytes, channels, slot_bytes) in [
                    (0, 2, 4096),
                    (4, 2, 4096),
                    (20, 1, 4096),
                    (404, 1, 32),
                    (192 << 10, 3, 2048),
                    (21 << 16, 1, 1 << 16),
                ] {
                    calls.extend(
                        [false, true].map(|zero_copy| {
                            (Shape { block_bytes, channels, slot_bytes, ..shape }, zero_copy)
                        }),
                    );
                }
                calls
            });
        }
        assert!(proven > 40, "{algorithm}: {proven}");
    }
}

/// The kind of the first fault once `damage` has changed the schedules of a call that held.
fn fault_after(
    algorithm: Algorithm,
    shape: Shape,
    zero_copy: bool,
    damage: impl FnOnce(&mut [Schedule]),
) -> FaultKind {
    let mut schedules = built_in(algorithm, &shape, &Channels::even(shape.ranks, 1), zero_copy).unwrap();
    assert!(prove_schedules(&schedules, &shape, true).is_ok());
    damage(&mut schedules);
    prove_schedules(&schedules, &shape, true).err().expect("a fault").kept()[0].kind
}

fn first_steps(schedule: &mut Schedule) -> &mut [Step] {
    Arc::make_mut(&mut schedule.lanes[0].loops[0].steps)
}

#[test]
fn damaged_rings_are_caught() {
    let ring = |damage: fn(&mut [Schedule])| {
        fault_after(Algorithm::Ring, shape(Collective::AllReduce, 4, Placement::Out, 4096), false, damage)
    };
    assert_eq!(
        ring(|all| first_steps(&mut all[1])[1].moves[0].sources[0].scale = false),
        FaultKind::WrongResult
    );
    assert_eq!(ring(|all| first_steps(&mut all[1])[4].moves[0].divide = true), FaultKind::WrongResult);
    assert_eq!(ring(|all| all[2].lanes[0].loops[0].layout.output.base = 16), FaultKind::OutOfBounds);
    assert_eq!(ring(|all| all[3].lanes.clear()), FaultKind::Unmatched);
    assert_eq!(ring(|all| all.iter_mut().for_each(|each| first_steps(each).swap(0, 1))), FaultKind::Deadlock);
    assert_eq!(
        ring(|all| all.iter_mut().for_each(|each| each.lanes[0].loops[0].slices = 8)),
        FaultKind::FifoDeadlock
    );
}

#[test]
fn zero_copy_in_place_needs_one_owner_for_each_chunk() {
    let out_of_place = shape(Collective::AllReduce, 3, Placement::Out, 64);
    let one_shot = built_in(Algorithm::Direct, &out_of_place, &Channels::even(3, 1), true).unwrap();
    let in_place = Shape { placement: Placement::In, ..out_of_place };
    assert_eq!(
        fault_after(Algorithm::Direct, in_place, true, |all| all.clone_from_slice(&one_shot)),
        FaultKind::Race
    );
}

#[test]
fn zero_copy_needs_its_barriers() {
    for barrier in [0, 2] {
        let shape = shape(Collective::AllGather, 3, Placement::Out, 64);
        let remove =
            |all: &mut [Schedule]| all.iter_mut().for_each(|each| drop(each.lanes[0].loops.remove(barrier)));
        assert_eq!(fault_after(Algorithm::Direct, shape, true, remove), FaultKind::Race);
    }
}
