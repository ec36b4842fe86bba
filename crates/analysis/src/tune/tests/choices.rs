//! What the advice chooses, and what it refuses to, on exact times.

use collbench_core::collective::{Backend, Collective, DataType, Protocol};
use collbench_core::settings::Settings;
use collbench_run::{Buffers, Engine, Row, Run, RunInfo, Split, Status, StoredSetting, samples};

use super::machine::{CHANNELS, Machine, add_noise, grid, row, scale, sizes};
use super::saving::{CALL, EXPOSED};
use super::{NoFiles, advise, advise_with, from_rows, settings, warns};
use crate::tune::{
    Call, EnvChoice, Options, Shape, Step, TimedCall, Usage, Workload, add_circumstances, recommend,
};

/// Tree LL and ring Simple cross at 1.5 MiB on 8 channels, which fill the links. The engine's own choice takes
/// 1.25 times the best.
pub fn two_regimes() -> Vec<Row> {
    grid(|bytes, pair, channels| {
        let megabytes = bytes as f64 / f64::from(1 << 20) * 8.0 / f64::from(channels.unwrap_or(32).min(8));
        let (small, large) = (10.0 + 40.0 * megabytes, 55.0 + 10.0 * megabytes);
        let time_us = match pair {
            Some(("tree", Protocol::Ll)) => small,
            Some(("ring", Protocol::Simple)) => large,
            Some(_) => 1.5 * small.min(large),
            None => 1.25 * small.min(large),
        };
        row(bytes, pair, channels, time_us)
    })
}

pub fn changed(mut rows: Vec<Row>, change: impl Fn(&mut Row)) -> Vec<Row> {
    rows.iter_mut().for_each(change);
    rows
}

fn is(row: &Row, algorithm: &str, protocol: Protocol) -> bool {
    row.cell.algorithm == algorithm.into() && row.cell.protocol == Some(protocol)
}

#[test]
fn rules_change_where_the_times_cross_and_end_at_the_largest_size() {
    let advice = advise(&two_regimes());
    assert_eq!(settings(&advice), ["tree ll 8", "ring simple 8"]);
    let bounds: Vec<_> = advice.rules.iter().map(|rule| (rule.min_bytes, rule.max_bytes)).collect();
    assert_eq!(bounds, [(0, 3 << 19), ((3 << 19) + 1, 1 << 30)]);
    assert_eq!(advice.headline(), "Set NCCL_MIN_NCHANNELS=8 NCCL_MAX_NCHANNELS=8, and apply 2 rules.");
    let gains = [advice.gain.limits, advice.gain.rules, advice.rules[0].gain.rules];
    assert_eq!(gains.map(|gain| format!("{:.3}", gain.unwrap().speedup)), ["1.000", "1.250", "1.250"]);
    assert_eq!(advice.basis.caveat, None);
    for effect in ["every communicator", "framework's own", "cap all-to-all", "displaces a vendor's"] {
        assert!(warns(&advice, effect), "{effect}");
    }
    // The others hold for all such advice, and are set apart.
    assert!(
        matches!(&advice.own_warnings()[..], [only] if only.contains("all-to-all, which was not measured"))
    );
}

#[test]
fn a_rule_never_reaches_toward_a_size_at_which_it_has_no_time() {
    const MIB: u64 = 1 << 20;
    let bounds = |tree_up_to: u64, ring_from: u64| {
        let mut rows = two_regimes();
        rows.retain(|row| !is(row, "tree", Protocol::Ll) || row.cell.bytes <= tree_up_to);
        rows.retain(|row| !is(row, "ring", Protocol::Simple) || row.cell.bytes >= ring_from);
        let advice = advise(&rows);
        assert_eq!(settings(&advice), ["tree ll 8", "ring simple 8"]);
        (advice.rules[0].max_bytes, advice.rules[1].min_bytes)
    };
    assert_eq!(bounds(MIB, 0), (MIB, MIB + 1));
    assert_eq!(bounds(u64::MAX, 2 * MIB), (2 * MIB - 1, 2 * MIB));
    assert_eq!(bounds(MIB, 2 * MIB), (MIB, 2 * MIB));
}

