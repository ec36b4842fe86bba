//! Made-up runs with a known truth, and real repeat runs.

use collbench_core::collective::{Collective, Placement, Protocol};
use collbench_run::samples::measured;
use collbench_run::{Cell, Engine, Launch, Row, Run, Split, Status, Timing};

use super::{Comparison, Options, compare};

const MIB: u64 = 1 << 20;

/// How a made-up run's times scatter around the truth.
#[derive(Clone, Copy, Debug)]
struct Noise {
    /// The deviation of each cell's median.
    cell: f64,
    /// The deviation that all candidates of a size share.
    size: f64,
    /// The deviation that its interval admits to. `None` is a log.
    stated: Option<f64>,
}

const QUIET: Noise = Noise { cell: 0.005, size: 0.0, stated: Some(0.005) };
const NOISES: [Noise; 5] = [
    Noise { cell: 0.02, size: 0.0, stated: Some(0.02) },
    Noise { cell: 0.05, size: 0.0, stated: Some(0.05) },
    Noise { cell: 0.05, size: 0.0, stated: Some(0.005) },
    Noise { cell: 0.02, size: 0.01, stated: Some(0.01) },
    Noise { cell: 0.03, size: 0.0, stated: None },
];

fn normal(random: &mut fastrand::Rng) -> f64 {
    (-2.0 * (1.0 - random.f64()).ln()).sqrt() * (std::f64::consts::TAU * random.f64()).cos()
}

/// 1,020 cells: 2 collectives, 2 algorithms, 3 protocols, 5 channel counts and 17 sizes.
fn rows(seed: u64, noise: Noise, factor: impl Fn(&Cell) -> f64) -> Vec<Row> {
    // The streams of neighbouring seeds are not independent.
    let (mut random, template) = (fastrand::Rng::with_seed(seed).fork(), measured(0, vec![]).row);
    let mut rows = Vec::new();
    for (collective, power) in [Collective::AllReduce, Collective::Reduce]
        .into_iter()
        .flat_map(|each| (10..27).map(move |power| (each, power)))
    {
        let shared = noise.size * normal(&mut random);
        for candidate in 0..30 {
            let mut row = template.clone();
            let cell = &mut row.cell;
            (cell.collective, cell.bytes, cell.channels) =
                (collective, 1 << power, Some(1 << (candidate % 5)));
            (cell.algorithm, cell.protocol) =
                (["ring", "tree"][candidate / 15].into(), Some(Protocol::ALL[candidate / 5 % 3]));
            let true_us = (10.0 + cell.bytes as f64 / 2e4 / (1 + candidate % 5) as f64) * factor(cell);
            let timing = Timing::without_samples(true_us * (shared + noise.cell * normal(&mut random)).exp());
            let spread = noise.stated.map_or(f64::NAN, |stated| (1.96 * stated * (0.5 + random.f64())).exp());
            row.timing = Some(Timing {
                low_us: timing.median_us / spread,
                high_us: timing.median_us * spread,
                ..timing
            });
            rows.push(row);
        }
    }
    rows
}

fn gate(first: Vec<Row>, second: Vec<Row>) -> Comparison {
    let options = Options { fail_above_percent: Some(10.0), ..Options::default() };
    compare(&Run::of_rows(first), Some(&Run::of_rows(second)), &options).unwrap()
}

/// In how many of `trials` pairs the gate fails.
fn failures(trials: u64, noise: Noise, factor: impl Fn(&Cell) -> f64) -> usize {
    let pair = |trial| gate(rows(2 * trial, noise, |_| 1.0), rows(2 * trial + 1, noise, &factor));
    (0..trials).map(pair).filter(|comparison| !comparison.failures.is_empty()).count()
}

fn loss_if(is_affected: bool) -> f64 {
    if is_affected { 1.15 } else { 1.0 }
}

fn in_range(cell: &Cell) -> bool {
    cell.collective == Collective::AllReduce && (MIB..=4 * MIB).contains(&cell.bytes)
}

fn is_one_series(cell: &Cell) -> bool {
    (&cell.algorithm, cell.protocol, cell.channels) == (&"ring".into(), Some(Protocol::Ll), Some(4))
}

