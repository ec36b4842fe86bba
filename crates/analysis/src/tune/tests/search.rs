//! The search of `sweep --tune`, on the made-up machine.

use std::collections::BTreeSet;

use collbench_core::Result;
use collbench_core::collective::{Collective, distinct};
use collbench_run::{Cell, Row, Status};
use fastrand::Rng;

use super::advise;
use super::machine::{Machine, add_noise, scale, sizes};
use crate::tune::evidence::spans;
use crate::tune::search::{Bench, Phase, Probe, Search, possible_sizes};
use crate::tune::{AdvisedRule, Options, Recommendation, Workload};

const NOISE: f64 = 0.01;

/// What goes amiss once the files are applied, given the rule that covers a row.
type Mishap = fn(&mut Row, Option<&AdvisedRule>);

type Hiccup = fn(&mut Row, usize);

struct Simulation {
    machine: Machine,
    rng: Rng,
    applied: Option<Recommendation>,
    mishap: Mishap,
    /// Strikes each row of the search, given how often its cell has been measured before.
    hiccup: Hiccup,
    seen: Vec<Cell>,
    cells: usize,
    /// The sizes at which all-reduce was confirmed.
    confirmed: BTreeSet<u64>,
}

impl Simulation {
    fn run(seed: u64, options: &Options, mishap: Mishap) -> (Self, Recommendation) {
        Self::run_with(seed, options, mishap, |_, _| {})
    }

    fn run_with(seed: u64, options: &Options, mishap: Mishap, hiccup: Hiccup) -> (Self, Recommendation) {
        let mut rng = Rng::with_seed(seed);
        let mut bench = Self {
            machine: Machine::new(&mut rng),
            rng,
            applied: None,
            mishap,
            hiccup,
            seen: Vec::new(),
            cells: 0,
            confirmed: BTreeSet::new(),
        };
        let cells = bench.machine.sweep().into_iter().map(|row| row.cell);
        let advice = Search::new(cells, &Vec::from_iter(sizes()), options).run(&mut bench).unwrap();
        (bench, advice)
    }

    fn record(&mut self, mut rows: Vec<Row>) -> Result<Vec<Row>> {
        add_noise(&mut rows, NOISE, NOISE, &mut self.rng);
        self.cells += rows.len();
        Ok(rows)
    }
}

impl Bench for Simulation {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        assert!(possible_sizes(&Vec::from_iter(sizes())).contains(&probe.size));
        let candidates = probe.candidates.iter();
        let rows = candidates.map(|candidate| {
            self.machine.row(
                probe.size,
                candidate.protocol.map(|each| (candidate.algorithm.built_in().unwrap().name(), each)),
                candidate.channels,
            )
        });
        let mut rows = Vec::from_iter(rows);
        for row in &mut rows {
            (self.hiccup)(row, self.seen.iter().filter(|&cell| *cell == row.cell).count());
            self.seen.push(row.cell.clone());
        }
        self.record(rows)
    }

    fn apply(&mut self, advice: &Recommendation, _: &[Collective], _: &[u64]) -> Result<()> {
        self.applied = Some(advice.clone());
        Ok(())
    }

    fn confirm(&mut self, &Probe { collective, size, .. }: &Probe, with_files: bool) -> Result<Vec<Row>> {
        let advice = self.applied.as_ref().filter(|_| with_files);
        let covers = |rule: &&AdvisedRule| {
            rule.collective == collective && (rule.min_bytes..=rule.max_bytes).contains(&size)
        };
        let rule = advice.and_then(|advice| advice.forced_rules().find(covers));
        let pair = rule.and_then(|rule| rule.pair).map(|(algorithm, protocol)| (algorithm.name(), protocol));
        let channels = rule.map(|rule| rule.channels).or(advice.and_then(|advice| advice.max_nchannels));
        let mut row = self.machine.row(size, pair, channels);
        row.cell.collective = collective;
        self.confirmed.extend((collective == Collective::AllReduce).then_some(size));
        if with_files {
            (self.mishap)(&mut row, rule);
        }
        self.record(vec![row])
    }

    fn has_cut(&self, _: Phase) -> bool {
        false
    }
}

fn slow_down(row: &mut Row, factor: f64) {
    row.timing.as_mut().unwrap().median_us *= factor;
}

fn withdrawn(advice: &Recommendation) -> String {
    advice.confirmation.as_ref().unwrap().withdrawn.join("\n")
}

