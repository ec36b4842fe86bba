use collbench_analysis::verdict::Figures;
use collbench_core::collective::Collective;
use collbench_records::{Call, Group, Operation, Record, Records, Source, State};
use fastrand::Rng;

use super::made_up::{Fault, Layout, MadeUpJob, Recorder, STEPS};
use super::{cases, diagnose, suspects};
use crate::SuspectKind::{Late, Slow};
use crate::{Diagnosis, Evidence, Note, Page, Parallelism};

const TIMED: Recorder =
    Recorder { has_timing: true, keeps_only_unfinished: false, capacity: None, lacks_counters: false };

fn both_kinds(job: &MadeUpJob) -> [Vec<Record>; 2] {
    [job.traces(), job.dumps(TIMED)]
}

fn play(layout: Layout, faults: &[(u32, Fault)]) -> MadeUpJob {
    MadeUpJob::play(layout, faults, &mut Rng::with_seed(1))
}

#[test]
fn a_healthy_job_names_nobody_though_its_last_stage_is_heavier() {
    for (case, layout, lost, mut random) in cases() {
        for mut records in both_kinds(&MadeUpJob::play(layout, &[], &mut random)) {
            records.retain(|record| record.rank != Some(lost) || random.bool());
            let diagnosis = diagnose(records);
            assert_eq!(suspects(&diagnosis), [], "{case}");
            assert!(
                !diagnosis
                    .notes
                    .iter()
                    .any(|note| matches!(note, Note::SlowGroup(_) | Note::MostAreLate { .. })),
                "{case}"
            );
        }
    }
}

#[test]
fn only_the_late_rank_is_named_and_not_those_that_it_delays() {
    for (case, layout, rank, mut random) in cases() {
        // A later stage may be late for as long as it would wait for the first ones anyway.
        let late_us = 60_000.0 + 40_000.0 * random.f64();
        for records in both_kinds(&MadeUpJob::play(layout, &[(rank, Fault::Late(late_us))], &mut random)) {
            let diagnosis = diagnose(records);
            if layout.tensor * layout.data == 1 {
                assert!(
                    diagnosis.suspects.is_empty() && matches!(diagnosis.notes.last(), Some(Note::NoPeers)),
                    "{case}"
                );
                continue;
            }
            assert_eq!(suspects(&diagnosis), [(rank, Late)], "{case}");
            let Evidence::Late(lateness) = &diagnosis.suspects[0].evidence else { unreachable!() };
            assert!((lateness.waited_us / late_us - 1.0).abs() < 0.05, "{case}: {lateness:?}, not {late_us}");
        }
    }
}

/// Steps of 5 ms with four calls. Rank 2 comes `late_us` late to each, and every host jitters by up to 0.2 ms.
fn short_steps(steps: u64, late_us: f64) -> Vec<Record> {
    let mut random = Rng::with_seed(1);
    let arrivals = |_| [0.0, 0.0, late_us, 0.0].map(|us| us + 200.0 * random.f64());
    let arrivals_us = Vec::from_iter((0..4 * steps).map(arrivals));
    let record = |rank: u32| {
        let call = |(at, arrivals_us): (u64, &[f64; 4])| Call {
            group: Some(0),
            operation: Operation::Collective(Collective::AllReduce),
            bytes: Some((1 + at % 4) << 23),
            sequence: Some(at + 1),
            state: State::Completed,
            issued_us: Some(1_250.0 * at as f64),
            duration_us: Some(
                arrivals_us.iter().copied().fold(0.0, f64::max) + 300.0 - arrivals_us[rank as usize],
            ),
            ..Call::default()
        };
        Record {
            rank: Some(rank),
            world: Some(4),
            groups: vec![Group { name: "0xa".into(), size: 4, position: Some(rank), ..Group::default() }],
            calls: (0..).zip(&arrivals_us).map(call).collect(),
            ..Record::new(Source::Watch, "")
        }
    };
    (0..4).map(record).collect()
}

