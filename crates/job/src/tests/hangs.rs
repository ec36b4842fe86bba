use collbench_core::collective::Collective;
use collbench_records::{Call, Fact, Liveness, Operation, Record, Setup, Source, State};
use fastrand::Rng;

use super::made_up::{Fault, Layout, MadeUpJob, Recorder};
use super::{SEEDS, cases, diagnose, suspects};
use crate::SuspectKind::{Mismatch, Missing};
use crate::{Cause, Note};

const HANGS: [Fault; 6] = [
    Fault::HostStops,
    Fault::GpuStops,
    Fault::GpuFails,
    Fault::OtherOperation,
    Fault::OtherSize,
    Fault::Skips,
];

fn any_recorder(random: &mut Rng) -> Recorder {
    Recorder {
        has_timing: random.bool(),
        keeps_only_unfinished: random.bool(),
        capacity: random.bool().then(|| random.usize(1..60)),
        lacks_counters: random.u8(..4) == 0,
    }
}

#[test]
fn a_job_that_ended_is_not_stuck_whatever_its_dumps_lack() {
    for (case, layout, lost, mut random) in cases() {
        let recorder = any_recorder(&mut random);
        let mut dumps = MadeUpJob::play(layout, &[], &mut random).dumps(recorder);
        dumps.retain(|dump| dump.rank != Some(lost) || random.bool());
        let diagnosis = diagnose(dumps);
        assert!(
            diagnosis.hang.is_none() && diagnosis.suspects.is_empty(),
            "{case}, {recorder:?}: {diagnosis:?}"
        );
    }
}

#[test]
fn whole_dumps_name_exactly_the_rank_at_fault() {
    let faults = [
        (Fault::HostStops, Missing),
        (Fault::GpuFails, Missing),
        (Fault::OtherOperation, Mismatch),
        (Fault::OtherSize, Mismatch),
    ];
    for (case, layout, rank, mut random) in cases() {
        for (fault, kind) in faults {
            let recorder = Recorder { has_timing: random.bool(), ..Recorder::default() };
            let diagnosis = diagnose(MadeUpJob::play(layout, &[(rank, fault)], &mut random).dumps(recorder));
            assert_eq!(suspects(&diagnosis), [(rank, kind)], "{case}, {fault:?}: {}", diagnosis.headline());
        }
    }
}

#[test]
fn the_evidence_against_a_stopped_host_is_the_call_that_lacks_only_it() {
    for (case, layout, rank, mut random) in cases() {
        let diagnosis = diagnose(
            MadeUpJob::play(layout, &[(rank, Fault::HostStops)], &mut random).dumps(Recorder::default()),
        );
        let (call, waits) = (diagnosis.suspects[0].call.as_ref(), &diagnosis.hang.as_ref().unwrap().waits);
        assert!(
            waits.iter().any(|wait| Some(&wait.call) == call && wait.awaited == [rank]),
            "{case}: {call:?}"
        );
    }
}

#[test]
fn a_stopped_host_is_named_however_little_the_dumps_keep() {
    for (case, layout, rank, mut random) in cases() {
        let recorder = Recorder { lacks_counters: false, ..any_recorder(&mut random) };
        let recorder = Recorder { capacity: recorder.capacity.map(|calls| calls + 30), ..recorder };
        let dumps = MadeUpJob::play(layout, &[(rank, Fault::HostStops)], &mut random).dumps(recorder);
        assert_eq!(suspects(&diagnose(dumps)), [(rank, Missing)], "{case}, {recorder:?}");
    }
}

#[test]
fn a_rank_is_not_named_because_only_its_dump_is_lacking() {
    for (case, layout, rank, mut random) in cases() {
        let mut dumps =
            MadeUpJob::play(layout, &[(rank, Fault::HostStops)], &mut random).dumps(Recorder::default());
        dumps.remove(rank as usize);
        let diagnosis = diagnose(dumps);
        assert_eq!(suspects(&diagnosis), [], "{case}");
        assert!(matches!(diagnosis.hang.unwrap().cause, Cause::NoDumps(ranks) if ranks == [rank]), "{case}");
    }
}

const FOUR: Layout = Layout { tensor: 1, data: 4, stages: 1 };

fn four_dumps(faults: &[(u32, Fault)]) -> Vec<Record> {
    MadeUpJob::play(FOUR, faults, &mut Rng::with_seed(1)).dumps(Recorder::default())
}

#[test]
fn a_rank_without_a_dump_is_named_if_its_log_ends_just_before_the_call() {
    let named = |fault, lost_lines: usize| {
        let mut records = four_dumps(&[(2, fault)]);
        let mut logs = records.clone();
        logs.iter_mut().for_each(|log| log.source = Source::NcclLog);
        let kept = logs[2].calls.len() - lost_lines;
        logs[2].calls.truncate(kept);
        records.remove(2);
        suspects(&diagnose([records, logs].concat()))
    };
    assert_eq!(named(Fault::HostStops, 0), [(2, Missing)]);
    assert_eq!(named(Fault::HostStops, 4), []);
    // Every rank has issued the call, as in a network fault.
    assert_eq!(named(Fault::GpuStops, 0), []);
}