#[test]
fn a_third_of_the_grids_cells_come_within_three_percent_of_its_answer() {
    let (mut shares, mut worst_loss, mut right_limits, mut right_intervals) = (Vec::new(), 0.0f64, 0, 0);
    let all_sizes = possible_sizes(&Vec::from_iter(sizes()));
    for seed in 0..100 {
        let (mut bench, advice) = Simulation::run(seed, &Options::default(), |_, _| {});
        let grid = bench.machine.sweep();
        shares.push(bench.cells as f64 / grid.len() as f64);
        let from_grid = advise(&bench.record(grid).unwrap());
        let machine = &bench.machine;
        let behind =
            |&bytes: &u64| machine.loss(&advice, bytes).ln_1p() - machine.loss(&from_grid, bytes).ln_1p();
        worst_loss = worst_loss.max(all_sizes.iter().map(behind).sum::<f64>() / all_sizes.len() as f64);
        right_limits += u32::from(advice.max_nchannels == Some(machine.saturating_channels));

        let confirmation = advice.confirmation.as_ref().unwrap();
        assert!(confirmation.sizes_between >= 8 && confirmation.alltoall.is_some() == advice.has_limits());
        assert_eq!(confirmation.sizes_in_force, confirmation.sizes_ruled);
        let confirmed = Vec::from_iter(bench.confirmed);
        let advised_us = |bytes| machine.best(bytes).1 * (1.0 + machine.loss(&advice, bytes));
        let weighted = |(&bytes, span): (&u64, f64)| {
            span * (machine.time_us(bytes, None, None) / advised_us(bytes)).ln()
        };
        let true_gain = confirmed.iter().zip(spans(&confirmed)).map(weighted).sum::<f64>().exp();
        right_intervals +=
            u32::from(confirmation.gain.is_some_and(|gain| (gain.low..=gain.high).contains(&true_gain)));
    }
    let (share, most) = (shares.iter().sum::<f64>() / 100.0, shares.iter().copied().fold(0.0, f64::max));
    println!(
        "cells {share:.3}, at most {most:.3}; {worst_loss:.4} behind; limits {right_limits}; intervals {right_intervals}"
    );
    assert!(share <= 1.0 / 3.0 && worst_loss < 0.03 && right_limits >= 90 && right_intervals >= 90);
}

#[test]
fn a_rule_that_is_not_followed_or_goes_wrong_is_withdrawn() {
    let (_, sound) = Simulation::run(1, &Options::default(), |_, _| {});
    assert!(sound.forced_rules().count() > 0 && withdrawn(&sound).is_empty());
    let deaf: Mishap = |row, _| row.used.algorithm = Some("nvls".into());
    let wrong: Mishap = |row, rule| {
        if rule.is_some() {
            (row.status, row.timing) = (Status::Wrong, None);
        }
    };
    for (mishap, reason) in
        [(deaf, "which the engine did not follow at"), (wrong, "which gave a `wrong` row at")]
    {
        let (bench, advice) = Simulation::run(1, &Options::default(), mishap);
        assert!(withdrawn(&advice).contains(reason), "{}", withdrawn(&advice));
        assert_eq!((advice.rules.len(), advice.forced_rules().count()), (1, 0));
        // What is left has been confirmed too.
        assert_eq!(bench.applied.unwrap().forced_rules().count(), 0);
    }
}

#[test]
fn a_rule_loses_only_the_sizes_at_which_it_is_slower() {
    let (_, sound) = Simulation::run(1, &Options::default(), |_, _| {});
    let slow_at_4_mib: Mishap =
        |row, rule| slow_down(row, if rule.is_some() && row.cell.bytes == 4 << 20 { 1.5 } else { 1.0 });
    let (_, advice) = Simulation::run(1, &Options::default(), slow_at_4_mib);
    let is_forced = |advice: &Recommendation, bytes| {
        advice.forced_rules().any(|rule| (rule.min_bytes..=rule.max_bytes).contains(&bytes))
    };
    assert!(withdrawn(&advice).contains("which ran 4 MiB at 0."), "{}", withdrawn(&advice));
    let changed: Vec<u64> =
        sizes().filter(|&bytes| is_forced(&sound, bytes) != is_forced(&advice, bytes)).collect();
    assert!(changed.contains(&(4 << 20)) && changed.len() <= 2, "{changed:?}");
    assert!(advice.rules.windows(2).all(|two| two[0].max_bytes + 1 == two[1].min_bytes));
}

#[test]
fn limits_that_slow_everything_are_withdrawn() {
    let (_, advice) = Simulation::run(1, &Options::default(), |row, _| slow_down(row, 2.0));
    assert!(withdrawn(&advice).contains("the limits, which ran allreduce"), "{}", withdrawn(&advice));
    assert_eq!((advice.headline().as_str(), advice.confirmation.unwrap().gain), ("Keep the defaults.", None));
}