#[test]
fn a_share_of_a_short_step_counts_over_many_steps_and_smaller_delays_do_not_add_up() {
    let diagnosis = diagnose(short_steps(60, 350.0));
    assert_eq!(suspects(&diagnosis), [(2, Late)]);
    let delay_us = diagnosis.suspects[0].delay_us.unwrap();
    assert!((delay_us / 350.0 - 1.0).abs() < 0.2, "{delay_us}");
    assert_eq!(suspects(&diagnose(short_steps(30, 350.0))), []);
    assert_eq!(suspects(&diagnose(short_steps(60, 150.0))), []);
}

/// Two stages of four ranks, whose last call in a step is that of a shared embedding.
fn with_embedding(faults: &[(u32, Fault)]) -> Vec<Record> {
    let mut traces = play(Layout { tensor: 2, data: 2, stages: 2 }, faults).traces();
    for (rank, trace) in (0..).zip(&mut traces) {
        let members = [rank % 4, rank % 4 + 4];
        trace.groups[0] =
            Group { name: format!("{members:?}"), size: 2, members: members.into(), ..Group::default() };
        trace
            .calls
            .iter_mut()
            .filter(|call| call.group == Some(0))
            .for_each(|call| call.bytes = Some(32 << 20));
    }
    traces
}

/// As in a CUDA graph, whose kernels have no arguments.
fn without_peers(mut records: Vec<Record>) -> Vec<Record> {
    for call in records.iter_mut().flat_map(|it| &mut it.calls).filter(|it| it.operation.is_send_or_recv()) {
        (call.operation, call.group, call.bytes) = (Operation::Collective(Collective::SendRecv), None, None);
    }
    records
}

#[test]
fn stages_stay_apart_though_their_sends_name_no_peer() {
    for (faults, expected) in [(vec![], vec![]), (vec![(5, Fault::Late(80_000.0))], vec![(5, Late)])] {
        assert_eq!(suspects(&diagnose(without_peers(with_embedding(&faults)))), expected);
    }
}

#[test]
fn inspector_without_a_pipelines_sends_names_nobody() {
    let as_inspector = |mut records: Vec<Record>| {
        for record in &mut records {
            (record.source, record.steps) = (Source::Inspector, Vec::new());
            record.calls.retain(|call| !call.operation.is_send_or_recv());
            record.calls.iter_mut().for_each(|call| (call.kernel, call.issued_us) = (None, None));
        }
        diagnose(records)
    };
    for (case, layout, rank, mut random) in cases() {
        let job = MadeUpJob::play(layout, &[(rank, Fault::Late(80_000.0))], &mut random);
        let (diagnosis, has_stages) = (as_inspector(job.traces()), layout.stages > 1);
        assert_eq!(suspects(&diagnosis), Vec::from_iter((!has_stages).then_some((rank, Late))), "{case}");
        assert_eq!(matches!(diagnosis.notes.last(), Some(Note::CallsLeftOut)), has_stages, "{case}");
    }
    assert_eq!(suspects(&as_inspector(with_embedding(&[]))), []);
    // Either may be waiting for the other, in an all-to-all that was left out.
    let faults = [1, 2].map(|rank| (rank, Fault::Late(80_000.0)));
    let diagnosis = as_inspector(play(Layout { tensor: 1, data: 8, stages: 1 }, &faults).traces());
    assert!(
        diagnosis.suspects.is_empty()
            && diagnosis.notes.iter().any(|it| matches!(it, Note::LateOrWaiting(_)))
    );
}

#[test]
fn sends_among_ranks_that_share_their_gradients_are_no_pipeline() {
    for mut records in
        both_kinds(&play(Layout { tensor: 1, data: 8, stages: 1 }, &[(5, Fault::Late(20_000.0))]))
    {
        for (rank, record) in (0..).zip(&mut records) {
            let exchange = [Operation::Send(Some(rank ^ 1)), Operation::Recv(Some(rank ^ 1))];
            record.calls.extend((0..2 * STEPS as u64).map(|number| Call {
                group: Some(2),
                operation: exchange[(number as usize + rank as usize) % 2],
                bytes: Some(4 << 20),
                sequence: Some(number + 1),
                state: State::Completed,
                duration_us: Some(100.0),
                ..Call::default()
            }));
        }
        assert_eq!(suspects(&diagnose(records)), [(5, Late)]);
    }
}