#[test]
fn noise_alone_fails_at_most_5_in_100() {
    for noise in NOISES {
        let failed = failures(100, noise, |_| 1.0);
        println!("{noise:?}: {failed} of 100");
        assert!(failed <= 5, "{noise:?}: {failed}");
    }
}

#[test]
fn a_loss_of_15_percent_in_one_size_range_is_caught() {
    let caught = |what: &str, noise: Noise, is_affected: fn(&Cell) -> bool| {
        let caught = failures(40, noise, |cell| loss_if(in_range(cell) && is_affected(cell)));
        println!("{what}, {noise:?}: {caught} of 40");
        caught
    };
    for noise in NOISES {
        assert_eq!(caught("all settings", noise, |_| true), 40);
        assert!(caught("one protocol", noise, |cell| cell.protocol == Some(Protocol::Ll)) >= 38);
    }
    let alone = failures(400, NOISES[0], |cell| loss_if(in_range(cell) && is_one_series(cell)));
    println!("one setting: {alone} of 400");
    assert!(alone >= 384);
    assert_eq!(caught("one cell", QUIET, |cell| is_one_series(cell) && cell.bytes == MIB), 40);
}

#[test]
fn a_loss_is_named_once_by_what_its_cells_share() {
    let factor = |cell: &Cell| loss_if(in_range(cell) && cell.protocol == Some(Protocol::Ll));
    let comparison = gate(rows(1, NOISES[0], |_| 1.0), rows(2, NOISES[0], factor));
    let [change] = &comparison.slower[..] else { panic!("{comparison:#?}") };
    let span = &change.span;
    assert_eq!(
        (span.what.as_str(), span.min_bytes, span.max_bytes, span.cells),
        ("allreduce, ll", MIB, 4 * MIB, 30)
    );
    assert!((change.change_percent - 15.0).abs() < 2.0 && comparison.faster.is_empty());

    let reversed = gate(rows(2, NOISES[0], factor), rows(1, NOISES[0], |_| 1.0));
    assert_eq!((reversed.faster.len(), reversed.slower.len(), reversed.failures.len()), (1, 0, 0));
}

#[test]
fn a_general_loss_is_neither_noise_nor_a_cover() {
    assert_eq!(failures(5, NOISES[4], |_| 1.15), 5);
    assert_eq!(failures(20, NOISES[0], |_| 1.06), 0);
    assert!(gate(rows(1, QUIET, |_| 1.0), rows(2, QUIET, |_| 1.03)).slower.is_empty());
    let one_cell =
        |cell: &Cell| if in_range(cell) && is_one_series(cell) && cell.bytes == MIB { 1.4 } else { 1.06 };
    assert_eq!(failures(5, QUIET, one_cell), 5);
    assert_eq!(failures(5, NOISES[0], one_cell), 5);
}

#[test]
fn a_wide_interval_or_scattered_repeats_leave_a_cell_undecided() {
    let row = |median_us, low_us, high_us| Row {
        timing: Some(Timing { low_us, high_us, ..Timing::without_samples(median_us) }),
        ..measured(0, vec![]).row
    };
    let logged =
        |times_us: &[f64]| Vec::from_iter(times_us.iter().map(|&time_us| row(time_us, f64::NAN, f64::NAN)));
    for (first, second, is_real) in [
        (vec![row(10.0, 9.9, 10.1)], vec![row(12.0, 11.9, 12.1)], true),
        (vec![row(10.0, 9.9, 10.1)], vec![row(12.0, 9.0, 14.0)], false),
        (logged(&[10.0]), logged(&[12.0]), true),
        (logged(&[10.0, 7.0, 14.0]), logged(&[12.0, 8.0, 15.0]), false),
    ] {
        let comparison = gate(first, second);
        assert_eq!(
            (comparison.slower.len(), comparison.undecided_cells),
            (is_real.into(), (!is_real).into())
        );
    }
}