#[test]
fn limits_that_do_not_hold_give_way_to_rules_that_need_none() {
    let slow_all_to_all: Mishap =
        |row, _| slow_down(row, if row.cell.collective == Collective::AllToAll { 1.5 } else { 1.0 });
    let (bench, advice) = Simulation::run(1, &Options::default(), slow_all_to_all);
    assert!(withdrawn(&advice).starts_with("the limits, which ran alltoall of"), "{}", withdrawn(&advice));
    assert!(!advice.has_limits() && bench.applied.unwrap().rules.len() == advice.rules.len());
    assert!(advice.confirmation.unwrap().gain.unwrap().low > 1.05);
}

#[test]
fn a_stray_row_is_measured_again_and_a_lost_one_costs_no_other() {
    let is_struck = |cell: &Cell| (cell.bytes, cell.channels) == (4 << 20, None);
    let (_, sound) = Simulation::run(1, &Options::default(), |_, _| {});
    let stray: Hiccup = |row, before| {
        slow_down(
            row,
            if (row.cell.bytes, row.cell.channels, before) == (4 << 20, None, 0) { 20.0 } else { 1.0 },
        )
    };
    let lost: Hiccup = |row, _| {
        if (row.cell.bytes, row.cell.channels) == (8 << 10, None) {
            (row.status, row.timing) = (Status::Timeout, None);
        }
    };
    for (hiccup, measured, set_aside) in [(stray, 2, 1), (lost, 1, 0)] {
        let (bench, advice) = Simulation::run_with(1, &Options::default(), |_, _| {}, hiccup);
        assert_eq!(bench.seen.iter().filter(|cell| is_struck(cell)).count(), measured);
        assert_eq!((advice.set_aside.len(), advice.max_nchannels), (set_aside, sound.max_nchannels));
        assert!((advice.gain.rules.unwrap().speedup / sound.gain.rules.unwrap().speedup - 1.0).abs() < 0.02);
    }
}

#[test]
fn a_budget_or_a_workload_may_slow_large_sizes_on_purpose() {
    let text = "collective,ranks,bytes,calls\nallreduce,16,1K,1e7\nallreduce,16,64M,1\n";
    let small_calls = Options {
        workload: Some(Workload::parse("workload.csv".as_ref(), text.into()).unwrap()),
        tolerance: 0.1,
        ..Options::default()
    };
    for (options, limit) in [(Options { max_channels: Some(2), ..Options::default() }, 2), (small_calls, 1)] {
        let (_, advice) = Simulation::run(1, &options, |_, _| {});
        assert_eq!(advice.max_nchannels, Some(limit), "{}", withdrawn(&advice));
    }
}

/// Gives no more rows in a phase after so many probes of it.
struct Hurried(Simulation, Phase, i32);

impl Hurried {
    fn is_out_of_time(&mut self, phase: Phase) -> bool {
        self.2 -= i32::from(phase == self.1);
        self.has_cut(phase)
    }
}

impl Bench for Hurried {
    fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
        if self.is_out_of_time(Phase::Searching) { Ok(Vec::new()) } else { self.0.measure(probe) }
    }

    fn apply(&mut self, advice: &Recommendation, collectives: &[Collective], sizes: &[u64]) -> Result<()> {
        self.0.apply(advice, collectives, sizes)
    }

    fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>> {
        if self.is_out_of_time(Phase::Confirming) {
            Ok(Vec::new())
        } else {
            self.0.confirm(probe, with_files)
        }
    }

    fn has_cut(&self, phase: Phase) -> bool {
        phase == self.1 && self.2 < 0
    }
}

#[test]
fn a_search_that_is_cut_anywhere_advises_only_what_it_has_confirmed() {
    let hurried = |seed: u64, phase: Phase, probes: i32| {
        let (bench, _) = Simulation::run(seed, &Options::default(), |_, _| {});
        let cells = bench.machine.sweep().into_iter().map(|row| row.cell);
        let mut bench = Hurried(bench, phase, probes);
        let search = Search::new(cells, &Vec::from_iter(sizes()), &Options::default());
        (search.run(&mut bench).unwrap(), bench.0.machine)
    };
    for (seed, probes) in (1..=60).step_by(3).enumerate() {
        let (advice, machine) = hurried(seed as u64, Phase::Searching, probes);
        assert!(advice.keeps_defaults() || advice.confirmation.is_some(), "{probes} probes");
        assert!(advice.has_rules() || probes < 21, "{probes} probes");
        for bytes in sizes() {
            let advised_us = machine.best(bytes).1 * (1.0 + machine.loss(&advice, bytes));
            assert!(advised_us < 1.05 * machine.time_us(bytes, None, None), "{probes} probes, {bytes} bytes");
        }
    }
    for probes in [0, 1, 2, 15, 41] {
        let (advice, _) = hurried(1, Phase::Confirming, probes);
        assert!(
            advice.keeps_defaults() && withdrawn(&advice).contains("no time to confirm"),
            "{probes} probes"
        );
    }
}