#[test]
fn large_calls_of_all_ranks_at_the_start_or_for_metrics_do_not_join_stages() {
    for (calls, bytes) in [(3, 1 << 30), (STEPS, 256 << 10)] {
        for mut records in both_kinds(&play(Layout { tensor: 1, data: 4, stages: 2 }, &[])) {
            for record in &mut records {
                let of_all = record.calls.iter_mut().filter(|call| call.group == Some(0));
                of_all.take(calls).for_each(|call| call.bytes = Some(bytes));
            }
            assert_eq!(suspects(&diagnose(records.clone())), [], "{bytes}");
            assert_eq!(suspects(&diagnose(without_peers(records))), [], "{bytes}");
        }
    }
}

/// A timed dump of each of four ranks, with an all-reduce for each of the `calls`: its size, and when each rank came.
fn dumps_of(calls: &[(u64, [f64; 4])]) -> Vec<Record> {
    let mut records = short_steps(0, 0.0);
    let mut issued_us = 0.0;
    for (&(bytes, arrivals_us), number) in calls.iter().zip(1..) {
        let end_us = arrivals_us.into_iter().fold(0.0, f64::max) + 300.0;
        for (record, arrival_us) in records.iter_mut().zip(arrivals_us) {
            record.calls.push(Call {
                group: Some(0),
                operation: Operation::Collective(Collective::AllReduce),
                bytes: Some(bytes),
                sequence: Some(number),
                state: State::Completed,
                issued_us: Some(issued_us),
                duration_us: Some(end_us - arrival_us),
                ..Call::default()
            });
        }
        issued_us += end_us;
    }
    records
}

#[test]
fn jitter_in_a_few_steps_seldom_names_a_rank_and_hides_no_clear_delay() {
    let alarms = |late_us: f64| {
        let has_alarm = |&seed: &u64| {
            let mut random = Rng::with_seed(seed).fork();
            // Steps of 200 ms, which vary by 10%.
            let mut arrival_us =
                |late_us: f64| late_us + 140e3 + 40e3 * (random.f64() + random.f64() + random.f64());
            let calls = [(); 5].map(|()| (1 << 20, [0.0, 0.0, late_us, 0.0].map(&mut arrival_us)));
            diagnose(dumps_of(&calls)).headline() != "No rank stands out."
        };
        (0..200).filter(has_alarm).count()
    };
    assert!(alarms(0.0) <= 4 && alarms(150e3) >= 196, "{} and {}", alarms(0.0), alarms(150e3));
}

#[test]
fn a_delay_that_varies_names_one_of_two_ranks_or_is_noted() {
    let calls =
        [0.0, 91e3, 72e3, 96e3, 80e3, 85e3].map(|late_us| (1 << 20, [200e3, 200e3 + late_us, 0.0, 0.0]));
    assert_eq!(suspects(&diagnose(dumps_of(&calls)[..2].into())), [(1, Late)]);
    let calls = [0.0, 20e3, 60e3].map(|late_us| (1 << 20, [200e3, 200e3 + late_us, 0.0, 0.0]));
    let diagnosis = diagnose(dumps_of(&calls)[..2].into());
    assert!(
        diagnosis.suspects.is_empty()
            && matches!(diagnosis.notes.last(), Some(Note::WithinJitter { rank: 1, .. }))
    );
}