#[test]
fn a_sweep_of_large_sizes_says_nothing_about_small_ones() {
    let mut rows = two_regimes();
    rows.retain(|row| (4 << 20..=16 << 20).contains(&row.cell.bytes));
    let advice = advise(&rows);
    assert_eq!((advice.rules[0].min_bytes, advice.rules[0].max_bytes), (4 << 20, 16 << 20));
    assert_eq!((settings(&advice), advice.max_nchannels), (vec!["ring simple 8".into()], None));
    assert!(advice.passed_over[0].starts_with(
        "A limit of 8 channels is not advised: allreduce on 16 ranks on 2 nodes was measured only to 16 MiB"
    ));
}

#[test]
fn a_budget_and_a_tolerance_both_save_channels() {
    let within = advise_with(&two_regimes(), &Options { max_channels: Some(5), ..Options::default() });
    assert_eq!(settings(&within), ["tree ll 4", "ring simple 4"]);
    let time_us = |at: usize| within.curve[at].rules_time_us.unwrap();
    assert_eq!((within.curve[3].channels, within.curve.len()), (Some(4), 7));
    assert!(time_us(3) > 1.2 * time_us(4) && (time_us(4) / time_us(6) - 1.0).abs() < 1e-9);
    let lenient = advise_with(&two_regimes(), &Options { tolerance: 0.3, ..Options::default() });
    assert_eq!(settings(&lenient), ["auto auto 8"]);

    let mut rows = two_regimes();
    rows.retain(|row| row.cell.channels != Some(1));
    let refusal = from_rows(&Vec::from_iter(&rows), &Options { max_channels: Some(1), ..Options::default() });
    assert!(refusal.unwrap_err().to_string().contains("no limit of 1 or fewer channels was measured"));
}

#[test]
fn defaults_that_are_good_enough_are_kept() {
    let advice = advise(&grid(|bytes, pair, channels| {
        let time_us = 10.0 + bytes as f64 / 1e4 / f64::from(channels.unwrap_or(32));
        row(bytes, pair, channels, time_us * if pair.is_none() { 1.02 } else { 1.0 })
    }));
    assert_eq!((advice.headline().as_str(), advice.max_nchannels), ("Keep the defaults.", None));
    assert_eq!((settings(&advice), advice.all_warnings().len()), (vec!["auto auto 0".into()], 0));
}

#[test]
fn noise_is_no_excuse_for_a_limit() {
    let mut rows = grid(|bytes, pair, channels| {
        row(bytes, pair, channels, if channels == Some(1) { 11.0 } else { 10.0 })
    });
    assert_eq!(advise(&rows).max_nchannels, Some(2));
    add_noise(&mut rows, 1e-6, 0.5, &mut fastrand::Rng::with_seed(0));
    let advice = advise(&rows);
    assert!(
        advice.keeps_defaults()
            && advice.headline().starts_with("This run cannot tell: its rows vary by 50%.")
    );

    // Any limit beats these defaults, and noise only hides which does so best.
    let mut advice =
        advise(&changed(rows, |row| scale(row, if row.cell.channels.is_none() { 3.0 } else { 1.0 })));
    add_circumstances(&mut advice, &[]);
    assert!(warns(&advice, "measured 10% slower than the best, which rows with 50% noise cannot confirm"));
}

#[test]
fn only_an_exported_limit_has_to_be_removed() {
    let is_named = |origin: &str| {
        let limit =
            StoredSetting { name: "NCCL_MAX_NCHANNELS".into(), value: "32".into(), origin: origin.into() };
        let mut advice = advise(&two_regimes());
        add_circumstances(
            &mut advice,
            &[&RunInfo { format: 1, settings: vec![limit], ..samples::manifest(0) }],
        );
        warns(&advice, "Remove that from the job")
    };
    assert_eq!(["environment", "/etc/nccl.conf:3"].map(is_named), [true, false]);
}