#[test]
fn eager_launches_on_a_shared_gpu_get_slack_and_a_note() {
    let run = |launch, time_us| {
        let mut row = measured(0, vec![]).row;
        (row.shared_gpu, row.cell.launch, row.timing) =
            (true, launch, Some(Timing::without_samples(time_us)));
        vec![row]
    };
    let eager = gate(run(Launch::Eager, 10.0), run(Launch::Eager, 12.0));
    assert!(eager.failures.is_empty() && eager.notes.iter().any(|note| note.contains("--launch graph")));
    assert_eq!(gate(run(Launch::Eager, 10.0), run(Launch::Eager, 20.0)).slower[0].change_percent, 100.0);
    assert_eq!(gate(run(Launch::Graph, 10.0), run(Launch::Graph, 12.0)).slower.len(), 1);
}

#[test]
fn lost_cells_faults_and_other_choices_are_listed() {
    let first: Vec<Row> = (0..6).map(|number| measured(number, vec![]).row).collect();
    let mut second = first.clone();
    second.push(measured(6, vec![]).row);
    for (index, status) in
        [(0, Status::Wrong), (1, Status::Wrong), (2, Status::Skipped), (6, Status::Timeout)]
    {
        (second[index].status, second[index].timing) = (status, None);
    }
    (second[3].used.channels, second[4].used.channels) = (Some(8), None);
    second.remove(5);
    let comparison = gate(first, second);
    let listed = |events: &[super::Event]| {
        Vec::from_iter(events.iter().map(|event| format!("{} {}", event.span.cells, event.outcome)))
    };
    assert_eq!(listed(&comparison.lost), ["2 wrong", "1 skipped", "1 missing"]);
    assert_eq!(listed(&comparison.faults), ["1 timeout"]);
    assert_eq!(listed(&comparison.used_changes), ["1 channels 2 -> 8"]);
    assert_eq!(comparison.failures, ["4 cells lost", "1 cell went wrong"]);
}

#[test]
fn runs_that_share_nothing_fail_and_say_why() {
    let (first, mut second) = (measured(0, vec![]).row, measured(0, vec![]).row);
    second.cell.ranks = 8;
    let comparison = gate(vec![first], vec![second]);
    assert_eq!(comparison.failures[1], "no cell has a time in both runs");
    assert!(comparison.notes[0].contains("ranks (4 against 8)"), "{:?}", comparison.notes);
}

#[test]
fn nccl_versions_are_compared_within_a_run_and_across_runs() {
    let of = |version: &str, factor: f64| {
        let mut rows = rows(factor as u64, QUIET, |_| factor);
        rows.iter_mut()
            .for_each(|row| (row.cell.engine, row.cell.nccl_version) = (Engine::Nccl, Some(version.into())));
        rows
    };
    let (old, new) = (Run::of_rows(of("2.9.9", 1.0)), Run::of_rows(of("2.30.7", 2.0)));
    let both = Run::of_rows([new.rows.clone(), old.rows.clone(), rows(5, QUIET, |_| 1.0)].concat());
    let overall = |first, second, versions: Option<[&str; 2]>| {
        let options = Options { versions: versions.map(|both| both.map(String::from)), ..Options::default() };
        let comparison = compare(first, second, &options).map_err(|error| error.to_string())?;
        Ok::<_, String>((comparison.shared_cells, comparison.overall_percent.unwrap().round()))
    };
    assert_eq!(overall(&old, Some(&new), None), Ok((1020, 100.0)));
    assert_eq!(overall(&both, None, None), Ok((1020, 100.0)));
    assert_eq!(overall(&both, None, Some(["2.30.7", "2.9.9"])), Ok((1020, -50.0)));
    assert_eq!(overall(&both, Some(&both), None), Ok((3060, 0.0)));
    assert_eq!(overall(&old, Some(&both), Some(["2.9.9", "2.30.7"])), Ok((1020, 100.0)));
    assert!(overall(&old, Some(&both), None).unwrap_err().contains("--versions"));
    assert!(overall(&old, None, None).unwrap_err().contains("name a second run"));
    assert!(overall(&both, None, Some(["2.9.9", "3"])).unwrap_err().contains("2.9.9, 2.30.7"));
}