#[test]
fn neither_calls_at_the_start_nor_many_like_calls_change_a_delay() {
    let (late, prompt) = ([10e3, 10e3, 50e3, 10e3], [10e3; 4]);
    let warmed_up = [[(1 << 30, prompt); 3].as_slice(), &[(1 << 20, late); 20]].concat();
    let all_alike = [[(1 << 20, late)].as_slice(), &[(1 << 20, prompt); 23]].concat().repeat(20);
    for calls in [warmed_up, all_alike] {
        let suspects = diagnose(dumps_of(&calls)).suspects;
        assert_eq!(Vec::from_iter(suspects.iter().map(|it| (it.rank, it.delay_us))), [(2, Some(40e3))]);
    }
}

#[test]
fn a_delay_counts_once_though_peers_wait_for_it_in_each_bucket_of_gradients() {
    // The buckets are 8 ms apart, so no later one waits for longer than that.
    let dumps = |late_us: [f64; 4]| {
        let latest_us = late_us.into_iter().fold(0.0, f64::max);
        let later_us = late_us.map(|us| 8e3 - f64::min(latest_us - us, 8e3));
        let step = [
            (1 << 20, late_us),
            (25 << 20, later_us),
            (26 << 20, later_us),
            (9 << 20, later_us),
            (4, [0.0; 4]),
        ];
        dumps_of(&step.repeat(10))
    };
    let delays = |late_us: [f64; 4]| {
        let suspects = diagnose(dumps(late_us)).suspects;
        Vec::from_iter(suspects.iter().map(|it| (it.rank, it.delay_us.unwrap())))
    };
    assert_eq!(delays([0.0; 4]), []);
    assert_eq!(delays([0.0, 0.0, 20e3, 0.0]), [(2, 20e3)]);
    assert_eq!(delays([0.0, 40e3, 20e3, 0.0]), [(1, 40e3), (2, 20e3)]);
}

/// Two data-parallel groups of three ranks. Each rank has its times in three buckets, and in the loss of all ranks.
fn two_groups_with_buckets(times_us: [[f64; 4]; 6]) -> Vec<Record> {
    let dump = |(rank, times_us): (u32, [f64; 4])| {
        let group = |description: &str, first: u32, size: u32| Group {
            name: format!("{description}{first}"),
            description: Some(description.into()),
            size,
            members: (first..first + size).collect(),
            ..Group::default()
        };
        let call = |number: u64| {
            let (step, at) = (number / 4, number % 4);
            let (group, bytes, sequence) = if at < 3 { (1, 25 << 20, 3 * step + at) } else { (0, 4, step) };
            Call {
                group: Some(group),
                operation: Operation::Collective(Collective::AllReduce),
                bytes: Some(bytes + at * u64::from(group)),
                sequence: Some(sequence + 1),
                state: State::Completed,
                issued_us: Some(25e3 * number as f64),
                duration_us: Some(times_us[at as usize]),
                ..Call::default()
            }
        };
        Record {
            rank: Some(rank),
            world: Some(6),
            groups: vec![group("default_pg", 0, 6), group("dp", rank / 3 * 3, 3)],
            calls: (0..40).map(call).collect(),
            ..Record::new(Source::FlightRecorder, "made up")
        }
    };
    (0..).zip(times_us).map(dump).collect()
}

#[test]
fn slow_buckets_or_a_late_rank_without_a_dump_make_no_other_rank_late() {
    let (waiting, slow) = ([1e3, 1e3, 1e3, 27e3], [10e3, 10e3, 10e3, 20.0]);
    let diagnosis = diagnose(two_groups_with_buckets([waiting, waiting, waiting, slow, slow, slow]));
    assert_eq!(suspects(&diagnosis), []);

    let (apart, beside, late) = ([1e3, 1e3, 1e3, 20e3], [21e3, 9e3, 9e3, 20.0], [1e3, 1e3, 1e3, 20.0]);
    let mut dumps = two_groups_with_buckets([apart, apart, apart, beside, beside, late]);
    assert_eq!(suspects(&diagnose(dumps.clone())), [(5, Late)]);
    dumps.pop();
    assert!(diagnose(dumps).headline().starts_with("No recorded rank stands out"));
}