#[test]
fn without_auto_rows_the_gain_is_unknown() {
    let mut rows = two_regimes();
    rows.retain(|row| !row.cell.algorithm.is_auto());
    let advice = advise(&rows);
    assert_eq!((advice.gain.rules, advice.max_nchannels), (None, Some(8)));
    assert!(advice.gain_sentences()[0].starts_with("The gain is unknown"));
}

#[test]
fn a_setting_that_went_wrong_anywhere_is_never_recommended() {
    let with_fault = |status, pair, channels| {
        let mut faulty = Row { status, timing: None, ..row(64, pair, channels, 0.0) };
        (faulty.cell.collective, faulty.used) = (Collective::AllGather, Default::default());
        advise(&[two_regimes(), vec![faulty]].concat())
    };
    let wrong = with_fault(Status::Wrong, Some(("tree", Protocol::Ll)), Some(1));
    assert!(wrong.rules.iter().all(|rule| rule.names() != ["tree", "ll"]));
    assert!(wrong.barred[0].reason.contains("wrong in cell 0: allgather of 64 B"));
    let hung = with_fault(Status::Timeout, Some(("ring", Protocol::Simple)), Some(8));
    assert_eq!(settings(&hung), ["tree ll 8", "ring simple 16"]);
    assert_eq!(with_fault(Status::Failed, None, Some(8)).max_nchannels, Some(16));
    assert_eq!(with_fault(Status::Skipped, None, Some(8)).max_nchannels, Some(8));
}

#[test]
fn rules_and_limits_name_the_channels_that_ran() {
    let mut rows =
        changed(two_regimes(), |row| row.used.channels = Some(if row.cell.bytes < 2 << 20 { 3 } else { 12 }));
    rows.retain(|row| row.cell.channels == Some(32));
    let advice = advise(&rows);
    assert_eq!(
        (settings(&advice), advice.max_nchannels),
        (vec!["tree ll 3".into(), "ring simple 12".into()], Some(12))
    );
}

#[test]
fn each_shape_has_its_own_rules_and_limits() {
    let mut small = changed(two_regimes(), |row| (row.cell.ranks, row.cell.nodes) = (8, 1));
    for row in small.iter_mut().filter(|row| row.cell.channels.is_none_or(|channels| channels > 2)) {
        scale(row, 5.0);
    }
    let advice = advise(&[small, two_regimes()].concat());
    let limits: Vec<_> = advice.shapes.iter().map(|each| (each.shape, each.max_nchannels)).collect();
    assert_eq!(limits, [(Shape { ranks: 8, nodes: 1 }, Some(2)), (Shape { ranks: 16, nodes: 2 }, Some(8))]);
    assert_eq!(settings(&advice), ["tree ll 2", "ring simple 2", "tree ll 8", "ring simple 8"]);
}

#[test]
fn a_rule_must_serve_every_data_type() {
    let halves = changed(two_regimes(), |row| {
        row.cell.dtype = DataType::Bf16;
        scale(row, if is(row, "tree", Protocol::Ll) { 3.0 } else { 1.0 });
    });
    assert_eq!(settings(&advise(&[two_regimes(), halves].concat())), ["auto auto 8", "ring simple 8"]);
}

#[test]
fn sizes_that_only_some_candidates_ran_at_cut_no_rule() {
    let extra = |bytes| row(bytes / 2 * 3, None, None, 1.25 * (55.0 + 15.0 * (bytes >> 20) as f64));
    let extras = sizes().filter(|bytes| (4 << 20..1 << 30).contains(bytes)).map(extra);
    assert_eq!(
        settings(&advise(&[two_regimes(), extras.collect()].concat())),
        ["tree ll 8", "ring simple 8"]
    );
}

