use collbench_core::collective::{Collective, DataType, Placement, Protocol, Transport};
use collbench_core::event::RecordedRank;

use super::*;
use crate::Run;
use crate::samples::ring_trace;

fn launch(bytes: u64, transfers: Option<&[[u32; 2]]>) -> RecordedLaunch {
    RecordedLaunch {
        collective: if transfers.is_some() { Collective::SendRecv } else { Collective::AllGather },
        dtype: DataType::F32,
        op: None,
        root: None,
        placement: Placement::Out,
        is_symmetric: false,
        calls: 1,
        bytes,
        algorithm: "ring".into(),
        protocol: Protocol::Ll,
        channels: 1,
        threads: None,
        transport: Transport::Shm,
        transfers: transfers.map(Vec::from),
    }
}

/// Each launch has 5 steps of 1 µs, and rank `r` starts `r` µs late.
fn record(folder: &Path, communicator: u32, by_rank: &[Vec<RecordedLaunch>]) {
    let ranks = by_rank.len() as u32;
    for (rank, launches) in (0..).zip(by_rank) {
        let (host, device) = ("alpha".into(), "cpu".into());
        let own = RecordedRank {
            communicator,
            rank,
            ranks,
            node: 0,
            nodes: 1,
            host,
            device,
            ordinal: None,
            shared_gpu: false,
        };
        let mut file = StepFile::create(folder, &own).unwrap();
        for (turn, launch) in (0..).zip(launches) {
            let mut kernel = ring_trace(ranks, 1, 5).kernel;
            kernel.retain(|step| step.rank == rank);
            kernel.iter_mut().for_each(|step| step.start_ns += 100_000 * turn + 1000 * u64::from(rank));
            file.add(launch, Trace { kernel, ..Trace::default() }).unwrap();
        }
    }
}

/// The cell and the ranks of each operation.
fn operations(run: &Run) -> Vec<(u32, Vec<u32>)> {
    let ranks = |trace: &Trace| Vec::from_iter(trace.kernel.iter().map(|step| step.rank).step_by(5));
    run.operations().unwrap().map(Result::unwrap).map(|it| (it.cell, ranks(&it.trace))).collect()
}

#[test]
fn like_collectives_make_a_row() {
    let folder = tempfile::tempdir().unwrap();
    record(folder.path(), 1, &vec![[1200, 48, 1200].map(|bytes| launch(bytes, None)).to_vec(); 3]);
    let run = Run::open(folder.path()).unwrap();
    let rows = run
        .rows
        .iter()
        .map(|row| (row.cell.count, row.timing.unwrap().samples, row.timing.unwrap().median_us));
    assert_eq!(Vec::from_iter(rows), [(100, 2, 7.0), (4, 1, 7.0)]);
    assert_eq!(operations(&run), [0, 0, 1].map(|cell| (cell, vec![0, 1, 2])));
    assert!(run.missing.is_empty() && run.is_recording() && !run.is_unfinished());
}

#[test]
fn transfers_are_joined_only_where_each_rank_has_one_launch() {
    let (folder, of) = (tempfile::tempdir().unwrap(), |bytes, pairs: &[[u32; 2]]| launch(bytes, Some(pairs)));
    let by_rank = [
        vec![of(4, &[[0, 1]]), of(8, &[[0, 1], [0, 1]])],
        vec![of(4, &[[0, 1], [1, 2]]), of(12, &[[0, 1]]), of(12, &[[0, 1]])],
        vec![of(4, &[[1, 2]])],
    ];
    record(folder.path(), 1, &by_rank);
    let run = Run::open(folder.path()).unwrap();
    assert_eq!(operations(&run), [(0, vec![0, 1, 2]), (1, vec![0]), (2, vec![1]), (2, vec![1])]);
    assert_eq!(run.rows[1].note, "the steps of 1 rank");
}

#[test]
fn a_cut_file_costs_only_the_last_operations() {
    let folder = tempfile::tempdir().unwrap();
    record(folder.path(), 1, &vec![vec![launch(8, None); 3]; 2]);
    let path = folder.path().join("2-ranks-00000001/rank-1.steps");
    let whole = std::fs::read(&path).unwrap();
    for length in 0..whole.len() {
        std::fs::write(&path, &whole[..length]).unwrap();
        let Ok(run) = Run::open(folder.path()) else {
            assert!(length < whole.len() / 2);
            continue;
        };
        assert!(operations(&run).len() < 3 && run.missing.last().unwrap().contains("not all ranks recorded"));
    }
    std::fs::remove_file(&path).unwrap();
    assert!(Run::open(folder.path()).unwrap().missing[0].ends_with("lacks the files of 1 of 2 ranks"));
}

#[test]
fn ranks_that_disagree_are_not_joined() {
    let folder = tempfile::tempdir().unwrap();
    record(
        folder.path(),
        1,
        &[8, 16].map(|bytes| vec![launch(8, None), launch(bytes, None), launch(8, None)]),
    );
    let run = Run::open(folder.path()).unwrap();
    assert_eq!(operations(&run), [(0, vec![0, 1])]);
    assert!(run.missing[0].contains("4 are left out"));
}

#[test]
fn of_several_communicators_one_must_be_named() {
    let folder = tempfile::tempdir().unwrap();
    (1..3).for_each(|communicator| record(folder.path(), communicator, &vec![vec![launch(8, None)]; 2]));
    let message = Run::open(folder.path()).unwrap_err().to_string();
    assert!(message.contains("2 communicators") && message.ends_with("2-ranks-00000002"), "{message}");
    assert_eq!(Run::open(&folder.path().join("2-ranks-00000002")).unwrap().info.id, "steps-00000002");
}
