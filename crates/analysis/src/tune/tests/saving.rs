//! What advice saves in a step.

use collbench_core::collective::Collective;

use super::advise_with;
use super::choices::two_regimes;
use crate::statistics::Estimate;
use crate::tune::{
    Call, EnvChoice, EnvGain, Options, Recommendation, Shape, SizeGain, Step, TimedCall, Usage, Workload,
};

/// In `two_regimes` it takes 131.25 µs with the defaults, and 105 with the advice.
pub const CALL: Call = Call {
    collective: Collective::AllReduce,
    ranks: 16,
    nodes: None,
    bytes: 5 << 20,
    dtype: None,
    stride: None,
};
/// Wholly exposed, and launched long before.
pub const EXPOSED: TimedCall = TimedCall {
    call: CALL,
    transfer_us: 100.0,
    exposed_us: 100.0,
    queued_us: 1e6,
    host_wait_us: 0.0,
    follows: false,
    thread_changes: 0,
};
const HIDDEN: TimedCall = TimedCall { exposed_us: 0.0, ..EXPOSED };

fn step(calls: &[TimedCall]) -> Step {
    Step { duration_us: 1000.0, calls: calls.into(), final_wait_us: 1e6 }
}

/// If every call is 40 µs shorter.
fn saved_us(calls: &[TimedCall]) -> f64 {
    step(calls).saving_us(|_| 40.0)
}

#[test]
fn only_exposed_time_is_saved() {
    assert_eq!(saved_us(&[EXPOSED, EXPOSED]), 80.0);
    assert_eq!(saved_us(&[HIDDEN, EXPOSED]), 40.0);
    assert_eq!(saved_us(&[TimedCall { exposed_us: 15.0, ..EXPOSED }]), 15.0);
}

#[test]
fn a_hidden_call_counts_where_an_exposed_one_was_queued_behind_it() {
    let behind = TimedCall { follows: true, ..EXPOSED };
    assert_eq!(saved_us(&[HIDDEN, behind]), 80.0);
    assert_eq!(saved_us(&[HIDDEN, TimedCall { follows: true, ..HIDDEN }, behind]), 100.0);
    assert_eq!(saved_us(&[HIDDEN, TimedCall { queued_us: 10.0, ..behind }]), 50.0);
}

#[test]
fn nothing_starts_before_the_host_has_launched_it() {
    let just_launched = TimedCall { queued_us: 5.0, ..EXPOSED };
    assert_eq!(saved_us(&[EXPOSED, EXPOSED, just_launched]), 45.0);
    // A host that was waiting for the GPU is itself that much earlier.
    assert_eq!(saved_us(&[EXPOSED, EXPOSED, TimedCall { host_wait_us: 500.0, ..just_launched }]), 120.0);
    assert_eq!(Step { final_wait_us: 7.0, ..step(&[EXPOSED]) }.saving_us(|_| 40.0), 7.0);
}

#[test]
fn a_slower_call_costs_its_time_even_if_it_was_hidden() {
    assert_eq!(step(&[HIDDEN, EXPOSED]).saving_us(|_| -10.0), -20.0);
}

fn options(calls: &[TimedCall]) -> Options {
    let usage = Usage { count: calls.len() as f64, ..Usage::default() };
    let workload =
        Workload { calls: [(CALL, usage)].into(), steps: vec![step(calls)], ..Workload::default() };
    Options { workload: Some(workload), ..Options::default() }
}

fn advice(calls: &[TimedCall], env: EnvChoice) -> Recommendation {
    let mut advice = advise_with(&two_regimes(), &options(calls));
    advice.complete(env, &options(calls));
    advice
}

fn saved_ms(advice: &Recommendation) -> String {
    format!("{:.4}", serde_json::to_value(advice).unwrap()["saved_ms_per_step"].as_f64().unwrap())
}

#[test]
fn the_advice_says_what_it_saves_and_stores_that() {
    let advice = advice(&[EXPOSED; 5], EnvChoice::default());
    let sentence = advice.saving_sentence().unwrap();
    assert!(sentence.starts_with("These settings save about 0.10 ms of a 1.00 ms step (0."), "{sentence}");
    assert_eq!(saved_ms(&advice), "0.1000");
    let stored: Recommendation = serde_json::from_value(serde_json::to_value(&advice).unwrap()).unwrap();
    assert_eq!(stored.saving, advice.saving);
}