#[test]
fn differing_circumstances_are_listed_and_unknown_ones_are_not() {
    let run = |hosts: [&str; 2], driver: Option<&str>| {
        let mut run = Run::of_rows(vec![measured(0, vec![]).row]);
        run.info.hosts = hosts.map(String::from).into();
        run.info.versions.extend(driver.map(|version| ("cuda_driver".into(), version.into())));
        run
    };
    let listed = |second: Run| {
        let differences =
            compare(&run(["a", "b"], Some("12.8")), Some(&second), &Options::default()).unwrap().differences;
        Vec::from_iter(
            differences.iter().map(|each| format!("{}: {} {}", each.what, each.first, each.second)),
        )
    };
    assert_eq!(
        listed(run(["c", "a"], Some("13.0"))),
        ["hosts in one run only: b c", "cuda_driver version: 12.8 13.0"]
    );
    assert!(listed(run(["b", "a"], None)).is_empty());
}

/// Every ordered pair of the real runs of one command. `tests/data/README.md` says how they were made.
fn real_repeats(name: &str) -> Vec<[Vec<Row>; 2]> {
    let path =
        |number| format!("{}/../../tests/data/repeats/{name}-{number}.csv", env!("CARGO_MANIFEST_DIR"));
    let runs = Vec::from_iter((1..).map_while(|number| Run::open(path(number).as_ref()).ok()));
    assert!(runs.len() >= 2, "{name}");
    let pairs = (0..runs.len()).flat_map(|first| (0..runs.len()).map(move |second| [first, second]));
    pairs
        .filter(|[first, second]| first != second)
        .map(|pair| pair.map(|index| runs[index].rows.clone()))
        .collect()
}

#[test]
fn recorded_repeats_pass_and_a_loss_planted_in_them_fails() {
    for [first, mut second] in
        ["graph", "eager", "nccl-graph", "nccl-more", "plain-2", "plain-4"].into_iter().flat_map(real_repeats)
    {
        let comparison = gate(first.clone(), second.clone());
        assert!(comparison.shared_cells == first.len() && comparison.failures.is_empty(), "{comparison:#?}");

        second.iter_mut().filter(|row| row.cell.bytes >= MIB).for_each(|row| slow_down(row, 1.15));
        let comparison = gate(first, second);
        assert!(!comparison.failures.is_empty(), "{comparison:#?}");
    }
}

#[test]
fn default_runs_show_a_change_of_5_percent_in_a_typical_cell_and_nothing_by_themselves() {
    for name in ["plain-2", "plain-4"] {
        let (losses, mut shown, mut planted) = ([5.5, 6.0, 10.0], [0; 3], 0);
        for [first, second] in real_repeats(name) {
            let options = Options { fail_above_percent: Some(5.0), ..Options::default() };
            let first = Run::of_rows(first);
            let same = compare(&first, Some(&Run::of_rows(second.clone())), &options).unwrap();
            assert!(
                same.slower.is_empty() && same.faster.is_empty() && same.failures.is_empty(),
                "{same:#?}"
            );
            println!("{name}: {}", same.summary());
            assert!(same.resolution_percent < Some(6.0));
            for at in (0..second.len()).step_by(7) {
                planted += 1;
                for (percent, shown) in losses.iter().zip(&mut shown) {
                    let mut second = second.clone();
                    slow_down(&mut second[at], 1.0 + percent / 100.0);
                    let bytes = second[at].cell.bytes;
                    let slower =
                        compare(&first, Some(&Run::of_rows(second)), &Options::default()).unwrap().slower;
                    *shown += usize::from(
                        slower.iter().any(|it| (it.span.min_bytes..=it.span.max_bytes).contains(&bytes)),
                    );
                }
            }
        }
        println!("{name}: losses of {losses:?} percent show in {shown:?} of {planted} cells");
        assert!(2 * shown[1] > planted && 4 * shown[2] > 3 * planted);
    }
}