#[test]
fn all_to_all_gets_a_limit_of_its_own_unless_the_ctas_variables_are_needed() {
    let mut all_to_all = grid(|bytes, pair, channels| {
        row(bytes, pair, channels, 9.0 + bytes as f64 / 1e4 / f64::from(channels.unwrap_or(32).min(16)))
    });
    all_to_all.retain(|row| row.cell.algorithm.is_auto());
    let rows =
        [two_regimes(), changed(all_to_all, |row| row.cell.collective = Collective::AllToAll)].concat();
    let values = |rows: &[Row]| {
        Vec::from_iter(
            advise(rows).limit_variables().iter().map(|(name, value)| format!("{}={value}", &name[5..])),
        )
    };
    assert_eq!(
        values(&rows),
        ["MIN_NCHANNELS=8", "MAX_NCHANNELS=8", "MIN_P2P_NCHANNELS=16", "MAX_P2P_NCHANNELS=16"]
    );
    let with_nvls = changed(rows.clone(), |row| {
        row.used.algorithm =
            row.used.algorithm.take().map(|used| used.to_string().replace("tree", "nvls").into())
    });
    let symmetric = changed(rows, |row| row.cell.buffers = Buffers::Symmetric);
    for (rows, last) in [(with_nvls, "MIN_P2P_NCHANNELS=16"), (symmetric, "SYM_CTAS=16")] {
        let of = |version: &str| {
            values(&changed(rows.clone(), |row| row.cell.nccl_version = Some(version.into())))
        };
        assert_eq!(
            of("2.30.7")[1..5],
            ["MAX_NCHANNELS=16", "MIN_CTAS=16", "MAX_CTAS=16", "MIN_P2P_NCHANNELS=16"]
        );
        assert_eq!(of("2.31.2")[1..5], ["MAX_NCHANNELS=16", "MAX_CTAS=16", "NVLS_NCHANNELS=16", last]);
    }
}

#[test]
fn all_to_all_that_the_jobs_limit_does_not_slow_gets_no_other() {
    let mut all_to_all = grid(|bytes, pair, channels| {
        row(bytes, pair, channels, 9.0 + bytes as f64 / 1e4 / f64::from(channels.unwrap_or(32).min(2)))
    });
    all_to_all.retain(|row| row.cell.algorithm.is_auto());
    let all_to_all = changed(all_to_all, |row| row.cell.collective = Collective::AllToAll);
    let advice = advise(&[two_regimes(), all_to_all].concat());
    assert_eq!([advice.max_nchannels, advice.p2p_nchannels], [Some(8); 2]);
}

#[test]
fn a_process_that_launches_sooner_earns_no_rule_and_hides_none() {
    // Ring Simple is NCCL's own choice. Tree LL is 2 us behind it or ahead.
    let rules = |tree_us: f64, offset_us: f64| {
        let rows = grid(|bytes, pair, channels| {
            let latency_us = match pair {
                None => 20.0,
                Some(("ring", Protocol::Simple)) => 20.0 + offset_us,
                Some(("tree", Protocol::Ll)) => tree_us + offset_us,
                Some(_) => 40.0,
            };
            let time_us = latency_us + bytes as f64 / 1e3 / f64::from(channels.unwrap_or(32));
            Row { shared_gpu: true, ..row(bytes, pair, channels, time_us) }
        });
        Vec::from_iter(advise(&rows).forced_rules().map(|rule| rule.names().join(" ")))
    };
    assert_eq!(rules(22.0, -4.0), [""; 0]);
    assert_eq!(rules(18.0, 3.0), ["tree ll"]);
}

#[test]
fn nccl_rows_win_over_others_and_anything_less_than_a_cluster_is_marked() {
    let native = changed(two_regimes(), |row| {
        (row.cell.engine, row.cell.backend) = (Engine::Native, Backend::Cpu);
        scale(row, if is(row, "ring", Protocol::Ll128) { 0.1 } else { 1.0 });
    });
    let rows = [native, changed(two_regimes(), |row| row.shared_gpu = true)].concat();
    let advice = advise(&rows);
    assert_eq!(settings(&advice), ["tree ll 8", "ring simple 8"]);
    assert!(warns(&advice, "leave out 903 rows of the native engine on the CPU"));
    assert!(
        advice.basis.caveat.unwrap().ends_with("on a cluster: this advice comes from NCCL on a shared GPU.")
    );
    let advice = advise_with(&rows, &Options { engine: Some(Engine::Native), ..Options::default() });
    assert_eq!(settings(&advice), ["ring ll128 8"]);
}