#[test]
fn a_rank_that_passes_on_a_wait_is_not_named_however_often_others_count_it() {
    // Rank 0 is late. Ranks 1 and 2 wait for it once, and the others in two groups at once.
    let (late, once, twice) = ([1e3, 1e3, 1e3, 20.0], [21e3, 1e3, 1e3, 20.0], [61e3, 1e3, 1e3, 60e3]);
    let dumps = two_groups_with_buckets([late, once, once, twice, twice, twice]);
    assert_eq!(suspects(&diagnose(dumps)), [(0, Late)]);
    let (uneven, beside, apart) =
        ([60e3, 50e3, 60e3, 20.0], [90e3, 50e3, 60e3, 20.0], [50e3, 60e3, 50e3, 40e3]);
    assert_eq!(
        suspects(&diagnose(two_groups_with_buckets([uneven, beside, beside, apart, apart, apart]))),
        [(0, Late)]
    );
    let (slow, twice) = ([20e3, 20e3, 20e3, 20.0], [1e3, 1e3, 1e3, 120e3]);
    let diagnosis = diagnose(two_groups_with_buckets([slow, slow, slow, twice, twice, twice]));
    assert_eq!(diagnosis.headline(), "These records cannot tell whether a rank is late.");
}

#[test]
fn waits_that_may_be_for_one_delay_give_a_range_and_those_without_a_clock_no_all_clear() {
    let step = [[(25 << 20, [0.0, 0.0, 8e3, 0.0]); 4].as_slice(), &[(4, [0.0; 4])]].concat();
    let mut dumps = dumps_of(&step.repeat(10));
    assert_eq!(
        diagnose(dumps.clone()).headline(),
        "Rank 2 is late, by 8.0 ms to 32.0 ms in a repeat of its calls."
    );
    for call in dumps.iter_mut().flat_map(|dump| &mut dump.calls) {
        (call.issued_us, call.duration_us) = (None, call.duration_us.map(|us| us + 20e3));
    }
    let diagnosis = diagnose(dumps);
    assert_eq!(diagnosis.headline(), "These records cannot tell whether a rank is late.");
    assert!(diagnosis.notes.iter().any(|note| matches!(note, Note::UnknownShare { rank: 2, .. })));
}

#[test]
fn where_most_ranks_are_late_those_that_wait_are_named() {
    let faults = [0, 1, 2, 3, 6].map(|rank| (rank, Fault::Late(40_000.0)));
    for records in both_kinds(&play(Layout { tensor: 1, data: 8, stages: 1 }, &faults)) {
        let headline = diagnose(records).headline();
        assert!(
            headline
                .starts_with("Most ranks are late or have more work: they keep ranks 4, 5, 7 waiting for"),
            "{headline}"
        );
    }
}

#[test]
fn a_slow_gpu_is_told_from_a_late_host() {
    let layout = Layout { tensor: 2, data: 4, stages: 1 };
    for (fault, cause) in
        [(Fault::SlowGpu(1.5), "Its GPU computes 1"), (Fault::Late(20_000.0), "Its GPU is idle")]
    {
        let diagnosis = diagnose(play(layout, &[(5, fault)]).traces());
        assert_eq!(suspects(&diagnosis), [(5, Late)]);
        assert!(
            diagnosis.suspects[0].evidence.to_string().contains(cause),
            "{}",
            diagnosis.suspects[0].evidence
        );
    }
}

#[test]
fn the_later_of_two_ranks_comes_first() {
    let faults = [(1, Fault::Late(10_000.0)), (6, Fault::Late(30_000.0))];
    let diagnosis = diagnose(play(Layout { tensor: 2, data: 4, stages: 1 }, &faults).traces());
    assert_eq!(suspects(&diagnosis), [(6, Late), (1, Late)]);
}

#[test]
fn a_late_rank_whose_trace_is_lacking_is_found_in_the_dumps() {
    let [mut traces, dumps] =
        both_kinds(&play(Layout { tensor: 1, data: 4, stages: 1 }, &[(2, Fault::Late(20_000.0))]));
    traces[2].is_cut_off = true;
    assert_eq!(suspects(&diagnose(traces.clone())), []);
    assert_eq!(suspects(&diagnose([traces, dumps].concat())), [(2, Late)]);
}