#[test]
fn sizes_that_stand_out_from_their_neighbours_show_and_an_offset_that_all_share_does_not() {
    let compared = |factor: fn(&Cell) -> f64| {
        let on_a_shared_gpu = |mut rows: Vec<Row>| {
            rows.iter_mut().for_each(|row| (row.shared_gpu, row.cell.launch) = (true, Launch::Eager));
            rows
        };
        let comparison =
            gate(on_a_shared_gpu(rows(1, QUIET, |_| 1.0)), on_a_shared_gpu(rows(2, QUIET, factor)));
        assert_eq!(comparison.failures, [""; 0]);
        let spans = |changes: &[super::Change]| {
            Vec::from_iter(changes.iter().map(|it| (it.span.min_bytes, it.span.cells)))
        };
        (spans(&comparison.slower), spans(&comparison.faster))
    };
    fn at(cell: &Cell, sizes: std::ops::RangeInclusive<u64>, factor: f64) -> f64 {
        let is_affected = is_one_series(cell) && cell.collective == Collective::AllReduce;
        if is_affected && sizes.contains(&cell.bytes) { factor } else { 1.0 }
    }
    assert_eq!(compared(|cell| at(cell, 4096..=16384, 1.08)), (vec![(4096, 3)], vec![]));
    assert_eq!(compared(|cell| at(cell, 1024..=1024, 0.92)), (vec![], vec![(1024, 1)]));
    assert_eq!(
        compared(|cell| at(cell, 0..=u64::MAX, 1.0 + 1.5 / (10.0 + cell.bytes as f64 / 6e4))),
        (vec![], vec![])
    );
}

#[test]
fn groups_match_by_their_hosts_and_else_by_their_ranks() {
    let run = |groups: &[(&str, f64)]| {
        let row = |(group, &(host, time_us)): (u32, &(&str, f64))| {
            let mut row = measured(0, vec![]).row;
            (row.cell.split, row.cell.group, row.location.nodes) = (Split::Node, group, vec![host.into()]);
            Row { timing: Some(Timing::without_samples(time_us)), ..row }
        };
        Vec::from_iter((0..).zip(groups).map(row))
    };
    let named = |groups: &[(&str, f64)]| {
        let comparison = gate(run(&[("a", 10.0), ("b", 20.0), ("c", 10.0)]), run(groups));
        let slower = comparison.slower.iter().map(|it| format!("{} +{}%", it.span.what, it.change_percent));
        let named =
            Vec::from_iter(slower.chain(comparison.lost.iter().map(|it| format!("{} lost", it.span.what))));
        assert_eq!(named.is_empty(), comparison.failures.is_empty());
        named.join("; ")
    };
    for (groups, expected) in [
        (&[("b", 20.0), ("c", 10.0), ("a", 10.0)][..], ""),
        (&[("b", 10.0), ("c", 10.0), ("a", 20.0)], "allreduce, group 0 (a) +100%"),
        (&[("a", 10.0), ("b", 20.0), ("d", 10.0)], ""),
        (&[("a", 10.0), ("b", 20.0), ("d", 15.0)], "allreduce, the slowest group (d) +50%"),
        (&[("d", 20.0), ("e", 10.0), ("f", 10.0)], ""),
        (&[("d", 20.0), ("e", 10.0), ("f", 16.0)], "allreduce, group ranked 2 (f) +60%"),
        (&[("a", 10.0), ("b", 20.0), ("c", 10.0), ("d", 10.0)], ""),
        (&[("a", 10.0), ("b", 20.0), ("c", 10.0), ("d", 20.0)], "allreduce, the slowest group (d) +100%"),
        (&[("b", 20.0), ("c", 10.0)], "allreduce, group 0 (a) lost"),
    ] {
        assert_eq!(named(groups), expected, "{groups:?}");
    }
}

fn slow_down(row: &mut Row, factor: f64) {
    let Some(Timing { median_us, low_us, high_us, .. }) = &mut row.timing else { return };
    [median_us, low_us, high_us].into_iter().for_each(|time_us| *time_us *= factor);
}