#[test]
fn a_jobs_costliest_calls_are_measured_first() {
    let text =
        "collective,ranks,bytes,calls\nallreduce,16,1K,100\nallreduce,16,1M,1000\nallreduce,16,64M,2\n";
    let workload = Some(Workload::parse("workload.csv".as_ref(), text.into()).unwrap());
    let options = Options { workload, only_job_calls: true, ..Options::default() };
    let sizes = [1 << 10, 1 << 20, 64 << 20];
    for (probes, expected) in [(1, &[1 << 20][..]), (2, &[1 << 20, 64 << 20])] {
        let (mut bench, _) = Simulation::run(1, &Options::default(), |_, _| {});
        bench.seen.clear();
        let cells = bench.machine.sweep().into_iter().map(|row| row.cell);
        let mut bench = Hurried(bench, Phase::Searching, probes);
        let search = Search::new(cells.filter(|cell| sizes.contains(&cell.bytes)), &sizes, &options);
        let advice = search.run(&mut bench).unwrap();
        assert_eq!(distinct(bench.0.seen.iter().map(|cell| cell.bytes)), expected);
        assert!(advice.basis.workload_measured > Some(0.88), "{:?}", advice.basis.workload_measured);
    }
}

/// Tunes for a job's two calls. The rows with the files claim this standard error, and `mishap` strikes them.
fn for_a_job(seed: u64, without_limits: bool, error: f64, mishap: Mishap) -> Recommendation {
    struct Uneven(Simulation, f64);
    impl Bench for Uneven {
        fn measure(&mut self, probe: &Probe) -> Result<Vec<Row>> {
            self.0.measure(probe)
        }

        fn apply(&mut self, advice: &Recommendation, all: &[Collective], sizes: &[u64]) -> Result<()> {
            self.0.apply(advice, all, sizes)
        }

        fn confirm(&mut self, probe: &Probe, with_files: bool) -> Result<Vec<Row>> {
            let mut rows = self.0.confirm(probe, with_files)?;
            add_noise(&mut rows, 0.0, if with_files { self.1 } else { NOISE }, &mut self.0.rng);
            Ok(rows)
        }

        fn has_cut(&self, _: Phase) -> bool {
            false
        }
    }
    let text = "collective,ranks,bytes,calls\nallreduce,16,256K,1000\nallreduce,16,64M,10\n";
    let mut workload = Workload::parse("workload.csv".as_ref(), text.into()).unwrap();
    workload.steps.push(Default::default());
    let mut options = Options { workload: Some(workload), only_job_calls: true, ..Options::default() };
    options.constraints.without_limits = without_limits;
    let (bench, sizes) = (Simulation::run(seed, &Options::default(), |_, _| {}).0, [256 << 10, 64 << 20]);
    let cells = bench.machine.sweep().into_iter().map(|row| row.cell);
    let search = Search::new(cells.filter(|cell| sizes.contains(&cell.bytes)), &sizes, &options);
    search.run(&mut Uneven(Simulation { mishap, ..bench }, error)).unwrap()
}

#[test]
fn a_job_gets_no_setting_whose_confirmation_leaves_room_for_a_loss() {
    let advised =
        Vec::from_iter((0..20).filter(|&seed| !for_a_job(seed, false, NOISE, |_, _| {}).keeps_defaults()));
    assert!(advised.len() >= 10, "{advised:?}");
    for seed in advised {
        let advice = for_a_job(seed, false, 0.6, |_, _| {});
        assert!(advice.keeps_defaults() && withdrawn(&advice).contains("too unevenly"), "seed {seed}");
    }
}

#[test]
fn a_call_that_the_files_leave_alone_adds_nothing_to_a_jobs_saving() {
    let lucky: Mishap = |row, rule| scale(row, if rule.is_none() { 0.95 } else { 1.0 });
    let mut unchanged = Vec::new();
    for advice in (0..20).map(|seed| for_a_job(seed, true, NOISE, lucky)) {
        let is_left = |bytes| advice.forced_rules().all(|rule| !rule.covers(bytes));
        let sizes = advice.call_gains.iter().filter(|_| advice.has_rules());
        unchanged.extend(sizes.filter(|size| is_left(size.bytes)).map(|size| size.gain.speedup));
    }
    assert!(!unchanged.is_empty() && unchanged.iter().all(|&gain| gain == 1.0), "{unchanged:?}");
}
