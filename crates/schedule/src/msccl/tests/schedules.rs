//! The schedules that files give must pass the verifier again, under the executors' weaker ordering.

use collbench_core::collective::{Placement, Protocol};

use super::{ALL_PAIRS, corpus, file, load};
use crate::msccl::MscclFile;
use crate::verify::{FaultKind, prove_schedules};
use crate::{Schedule, Shape};

pub fn shape(file: &MscclFile, placement: Placement, count: u64, copies: u32) -> Shape {
    Shape {
        collective: file.collective(),
        rank: 0,
        ranks: file.ranks(),
        root: file.root().unwrap_or(0),
        block_bytes: count * 8,
        element_bytes: 8,
        placement,
        protocol: Protocol::Simple,
        channels: copies * file.channels(),
        slot_bytes: 2048,
    }
}

pub fn schedules(file: &MscclFile, shape: Shape) -> Vec<Schedule> {
    (0..file.ranks()).map(|rank| file.schedule(&Shape { rank, ..shape }, true).unwrap()).collect()
}

/// From no element, through a remainder alone and one beside chunks, to several passes in two copies.
pub fn assert_schedules_hold(file: &MscclFile) {
    let chunks = u64::from(file.block_chunks());
    for &placement in Placement::ALL.iter().filter(|&&placement| file.supports(placement)) {
        for (count, copies) in [(0, 1), (1, 2), (chunks, 1), (4 * chunks - 1, 1), (2304 * chunks, 2)] {
            let shape = shape(file, placement, count, copies);
            let faults = prove_schedules(&schedules(file, shape), &shape, file.supports_scaling())
                .err()
                .unwrap_or_default();
            // The padding of a remainder is read without being written, and must not reach the result.
            let mut faults = faults.kept().iter();
            let fault = faults.find(|fault| fault.kind != FaultKind::UninitRead || count % chunks == 0);
            assert_eq!(fault, None, "{} with {shape:?}", file.name());
        }
    }
}

#[test]
fn the_shipped_file_gives_right_schedules() {
    assert_schedules_hold(&load(ALL_PAIRS));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_files_give_right_schedules() {
    for (path, _) in corpus::verdicts("msccl") {
        assert_schedules_hold(&MscclFile::load(&path).unwrap());
    }
}

#[test]
fn nops_are_folded_and_reduces_are_fused() {
    let file = load(ALL_PAIRS);
    let schedule = file.schedule(&shape(&file, Placement::Out, 4, 1), false).unwrap();
    let [copy, reduce] = &schedule.lanes[0].loops[0].steps[..] else { panic!("{schedule:?}") };
    assert_eq!((copy.after.len(), reduce.after.len(), reduce.moves[0].sources.len()), (0, 3, 4));
}

#[test]
fn copies_follow_the_channels_while_chunks_are_large_enough() {
    let file = load(ALL_PAIRS);
    let used = |count, channels| {
        let schedule = file.schedule(&shape(&file, Placement::In, count, channels), false).unwrap();
        (schedule.channels, schedule.lanes.len())
    };
    assert_eq!([used(0, 4), used(4, 4), used(2048, 4), used(1 << 20, 4)], [(1, 0), (1, 4), (2, 8), (4, 16)]);
}

#[test]
fn copies_land_only_where_the_verifier_allows() {
    let header = r#"coll="alltoall" nchunksperloop="2" inplace="1" outofplace="1""#;
    let swap = load(&file(
        header,
        &["1 1 0: s i1 - 1, r - o1 1, cpy i0 o0 1", "0 0 0: s i0 - 1, r - o0 1, cpy i1 o1 1"],
    ));
    let is_direct = |placement, count| {
        let shape = shape(&swap, placement, count, 1);
        assert!(prove_schedules(&schedules(&swap, shape), &shape, false).is_ok());
        schedules(&swap, shape)[0].links().values().all(|&has_pieces| !has_pieces)
    };
    // In place, a sender would overwrite what its peer has yet to send. A small call is not worth a handshake.
    assert_eq!(
        [is_direct(Placement::Out, 8192), is_direct(Placement::In, 8192), is_direct(Placement::Out, 8)],
        [true, false, false]
    );
}
