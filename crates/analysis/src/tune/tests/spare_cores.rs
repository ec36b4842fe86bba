//! Advice for a job whose own threads need the cores that a setting would take.

use collbench_run::Row;

use super::choices::{changed, two_regimes};
use super::machine::row;
use super::saving::{CALL, EXPOSED};
use super::{advise_with, settings, warns};
use crate::tune::env::choose_env;
use crate::tune::{Options, Recommendation, Step, TimedCall, Usage, Workload, add_circumstances};

/// A step of twelve such calls, of which the first meets the changes of thread.
fn job(transfer_us: f64, thread_changes: u32) -> Options {
    let mut calls = vec![TimedCall { transfer_us, exposed_us: transfer_us, ..EXPOSED }; 12];
    calls[0].thread_changes = thread_changes;
    let workload = Workload {
        calls: [(CALL, Usage { count: 12.0, ..Usage::default() })].into(),
        steps: vec![Step { duration_us: 12.0 * transfer_us, calls, final_wait_us: 1e6 }],
        ..Workload::default()
    };
    Options { workload: Some(workload), only_job_calls: true, ..Options::default() }
}

/// A call takes 3 ms with the defaults, which leave two cores for each rank. Each variable has a time and spare cores.
fn advice(variables: &[(&str, f64, f64)], thread_changes: u32) -> Recommendation {
    let measured = |&(env, time_us, spare_cores): &(&str, f64, f64)| {
        let mut row = Row { spare_cores: Some(spare_cores), ..row(CALL.bytes, None, None, time_us) };
        row.cell.env = env.parse().unwrap();
        row
    };
    let rows = Vec::from_iter([("", 3000.0, 2.0)].iter().chain(variables).map(measured));
    let options = job(3000.0, thread_changes);
    let choice = choose_env(&[Vec::from_iter(&rows)], &options).unwrap();
    let chosen = rows.into_iter().filter(|row| row.cell.env == choice.env);
    let mut advice = advise_with(&Vec::from_iter(chosen), &options);
    advice.complete(choice, &options);
    add_circumstances(&mut advice, &[]);
    advice
}

#[test]
fn the_saving_allows_for_stalls_only_where_threads_change_and_no_core_is_spare() {
    let saved_ms = |spare_cores, thread_changes| {
        let advice = advice(&[("A=1", 2000.0, spare_cores)], thread_changes);
        let saving = advice.saving.unwrap();
        assert_eq!(warns(&advice, "allows 5.0 ms a step"), saving.stall_ms > 0.0);
        [saving.saved_ms_low, saving.saved_ms_per_step, saving.saved_ms_high]
    };
    let [low, likely, high] = saved_ms(1.2, 2);
    assert_eq!((format!("{likely:.1}"), saved_ms(0.6, 0)), ("12.0".into(), [low, likely, high]));
    let rounded = |times_ms: [f64; 3]| times_ms.map(|time_ms| format!("{time_ms:.1}"));
    assert_eq!(rounded(saved_ms(0.6, 2)), rounded([low - 10.0, 7.0, high]));
}

#[test]
fn a_variable_whose_stalls_would_use_up_its_gain_is_not_advised() {
    let small_gain = [("A=1", 2400.0, 0.6)];
    assert_eq!(advice(&small_gain, 0).env.to_string(), "A=1");
    let advice = advice(&small_gain, 2);
    assert!(advice.env.is_baseline() && advice.saving.unwrap().saved_ms_per_step == 0.0);
    assert!(
        advice.passed_over[0]
            .starts_with("A=1 is up to 1.25x as fast, but it leaves the job's own threads no")
    );
}

#[test]
fn a_slower_variable_wins_if_it_leaves_the_job_its_cores() {
    let variables = [("A=1", 1500.0, 0.6), ("B=1", 1700.0, 2.0)];
    assert_eq!([0, 2].map(|changes| advice(&variables, changes).env.to_string()), ["A=1", "B=1"]);
}

#[test]
fn a_limit_or_a_rule_does_not_take_cores_that_the_job_needs() {
    let rows = changed(two_regimes(), |row| {
        row.spare_cores =
            Some(if row.cell.channels.is_some_and(|channels| channels > 4) { 0.2 } else { 1.5 });
    });
    let advised = |transfer_us, thread_changes| {
        let advice = advise_with(&rows, &job(transfer_us, thread_changes));
        let takes_cores =
            settings(&advice).iter().any(|rule| rule.ends_with(" 8")) || advice.max_nchannels > Some(4);
        (takes_cores, warns(&advice, "left the job's own threads no spare core"))
    };
    // In a step of 12 s, two stalls count for nothing.
    assert_eq!(
        [advised(130.0, 0), advised(1e6, 2), advised(130.0, 2)],
        [(true, false), (true, false), (false, true)]
    );
}