#[test]
fn the_slowest_group_of_a_split_decides_and_a_lost_one_bars_nothing() {
    let group =
        |number| changed(two_regimes(), |row| (row.cell.split, row.cell.group) = (Split::Rail, number));
    // On average tree would still win, since only one group in four suffers.
    let suffers = changed(group(3), |row| scale(row, if is(row, "tree", Protocol::Ll) { 1.3 } else { 1.0 }));
    let lost = changed(group(4), |row| {
        (row.status, row.timing, row.location.lost) = (Status::Failed, None, vec!["n".into()])
    });
    let advice = |rows: Vec<Row>| {
        settings(&recommend(&[Run::of_rows(rows)], &Options::default(), &NoFiles).unwrap().0)
    };
    assert_eq!(advice([group(0), group(1), group(2), lost].concat()), ["tree ll 8", "ring simple 8"]);
    let rules = advice([group(0), group(1), group(2), suffers].concat());
    assert!(!rules.iter().any(|rule| rule.starts_with("tree ll ")), "{rules:?}");
}

#[test]
fn a_rule_is_not_made_of_what_the_jobs_environment_rules_out() {
    let mut options = Options::default();
    options.constraints.settings = Settings::of(&[("NCCL_ALGO", "^Tree")]);
    let advice = advise_with(&two_regimes(), &options);
    assert_eq!(settings(&advice), ["auto auto 8", "ring simple 8"]);
    assert!(advice.passed_over[0].contains("but NCCL_ALGO or NCCL_PROTO rules it out"));
}

#[test]
fn a_variant_with_few_settings_still_speaks_against_a_rule() {
    let mut halves = changed(two_regimes(), |row| {
        row.cell.dtype = DataType::Bf16;
        scale(row, if is(row, "tree", Protocol::Ll) { 1.4 } else { 1.0 });
    });
    halves.retain(|row| row.cell.channels.is_none() || is(row, "tree", Protocol::Ll));
    assert_eq!(settings(&advise(&[two_regimes(), halves].concat())), ["auto auto 8", "ring simple 8"]);
}

#[test]
fn no_limit_is_advised_where_the_defaults_have_no_time_to_check_it_by() {
    let lost = |is_lost: fn(&Row) -> bool, rows: Vec<Row>| {
        advise(&changed(rows, |row| {
            if row.cell.channels.is_none() && is_lost(row) {
                (row.status, row.timing) = (Status::Timeout, None);
            }
        }))
    };
    let gathers = changed(two_regimes(), |row| row.cell.collective = Collective::AllGather);
    for advice in [
        lost(|row| row.cell.bytes >= 512 << 20, two_regimes()),
        lost(|row| row.cell.collective == Collective::AllGather, [two_regimes(), gathers].concat()),
    ] {
        assert_eq!(
            (advice.max_nchannels, settings(&advice)),
            (None, vec!["tree ll 8".into(), "ring simple 8".into()])
        );
        assert!(advice.passed_over[0].contains("the defaults have no time for"), "{:?}", advice.passed_over);
    }
    assert_eq!(lost(|row| row.cell.bytes == 1024, two_regimes()).max_nchannels, Some(8));
}

/// A tree takes 0.6 times as long as the defaults for `f32`. For `bf16` it has these ratios, if it ran.
fn beside_halves(halves: &[(u64, Option<f64>)]) -> Vec<Row> {
    let both = |bytes: u64, dtype, ratio: Option<f64>| {
        let time_us = 20.0 + bytes as f64 / 1e5;
        let tree = ratio.map(|ratio| row(bytes, Some(("tree", Protocol::Ll)), None, ratio * time_us));
        changed(tree.into_iter().chain([row(bytes, None, None, time_us)]).collect(), |row| {
            row.cell.dtype = dtype
        })
    };
    let halves = halves.iter().flat_map(|&(bytes, ratio)| both(bytes, DataType::Bf16, ratio));
    sizes().flat_map(|bytes| both(bytes, DataType::F32, Some(0.6))).chain(halves).collect()
}