#[test]
fn one_step_is_too_few_to_name_a_rank() {
    let mut traces = play(Layout { tensor: 1, data: 4, stages: 1 }, &[(2, Fault::Late(20_000.0))]).traces();
    traces
        .iter_mut()
        .for_each(|trace| trace.calls.retain(|call| call.kernel.as_ref().unwrap().step == Some(0)));
    let diagnosis = diagnose(traces);
    assert_eq!(suspects(&diagnosis), []);
    assert!(matches!(diagnosis.notes.last(), Some(Note::LateOnce { rank: 2, .. })));
}

#[test]
fn a_slow_link_is_named_only_where_two_groups_cross_in_its_rank() {
    for (case, layout, rank, mut random) in cases() {
        for records in both_kinds(&MadeUpJob::play(layout, &[(rank, Fault::SlowLink(20.0))], &mut random)) {
            let expected = Vec::from_iter((layout.tensor > 1 && layout.data > 1).then_some((rank, Slow)));
            assert_eq!(suspects(&diagnose(records)), expected, "{case}");
        }
    }
}

#[test]
fn two_slow_links_in_a_grid_name_none_of_the_four_crossings() {
    let faults = [(0, Fault::SlowLink(20.0)), (5, Fault::SlowLink(20.0))];
    let diagnosis = diagnose(play(Layout { tensor: 4, data: 4, stages: 1 }, &faults).traces());
    assert_eq!(suspects(&diagnosis), []);
    assert_eq!(diagnosis.notes.iter().filter(|note| matches!(note, Note::SlowGroup(_))).count(), 4);
}

#[test]
fn a_job_with_traces_and_dumps_counts_once_and_its_groups_are_recognised() {
    let mut records = both_kinds(&play(Layout { tensor: 2, data: 3, stages: 4 }, &[])).concat();
    records.iter_mut().flat_map(|record| &mut record.groups).for_each(|group| group.description = None);
    let diagnosis = diagnose(records);
    assert_eq!((diagnosis.ranks, diagnosis.steps), (24, Some(STEPS as u32)));
    let traffic =
        diagnosis.traffic.iter().map(|it| (it.collective, it.ranks, it.bytes, it.calls / STEPS as u64));
    let expected = [
        (Collective::AllReduce, 2, 8 << 20, 8),
        (Collective::AllReduce, 24, 4, 1),
        (Collective::AllGather, 3, 48 << 20, 1),
        (Collective::ReduceScatter, 3, 96 << 20, 1),
        (Collective::SendRecv, 4, 4 << 20, 4),
    ];
    assert_eq!(Vec::from_iter(traffic), expected);
    let mut shapes = Vec::from_iter(diagnosis.groups.iter().map(|it| (it.ranks, it.count, it.parallelism)));
    shapes.sort_by_key(|shape| shape.0);
    use Parallelism::*;
    assert_eq!(shapes, [(2, 12, Some(Tensor)), (3, 8, Some(Data)), (4, 6, Some(Pipeline)), (24, 1, None)]);
}

#[test]
fn bus_bandwidth_leaves_out_the_wait_for_a_late_rank_and_meets_its_figure() {
    let mut records = play(Layout { tensor: 1, data: 4, stages: 1 }, &[(2, Fault::Late(20_000.0))]).traces();
    records
        .iter_mut()
        .for_each(|record| (record.host, record.gpu) = (Some("a".into()), Some("NVIDIA H100".into())));
    let mut figures = Figures::default();
    figures
        .add_table(
            "own.csv".as_ref(),
            "gpus_per_node,nodes,collective,size_bytes,busbw_gb_s\n4,1,reducescatter,64M,300\n",
        )
        .unwrap();
    let diagnosis = Diagnosis::of(&Records { records, problems: Vec::new() }, &figures);
    let calls = diagnosis
        .groups
        .iter()
        .flat_map(|shape| &shape.calls)
        .find(|it| it.collective == Collective::ReduceScatter)
        .unwrap();
    // 3/4 of 96 MiB in 1 to 1.1 ms.
    assert!((68.6..75.5).contains(&calls.busbw_gb_s.unwrap()), "{calls:?}");
    assert_eq!((calls.expected_gb_s, calls.source.as_deref()), (Some(300.0), Some("own.csv")));
}