/// Two runs of a random shape, which differ by noise and perhaps by their hosts.
fn random_runs(random: &mut fastrand::Rng) -> [Vec<Row>; 2] {
    let (sizes, placements, repeats) = (random.u32(1..22), random.usize(1..3), random.usize(1..4));
    let (groups, swapped) = (random.u32(1..4), random.u32(0..4));
    let (noise, has_intervals, shares_gpu) =
        (0.06 * random.f64().powi(2), random.bool(), random.u8(..4) == 0);
    let mut runs = [Vec::new(), Vec::new()];
    for (side, rows) in runs.iter_mut().enumerate() {
        for (group, size) in (0..groups).flat_map(|group| (0..sizes).map(move |size| (group, size))) {
            for placement in Placement::ALL[..placements].repeat(repeats) {
                let mut row = measured(0, vec![]).row;
                (row.cell.split, row.cell.group, row.cell.bytes) = (Split::Node, group, 1024 << size);
                (row.cell.placement, row.shared_gpu) = (placement, shares_gpu);
                row.location.nodes = vec![format!("host{group}-{}", if group < swapped { side } else { 0 })];
                let time_us = (20.0 + row.cell.bytes as f64 / 1e5) * (noise * normal(random)).exp();
                let spread = if has_intervals { 1.0 + 0.06 * random.f64() } else { f64::NAN };
                let (low_us, high_us) = (time_us / spread, time_us * spread);
                row.timing = Some(Timing { low_us, high_us, ..Timing::without_samples(time_us) });
                rows.push(row);
            }
        }
    }
    runs
}

#[test]
fn making_a_row_slower_never_turns_a_failure_into_a_pass() {
    let mut random = fastrand::Rng::with_seed(7);
    for trial in 0..150 {
        let [first, mut second] = random_runs(&mut random);
        // Gains count as noise, so some runs start with them.
        second.iter_mut().filter(|_| trial % 3 == 0 && random.bool()).for_each(|row| slow_down(row, 0.8));
        let mut since_failure = 0;
        while since_failure < 12 {
            // Small steps stay near the edge, where a failure is most easily undone.
            let (start, factor) = (random.usize(..second.len()), 1.0 + 0.5 * random.f64().powi(3));
            second[start..].iter_mut().take(random.usize(1..5)).for_each(|row| slow_down(row, factor));
            let fails = !gate(first.clone(), second.clone()).failures.is_empty();
            assert!(fails || since_failure == 0, "trial {trial}");
            since_failure += u32::from(fails);
        }
    }
}

#[test]
fn a_tail_of_slow_samples_hides_no_loss() {
    let is_slow = |cell: &Cell| in_range(cell) && is_one_series(cell) && cell.bytes == MIB;
    for tail in [1.0, 1.4, 5.0] {
        let mut second = rows(2, QUIET, |cell| if is_slow(cell) { 1.2 } else { 1.0 });
        let slow = second.iter_mut().find(|row| is_slow(&row.cell)).unwrap();
        slow.timing.as_mut().unwrap().high_us *= tail;
        assert_eq!(
            gate(rows(1, QUIET, |_| 1.0), second).failures,
            ["1 cell slower by 10% or more"],
            "{tail}"
        );
    }
}

#[test]
fn the_order_of_rows_decides_nothing() {
    let mut random = fastrand::Rng::with_seed(8);
    for _ in 0..40 {
        let mut runs = random_runs(&mut random);
        runs[1].iter_mut().filter(|row| row.cell.bytes == 4096).for_each(|row| slow_down(row, 1.3));
        let verdict = |[first, second]: [Vec<Row>; 2]| {
            let comparison = gate(first, second);
            (comparison.summary(), comparison.failures)
        };
        let expected = verdict(runs.clone());
        runs.iter_mut().for_each(|rows| random.shuffle(rows));
        assert_eq!(verdict(runs), expected);
    }
}

#[test]
fn noisy_repeats_and_gains_elsewhere_hide_no_loss() {
    let logged = |times_us: &[f64]| {
        let row =
            |&time_us| Row { timing: Some(Timing::without_samples(time_us)), ..measured(0, vec![]).row };
        Vec::from_iter(times_us.iter().map(row))
    };
    for (first, second) in [([10.0, 10.1, 9.9], [20.0, 80.0, 40.0]), ([10.0, 45.0, 9.9], [14.0, 14.1, 13.9])]
    {
        assert_eq!(gate(logged(&first), logged(&second)).failures, ["1 cell slower by 10% or more"]);
    }
    let one_cell = |cell: &Cell| in_range(cell) && is_one_series(cell) && cell.bytes == MIB;
    assert_eq!(failures(5, QUIET, |cell| if one_cell(cell) { 1.15 } else { 0.6 }), 5);
}