#[test]
fn the_variables_gain_multiplies_that_of_the_rules() {
    let shape = Shape::of(&two_regimes()[0]);
    let size =
        SizeGain::new(CALL.collective, shape, CALL.bytes, 262.5, Estimate { log: 2f64.ln(), variance: 0.0 });
    let gain = Some(EnvGain { mean: size.gain, sizes: vec![size] });
    let advice = advice(&[EXPOSED], EnvChoice { env: "A=1".parse().unwrap(), gain, passed_over: Vec::new() });
    assert_eq!(saved_ms(&advice), "0.0600");
    let saving = advice.saving.unwrap();
    assert!(saving.saved_ms_low < 0.057 && saving.saved_ms_high > 0.063, "{saving:?}");
}

#[test]
fn the_interval_of_a_variable_that_leaves_spare_cores_does_not_depend_on_its_name() {
    let saving = |env: &str| {
        let (shape, gain) = (Shape::of(&two_regimes()[0]), Estimate { log: 2f64.ln(), variance: 0.0 });
        let size = SizeGain::new(Collective::AllGather, shape, CALL.bytes, 100.0, gain);
        let gain = Some(EnvGain { mean: size.gain, sizes: vec![size] });
        let call = TimedCall { call: Call { collective: Collective::AllGather, ..CALL }, ..EXPOSED };
        let choice = EnvChoice { env: env.parse().unwrap(), gain, passed_over: Vec::new() };
        let saving = advice(&[call], choice).saving.unwrap();
        format!("{:.3} {:.3}", saving.saved_ms_low, saving.saved_ms_per_step)
    };
    assert_eq!(["NCCL_CROSS_NIC=0", "NCCL_SOCKET_NTHREADS=1"].map(saving), ["0.045 0.050"; 2]);
}

#[test]
fn the_variables_shorten_a_call_that_the_search_never_came_to() {
    let call = Call { collective: Collective::AllGather, ..CALL };
    let gain = Estimate { log: 2f64.ln(), variance: 0.0 };
    let size = SizeGain::new(call.collective, Shape::of(&two_regimes()[0]), call.bytes, 100.0, gain);
    let gain = Some(EnvGain { mean: size.gain, sizes: vec![size] });
    let env = EnvChoice { env: "A=1".parse().unwrap(), gain, passed_over: Vec::new() };
    assert_eq!(saved_ms(&advice(&[TimedCall { call, ..EXPOSED }], env)), "0.0500");
}

#[test]
fn a_call_far_longer_than_the_sweeps_is_not_promised_the_same_share() {
    let mut advice =
        advice(&[TimedCall { transfer_us: 900.0, exposed_us: 900.0, ..EXPOSED }], EnvChoice::default());
    assert_eq!(saved_ms(&advice), format!("{:.4}", 1.5 * 0.13125 * 0.2));
    crate::tune::add_circumstances(&mut advice, &[]);
    assert!(super::warns(&advice, "took 6.86 times as long as here"));
}

#[test]
fn the_interval_allows_for_a_job_that_gets_no_faster_than_the_sweep_did() {
    let low_us = |transfer_us| {
        let call = TimedCall { transfer_us, exposed_us: transfer_us, ..EXPOSED };
        1e3 * advice(&[call], EnvChoice::default()).saving.unwrap().saved_ms_low
    };
    assert_eq!(low_us(100.0), 0.0);
    assert!((5.0..=10.0).contains(&low_us(115.0)) && (21.0..=26.25).contains(&low_us(131.25)));
}

#[test]
fn the_interval_allows_for_a_host_that_only_the_profiler_made_slow() {
    let saving = advice(&[TimedCall { queued_us: 0.0, ..EXPOSED }; 5], EnvChoice::default()).saving.unwrap();
    assert_eq!(format!("{:.4}", saving.saved_ms_per_step), "0.0200");
    assert!(saving.saved_ms_high > 0.099, "{saving:?}");
}

#[test]
fn a_job_whose_calls_are_hidden_is_told_so() {
    let advice = advice(&[HIDDEN, TimedCall { exposed_us: 10.0, ..EXPOSED }], EnvChoice::default());
    assert_eq!(
        advice.saving_sentence().unwrap(),
        "Communication is not what holds this job back: calls that took no time would save 0.01 ms of a 1.00 ms step."
    );
}

#[test]
fn the_limit_follows_the_exposed_calls() {
    let limit = |exposed_us| {
        let small = (Call { bytes: 1024, ..CALL }, Usage { count: 1000.0, ..Usage::default() });
        let large = Usage { count: 1.0, transfer_us: Some(100.0), exposed_us: Some(exposed_us) };
        let calls = [small, (Call { bytes: 64 << 20, ..CALL }, large)].into();
        let workload = Some(Workload { calls, ..Workload::default() });
        advise_with(&two_regimes(), &Options { workload, ..Options::default() }).max_nchannels
    };
    assert_eq!([limit(100.0), limit(0.0)], [Some(8), Some(4)]);
}