#[test]
fn the_page_aligns_ranks_whose_clocks_differ_and_keeps_names_as_text() {
    let mut records = play(Layout { tensor: 1, data: 40, stages: 1 }, &[(7, Fault::Late(20_000.0))]).traces();
    records.iter_mut().for_each(|record| record.groups[2].description = Some("<b>data".into()));
    let records = Records { records, problems: Vec::new() };
    let mut page = Vec::new();
    Page::new("<script>", &records, &Diagnosis::of(&records, &Figures::default())).write(&mut page).unwrap();
    let page = String::from_utf8(page).unwrap();
    assert!(!page.contains("<script>") && !page.contains("<b>data") && page.contains("&#60;b&#62;data"));
    assert!(page.contains("<span class=\"suspect\">rank 7</span>") && page.contains("21 of 40 ranks"));
    let transfers = page.split("class=\"transfer\" x=\"").skip(1).map(|rest| rest.split('"').next().unwrap());
    assert_eq!(
        std::collections::BTreeSet::from_iter(transfers).len(),
        3,
        "each of the three calls has one place"
    );
}

#[test]
fn cut_off_traces_say_nothing_of_a_step_and_yield_to_whole_records() {
    let job = play(Layout { tensor: 1, data: 4, stages: 1 }, &[(1, Fault::Late(20_000.0))]);
    let mut traces = job.traces();
    traces.iter_mut().for_each(|trace| trace.is_cut_off = true);
    // Kernels are not written in the order of their steps.
    traces[2].calls.retain(|call| call.bytes == Some(4));
    let diagnosis = diagnose(traces.clone());
    assert_eq!((diagnosis.steps, suspects(&diagnosis)), (None, vec![]));
    let diagnosis = diagnose([traces, job.dumps(TIMED)].concat());
    assert_eq!((diagnosis.counted, suspects(&diagnosis)), (Some(Source::FlightRecorder), vec![(1, Late)]));
}

#[test]
fn ranks_without_a_record_are_not_cleared() {
    let mut traces = play(Layout { tensor: 1, data: 4, stages: 1 }, &[]).traces();
    assert_eq!(diagnose(traces.clone()).headline(), "No rank stands out.");
    traces.pop();
    assert!(diagnose(traces).headline().ends_with("but one without a record may be late."));
}

#[test]
fn a_dumps_last_calls_count_as_the_mean_one() {
    let mut dumps = play(Layout { tensor: 1, data: 2, stages: 1 }, &[]).dumps(TIMED);
    for dump in &mut dumps {
        dump.calls.iter_mut().for_each(|call| call.duration_us = Some(10.0));
        dump.calls.last_mut().unwrap().duration_us = None;
    }
    let calls = Vec::from_iter(diagnose(dumps).groups.into_iter().flat_map(|shape| shape.calls));
    assert_eq!(Vec::from_iter(calls.iter().map(|calls| calls.total_us)), [Some(10.0 * STEPS as f64); 3]);
}

#[test]
fn groups_whose_members_are_unknown_are_not_taken_for_data_parallel() {
    let mut dump = play(Layout { tensor: 2, data: 2, stages: 1 }, &[]).dumps(TIMED).remove(0);
    for group in &mut dump.groups[1..] {
        (group.members, group.description) = (Default::default(), None);
    }
    let pairs = diagnose(vec![dump]).groups.into_iter().find(|shape| shape.ranks == 2).unwrap();
    assert_eq!(pairs.parallelism, None);
}