#[test]
fn a_time_of_0_cannot_be_judged() {
    let first = Vec::from_iter((0..2).map(|number| measured(number, vec![]).row));
    let mut second = first.clone();
    slow_down(&mut second[1], 0.0);
    let comparison = gate(first, second);
    assert_eq!(comparison.left_out, ["allreduce, 2 KiB: a time is 0"]);
    assert_eq!(comparison.failures, ["some results are left out"]);
}

/// A test on one host from 8 B to 2 GiB, with no intervals and with noise of up to 1%.
fn logged_test(host: &str, group: u32, factor: impl Fn(u32) -> f64) -> Vec<Row> {
    let mut random = fastrand::Rng::with_seed(factor(3).to_bits() ^ u64::from(group));
    let row = |power| {
        let mut row = measured(0, vec![]).row;
        (row.cell.split, row.cell.group, row.cell.bytes) = (Split::Node, group, 1u64 << power);
        (row.shared_gpu, row.location.nodes) = (false, vec![host.into()]);
        let time_us = (20.0 + row.cell.bytes as f64 / 4e5) * factor(power) * (0.99 + 0.02 * random.f64());
        Row { timing: Some(Timing::without_samples(time_us)), ..row }
    };
    (3..32).map(row).collect()
}

#[test]
fn a_smooth_first_run_shows_scattered_losses_without_intervals() {
    let failures = |first: fn(u32) -> f64, factor: f64| {
        let second = |power| first(power) * if [10, 14, 18].contains(&power) { factor } else { 1.0 };
        gate(logged_test("a", 0, first), logged_test("a", 0, second)).failures
    };
    assert_eq!(failures(|_| 1.0, 1.3), ["3 cells slower by 10% or more"]);
    assert_eq!(failures(|_| 1.0, 1.19), [""; 0]);
    assert_eq!(failures(|power| 1.0 + 0.1 * f64::from(power % 2), 1.3), [""; 0]);
}

#[test]
fn a_median_hides_no_slow_repeat() {
    let fails = |first: &[f64], second: &[f64]| {
        let run = |factors: &[f64]| factors.iter().flat_map(|&it| logged_test("a", 0, |_| it)).collect();
        !gate(run(first), run(second)).failures.is_empty()
    };
    assert!(fails(&[1.0, 1.0, 1.0], &[1.0, 3.0, 1.0]) && fails(&[1.0], &[1.0, 1.0, 1.5]));
    assert!(fails(&[1.0, 2.0], &[2.0, 2.0]) && fails(&[1.0, 8.0], &[8.0, 8.0]));
    assert!(!fails(&[1.0, 2.0], &[2.0, 1.0]) && !fails(&[1.0, 1.0, 1.0], &[1.0, 1.15, 1.0]));

    let steady = || logged_test("a", 0, |_| 1.0);
    let late_call = logged_test("a", 0, |power| if power == 12 { 9.0 } else { 1.0 });
    assert_eq!(gate(steady(), [steady(), late_call, steady()].concat()).failures, [""; 0]);
}

#[test]
fn a_new_host_is_judged_or_named() {
    let with = |last: Vec<Row>| [logged_test("a", 0, |_| 1.0), logged_test("b", 1, |_| 1.0), last].concat();
    let successor = |factor| gate(with(logged_test("c", 2, |_| 3.0)), with(logged_test("d", 2, |_| factor)));
    assert_eq!(successor(2.5).failures, ["29 cells slower by 10% or more"]);
    assert_eq!(successor(1.0).failures, [""; 0]);

    let mut short = logged_test("d", 2, |_| 3.0);
    short.iter_mut().for_each(|row| row.cell.ranks -= 1);
    let comparison = gate(with(vec![]), with(short));
    assert_eq!(
        comparison.left_out,
        ["d: only in the second run, and the first has no like test to judge by"]
    );
    assert_eq!(comparison.failures, ["some results are left out"]);
}