#[test]
fn logs_alone_show_a_mismatch_in_their_last_call_but_none_after_a_lost_line() {
    let mut logs = four_dumps(&[]);
    for log in &mut logs {
        log.source = Source::NcclLog;
        log.calls.iter_mut().for_each(|call| call.state = State::Unknown);
    }
    let with_other_size = |from_end: usize| {
        let mut logs = logs.clone();
        logs[1].calls.iter_mut().nth_back(from_end).unwrap().bytes = Some(8);
        diagnose(logs)
    };
    assert_eq!(with_other_size(0).headline(), "The calls of rank 1 do not match the others'.");
    assert!(with_other_size(3).hang.is_none());
}

#[test]
fn ranks_that_wait_no_longer_than_usual_are_not_stuck() {
    use Liveness::{Moving, OftenWaits, Stalled, Unknown};
    let judged = |liveness: [Liveness; 4]| {
        let mut dumps = four_dumps(&[(2, Fault::HostStops)]);
        dumps.iter_mut().zip(liveness).for_each(|(dump, liveness)| dump.liveness = liveness);
        let diagnosis = diagnose(dumps);
        let is_assumed = diagnosis.notes.iter().any(|note| matches!(note, Note::NoWaitingTimes));
        (diagnosis.hang.is_some(), suspects(&diagnosis), is_assumed)
    };
    assert_eq!(judged([Moving; 4]), (false, vec![], false));
    assert_eq!(judged([Moving, Unknown, Unknown, Unknown]), (false, vec![], false));
    assert_eq!(judged([Moving, Stalled, Moving, Moving]), (true, vec![(2, Missing)], false));
    // It wrote its dump as it failed.
    assert_eq!(judged([Unknown, Unknown, Moving, Unknown]), (true, vec![(2, Missing)], true));
    assert_eq!(judged([OftenWaits, Unknown, Unknown, Unknown]), (false, vec![], false));
    assert_eq!(judged([OftenWaits, Stalled, Unknown, Unknown]), (true, vec![(2, Missing)], false));
}

#[test]
fn a_job_is_said_to_be_stuck_only_on_evidence() {
    let mut records = four_dumps(&[(2, Fault::HostStops)]);
    let assumed = "If the dumps are of a time-out, the job is stuck on rank 2. Another 3 ranks only wait.";
    assert_eq!(diagnose(records.clone()).headline(), assumed);
    records[0].liveness = Liveness::OftenWaits;
    let diagnosis = diagnose(records.clone());
    assert!(diagnosis.hang.is_none() && diagnosis.notes[0].to_string().contains(assumed), "{diagnosis:?}");
    let setup = Some(Setup { facts: [Fact::TimedOut].into(), ..Setup::default() }.into());
    records.push(Record { setup, ..Record::new(Source::NcclLog, "job.out") });
    assert_eq!(diagnose(records).headline(), "The job is stuck on rank 2. Another 3 ranks only wait.");
    assert!(diagnose(four_dumps(&[(2, Fault::OtherSize)])).hang.unwrap().is_certain);
}

#[test]
fn a_dump_of_another_moment_gets_nobody_named() {
    let mut dumps = four_dumps(&[]);
    dumps[1] = four_dumps(&[(2, Fault::HostStops)]).remove(1);
    dumps[1].calls.retain(|call| call.state == State::Completed);
    dumps[1].groups.iter_mut().for_each(|group| group.counters = None);
    dumps[0].calls.last_mut().unwrap().state = State::Scheduled;
    dumps[3].calls.last_mut().unwrap().state = State::Scheduled;
    let diagnosis = diagnose(dumps.clone());
    assert!(diagnosis.hang.is_none() && diagnosis.suspects.is_empty(), "{diagnosis:?}");
    dumps[0].liveness = Liveness::Stalled;
    let diagnosis = diagnose(dumps);
    assert_eq!(suspects(&diagnosis), []);
    assert!(matches!(diagnosis.hang.unwrap().cause, Cause::Outdated(ranks) if ranks == [1]));
}

#[test]
fn a_last_call_that_timed_out_is_a_hang_though_nobody_else_waits() {
    let mut dumps = four_dumps(&[]);
    dumps[3].calls.last_mut().unwrap().state = State::Scheduled;
    assert!(diagnose(dumps.clone()).hang.is_none());
    dumps[3].liveness = Liveness::Stalled;
    assert_eq!(diagnose(dumps).headline(), "The job is stuck on rank 3.");
}