#[test]
fn a_variant_that_a_rule_slows_counts_although_it_ran_only_at_other_sizes() {
    for sizes in [&[5_000_000, 25_000_000, 100_000_000][..], &[3_000], &[3_000, 900_000_000]] {
        let advice =
            |ratio| advise(&beside_halves(&Vec::from_iter(sizes.iter().map(|&bytes| (bytes, ratio)))));
        let losing = advice(Some(1.5));
        assert!(losing.keeps_defaults(), "{sizes:?}");
        assert!(losing.passed_over[0].contains("1.50 times slower than the defaults with bf16"));
        assert_eq!([Some(0.6), None].map(|ratio| settings(&advice(ratio))), [["tree ll 32"]; 2]);
    }
}

#[test]
fn a_variants_loss_stands_beyond_a_row_that_is_lost_or_off_its_line() {
    for ratios in [[Some(1.5), Some(1.5), Some(1.5), None], [0.58, 0.74, 1.25, 3.2].map(Some)] {
        let sizes = [5_000_000, 25_000_000, 100_000_000, 400_000_000];
        let advice = advise(&beside_halves(&Vec::from_iter(sizes.into_iter().zip(ratios))));
        assert!(advice.forced_rules().all(|rule| rule.max_bytes < 100_000_000), "{:?}", advice.rules);
    }
}

#[test]
fn a_call_where_the_engine_changes_its_choice_may_gain_nothing() {
    let mut rows = beside_halves(&[]);
    let (call, usage) = (Call { bytes: 5 << 20, ..CALL }, Usage { count: 1.0, ..Usage::default() });
    let workload = Some(Workload { calls: [(call, usage)].into(), ..Workload::default() });
    let options = Options { workload, ..Options::default() };
    let low = |rows: &[Row]| advise_with(rows, &options).gain.rules.unwrap().low;
    assert!(low(&rows) > 1.6);
    let below = rows.iter_mut().filter(|row| row.cell.algorithm.is_auto() && row.cell.bytes < call.bytes);
    below.for_each(|row| row.used.protocol = Some(Protocol::Ll128));
    assert!((0.95..=1.0).contains(&low(&rows)), "{}", low(&rows));
}

#[test]
fn a_call_between_two_sizes_gains_what_the_rule_that_reaches_it_does() {
    let (call, usage) = (Call { bytes: 3 << 19, ..CALL }, Usage { count: 1.0, ..Usage::default() });
    let workload = Some(Workload { calls: [(call, usage)].into(), ..Workload::default() });
    let advice = advise_with(&two_regimes(), &Options { workload, ..Options::default() });
    // The defaults take 62.5 and 93.75 µs at the sizes around it, and both rules 70 µs at its own.
    assert_eq!(format!("{:.3}", advice.gain.rules.unwrap().speedup), format!("{:.3}", 78.125 / 70.0));
}

#[test]
fn a_call_just_beyond_a_rules_end_is_promised_nothing() {
    let mut rows = beside_halves(&[]);
    rows.retain(|row| row.cell.algorithm.is_auto() || row.cell.bytes <= 1 << 20);
    let gain = |bytes: u64| {
        let (call, usage) = (Call { bytes, ..CALL }, Usage { count: 1.0, ..Usage::default() });
        let steps =
            vec![Step { duration_us: 1e3, calls: vec![TimedCall { call, ..EXPOSED }], final_wait_us: 1e6 }];
        let options = Options {
            workload: Some(Workload { calls: [(call, usage)].into(), steps, ..Workload::default() }),
            ..Options::default()
        };
        let mut advice = advise_with(&rows, &options);
        advice.complete(EnvChoice::default(), &options);
        format!(
            "{:.2} {}",
            advice.gain.rules.unwrap().speedup,
            advice.saving.unwrap().saved_ms_per_step > 0.0
        )
    };
    assert_eq!([900_000, 1_200_000].map(gain), ["1.67 true", "1.00 false"]);
}