#[test]
fn timing_shows_a_stopped_gpu_whose_host_goes_on() {
    for (case, layout, rank, mut random) in cases() {
        let job = MadeUpJob::play(layout, &[(rank, Fault::GpuStops)], &mut random);
        let diagnosis = diagnose(job.dumps(Recorder { has_timing: true, ..Recorder::default() }));
        assert_eq!(suspects(&diagnosis), [(rank, Missing)], "{case}: {}", diagnosis.headline());
        // Without it, the rank looks like those that wait for it.
        let diagnosis = diagnose(job.dumps(Recorder::default()));
        assert_eq!(suspects(&diagnosis), [], "{case}");
        let cause = diagnosis.hang.unwrap().cause;
        assert!(matches!(&cause, Cause::Inside { ranks, .. } if ranks.contains(&rank)), "{case}: {cause}");
    }
}

#[test]
fn a_skipped_call_is_mostly_traced_to_its_rank() {
    let mut named = 0;
    for (case, layout, rank, mut random) in cases() {
        let diagnosis = diagnose(
            MadeUpJob::play(layout, &[(rank, Fault::Skips)], &mut random).dumps(Recorder::default()),
        );
        assert!(diagnosis.hang.is_some(), "{case}");
        assert!(
            diagnosis.suspects.iter().all(|suspect| suspect.rank == rank),
            "{case}: {:?}",
            diagnosis.suspects
        );
        named += diagnosis.suspects.len() as u64;
    }
    assert!(named * 10 >= SEEDS * 9, "{named} of {SEEDS}");
}

#[test]
fn no_healthy_rank_is_named_whatever_the_dumps_lack() {
    for (case, layout, rank, mut random) in cases() {
        for fault in HANGS {
            let recorder = any_recorder(&mut random);
            let mut dumps = MadeUpJob::play(layout, &[(rank, fault)], &mut random).dumps(recorder);
            let count = random.usize(..3.min(layout.ranks() as usize));
            let lost = random.choose_multiple(0..layout.ranks(), count);
            dumps.retain(|dump| !lost.contains(&dump.rank.unwrap()));
            let diagnosis = diagnose(dumps);
            let case = format!("{case}, {fault:?}, {recorder:?}, lost {lost:?}");
            assert!(
                diagnosis.suspects.iter().all(|suspect| suspect.rank == rank),
                "{case}: {:?}",
                diagnosis.suspects
            );
        }
    }
}

#[test]
fn two_stopped_hosts_are_both_named() {
    let mut random = Rng::with_seed(1);
    let layout = Layout { tensor: 4, data: 4, stages: 1 };
    let faults = [(5, Fault::HostStops), (14, Fault::HostStops)];
    let mut dumps = MadeUpJob::play(layout, &faults, &mut random).dumps(Recorder::default());
    dumps[0].liveness = Liveness::Stalled;
    let diagnosis = diagnose(dumps);
    assert_eq!(suspects(&diagnosis), [(5, Missing), (14, Missing)]);
    assert_eq!(diagnosis.headline(), "The job is stuck on ranks 5, 14. Another 14 ranks only wait.");
}

#[test]
fn dumps_taken_one_by_one_from_a_running_job_name_nobody() {
    let layout = Layout { tensor: 1, data: 4, stages: 1 };
    let mut dumps = MadeUpJob::play(layout, &[], &mut Rng::with_seed(1))
        .dumps(Recorder { lacks_counters: true, ..Recorder::default() });
    for (rank, dump) in dumps.iter_mut().enumerate() {
        dump.calls.truncate(6 + 3 * rank);
        dump.calls[3 + 3 * rank..].iter_mut().for_each(|call| call.state = State::Scheduled);
    }
    let diagnosis = diagnose(dumps);
    assert!(diagnosis.hang.is_none() && diagnosis.suspects.is_empty(), "{diagnosis:?}");
    assert!(matches!(diagnosis.notes[0], Note::DumpsOfRunningJob));
}

#[test]
fn sizes_of_an_all_to_all_must_match_only_in_a_group_whose_exchanges_are_even() {
    let named = |change: fn(u32, &mut Call)| {
        let mut dumps = four_dumps(&[]);
        for (rank, dump) in (0..).zip(&mut dumps) {
            dump.calls.retain(|call| call.bytes == Some(4));
            dump.calls
                .iter_mut()
                .for_each(|call| call.operation = Operation::Collective(Collective::AllToAll));
            change(rank, &mut dump.calls[0]);
            let last = dump.calls.last_mut().unwrap();
            (last.state, last.bytes) = (State::Scheduled, Some(if rank == 2 { 8 } else { 4 }));
        }
        suspects(&diagnose(dumps))
    };
    assert_eq!(named(|_, _| {}), [(2, Mismatch)]);
    assert_eq!(named(|_, call| call.operation = Operation::Collective(Collective::AllToAllV)), []);
    assert_eq!(named(|rank, call| call.bytes = Some(rank.into())), []);
}