#[test]
fn a_variant_that_a_rule_slows_counts_between_and_beyond_its_own_sizes() {
    let halves = changed(two_regimes(), |row| {
        row.cell.dtype = DataType::Bf16;
        scale(row, if is(row, "tree", Protocol::Ll) { 2.0 } else { 1.0 });
    });
    let parts: [fn(&Row) -> bool; 4] = [
        |row| row.cell.bytes.ilog2() % 2 == 0,
        |row| row.cell.bytes == 4096,
        |row| row.cell.channels.is_some() || row.cell.bytes < 8192,
        |row| row.cell.channels.is_some(),
    ];
    for (case, is_kept) in parts.into_iter().enumerate() {
        let advice = advise(&Vec::from_iter(
            two_regimes().into_iter().chain(halves.iter().filter(|row| is_kept(row)).cloned()),
        ));
        assert!(
            advice.forced_rules().all(|rule| rule.names()[0] != "tree"),
            "{case}: {:?}",
            settings(&advice)
        );
        assert!(advice.passed_over[0].contains("with bf16"), "{case}");
    }
}

#[test]
fn a_rule_does_not_count_on_channels_that_the_defaults_seem_to_lack() {
    let mut rows = grid(|bytes, pair, channels| {
        let time_us = 10.0 + bytes as f64 / 1e4 / f64::from(channels.unwrap_or(16));
        Row { used: Default::default(), ..row(bytes, pair, channels, time_us) }
    });
    rows.retain(|row| !row.cell.algorithm.is_auto() || row.cell.channels.is_none());
    assert_eq!(advise(&rows).max_nchannels, Some(32));
    rows.push(Row {
        status: Status::Failed,
        timing: None,
        used: Default::default(),
        ..row(1024, None, Some(32), 0.0)
    });
    let advice = advise(&rows);
    assert!(
        advice.keeps_defaults() && advice.passed_over[0].contains("a limit of 32, which would build them")
    );
}

/// The engine's own choice is as fast as any other.
fn well_chosen() -> Vec<Row> {
    changed(two_regimes(), |row| scale(row, if row.cell.algorithm.is_auto() { 0.8 } else { 1.0 }))
}

#[test]
fn a_stray_baseline_at_either_end_is_no_gain() {
    for (least, most) in [(1 << 10, 1 << 30), (4 << 20, 1 << 30), (1 << 10, 64 << 20), (64 << 10, 256 << 20)]
    {
        for (bytes, factor) in [least, most].into_iter().flat_map(|bytes| [1.5, 3.0].map(|it| (bytes, it))) {
            let is_stray = |row: &Row| {
                (row.cell.bytes, row.cell.algorithm.is_auto(), row.cell.channels) == (bytes, true, None)
            };
            let mut rows = changed(well_chosen(), |row| scale(row, if is_stray(row) { factor } else { 1.0 }));
            rows.retain(|row| (least..=most).contains(&row.cell.bytes));
            let advice = advise(&rows);
            let gain = advice.gain.rules.unwrap().speedup;
            assert!(
                gain < 1.005 && advice.set_aside.len() == 1,
                "{bytes} {factor}: {gain} {:?}",
                advice.set_aside
            );
        }
    }
}

#[test]
fn a_fast_setting_that_timed_out_once_is_named() {
    let advice = advise(&changed(well_chosen(), |row| {
        if is(row, "ring", Protocol::Simple) {
            scale(row, 0.5);
            if row.cell.bytes == 8 << 20 {
                (row.status, row.timing) = (Status::Timeout, None);
            }
        }
    }));
    let reason = &advice.passed_over[0];
    assert!(reason.contains("ring simple") && reason.contains("2.00 times as fast"), "{reason}");
    assert!(reason.ends_with("went wrong in another cell. Sweep it again."), "{reason}");
}

#[test]
fn no_gain_rests_on_the_first_or_last_row_of_the_defaults() {
    for seed in 0..1000 {
        let mut rng = fastrand::Rng::with_seed(seed).fork();
        let mut machine = Machine::new(&mut rng);
        machine.misjudgement = 1.0;
        let (stride, first) = (rng.u32(1..=3), rng.u32(10..=24));
        let shifts = Vec::from_iter((first..=30).step_by(stride as usize).take(rng.usize(3..12)));
        let counts = Vec::from_iter(CHANNELS.into_iter().filter(|&count| count == 32 || rng.bool()));
        let (is_reported, noise) = (rng.bool(), [0.002, 0.01, 0.02][rng.usize(..3)]);
        let end = if rng.bool() { shifts[0] } else { shifts[shifts.len() - 1] };
        let mut rows = machine.sweep();
        rows.retain(|Row { cell, .. }| {
            shifts.contains(&cell.bytes.ilog2()) && cell.channels.is_none_or(|count| counts.contains(&count))
        });
        add_noise(&mut rows, noise, noise, &mut rng);
        let is_end = |row: &Row| (row.cell.bytes, row.cell.channels) == (1 << end, None);
        let mut rows = changed(rows, |row| {
            scale(row, if is_end(row) { 1.5 } else { 1.0 });
            row.cell.number = is_end(row).into();
            row.used = if is_reported { row.used.clone() } else { Default::default() };
        });
        let advice = advise(&rows);
        assert!(advice.set_aside.iter().any(|it| it.cell == 1), "seed {seed}");
        rows.retain(|row| !is_end(row));
        let [with, without] =
            [advice, advise(&rows)].map(|it| it.gain.rules.map_or(1.0, |gain| gain.speedup));
        assert!(with < 1.02 * without, "seed {seed}: {with} against {without}");
    }
}

#[test]
fn defaults_that_fall_further_behind_up_to_the_last_size_are_believed() {
    let mut rows = grid(|bytes, pair, channels| {
        let time_us = 100.0 + bytes as f64 / if pair.is_none() { 1e4 } else { 4e4 };
        Row { used: Default::default(), ..row(bytes, pair, channels, time_us) }
    });
    rows.retain(|row| row.cell.bytes <= 4 << 20);
    let advice = advise(&rows);
    assert_eq!(advice.set_aside, []);
    assert!(advice.forced_rules().any(|rule| rule.covers(4 << 20)));
}

#[test]
fn a_slow_last_size_is_believed_if_the_defaults_take_as_long_under_a_limit() {
    let mut machine = Machine::new(&mut fastrand::Rng::with_seed(1));
    machine.misjudgement = 1.0;
    let largest = sizes().last().unwrap();
    let advice = advise(&changed(machine.sweep(), |row| {
        scale(row, if row.cell.algorithm.is_auto() && row.cell.bytes == largest { 3.0 } else { 1.0 });
        row.used = Default::default();
    }));
    assert!(advice.set_aside.iter().all(|it| !it.reason.starts_with("auto took")), "{:?}", advice.set_aside);
    assert!(advice.forced_rules().any(|rule| rule.max_bytes == largest), "{:?}", advice.rules);
}

#[test]
fn a_small_loss_at_the_largest_size_rules_out_a_limit() {
    let limit = |loss: f64| {
        let is_hurt = |row: &Row| row.cell.bytes == 1 << 30 && row.cell.channels == Some(8);
        let mut rows = changed(two_regimes(), |row| scale(row, if is_hurt(row) { loss } else { 1.0 }));
        add_noise(&mut rows, 0.0, 0.02, &mut fastrand::Rng::with_seed(1));
        advise(&rows).max_nchannels
    };
    assert_eq!(limit(1.0), Some(8));
    assert_ne!(limit(1.08), Some(8));
}
