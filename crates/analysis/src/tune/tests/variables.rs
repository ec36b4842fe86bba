//! The search of variables and the choice among environments, on a made-up machine with 2% noise.

use collbench_run::{Env, Row, Run, Status};

use super::machine::{add_noise, row, scale};
use crate::tune::env::choose_env;
use crate::tune::search::{Variables, search_variables};
use crate::tune::{Options, Workload};

fn sizes() -> Vec<u64> {
    (10..=26).map(|shift| 1 << shift).collect()
}

/// `factor` gives the share of the time that an environment leaves at a size. Each process is up to 4% off besides.
fn rows(envs: &[Env], sizes: &[u64], rng: &mut fastrand::Rng, factor: impl Fn(&Env, u64) -> f64) -> Vec<Row> {
    let mut rows = Vec::new();
    for env in envs {
        let process = 0.96 + 0.08 * rng.f64();
        for &bytes in sizes {
            let mut row =
                row(bytes, None, None, 20.0 * process + bytes as f64 / 1e4 * process * factor(env, bytes));
            row.cell.env = env.clone();
            rows.push(row);
        }
    }
    add_noise(&mut rows, 0.02, 0.02, rng);
    rows
}

fn found(seed: u64, factor: impl Fn(&Env, u64) -> f64) -> String {
    let variables = Variables::from_iter((0..12).map(|at| (format!("V{at}"), vec!["1".into(), "2".into()])));
    let mut rng = fastrand::Rng::with_seed(seed).fork();
    let mut measure = |_, envs: &[Env], sizes: &[u64]| Ok(rows(envs, sizes, &mut rng, &factor));
    search_variables(variables, &sizes(), &Options::default(), &mut measure).unwrap().env.to_string()
}

fn has(env: &Env, name: &str) -> bool {
    env.0.contains_key(name)
}

#[test]
fn variables_that_do_nothing_are_not_kept() {
    (0..100).for_each(|seed| assert_eq!(found(seed, |_, _| 1.0), "", "seed {seed}"));
}

#[test]
fn a_pair_that_only_works_together_is_found_beside_one_that_harms() {
    let factor = |env: &Env, _| {
        (if has(env, "V3") && has(env, "V9") { 0.5 } else { 1.0 }) * if has(env, "V5") { 3.0 } else { 1.0 }
    };
    for seed in 0..100 {
        let env: Env = found(seed, factor).parse().unwrap();
        assert_eq!(Vec::from_iter(env.0.keys()), ["V3", "V9"], "seed {seed}");
    }
}

#[test]
fn of_two_that_each_suffice_one_is_kept_with_its_best_value() {
    let factor = |env: &Env, _| match (env.0.get("V1").map(String::as_str), has(env, "V2")) {
        (Some("2"), _) => 0.4,
        (Some(_), _) | (_, true) => 0.6,
        _ => 1.0,
    };
    (0..20).for_each(|seed| assert_eq!(found(seed, factor), "V1=2", "seed {seed}"));
}

#[test]
fn of_values_that_cannot_be_told_apart_the_least_is_kept() {
    let factor = |env: &Env, _| match env.0.get("V1").map(String::as_str) {
        Some("1") => 0.41,
        Some(_) => 0.4,
        None => 1.0,
    };
    let envs = ["", "V1=1", "V1=2"].map(|env| env.parse().unwrap());
    let exact = |env: &Env| {
        Vec::from_iter(sizes().into_iter().map(|bytes| {
            let mut row = row(bytes, None, None, (20.0 + bytes as f64 / 1e4) * factor(env, bytes));
            row.cell.env = env.clone();
            row
        }))
    };
    let rows = Vec::from_iter(envs.iter().flat_map(exact));
    assert_eq!(choose_env(&[Vec::from_iter(&rows)], &Options::default()).unwrap().env.to_string(), "V1=1");
}

#[test]
fn a_gain_is_not_advised_with_a_loss_a_fault_or_an_unread_variable() {
    let envs = ["", "A=1"].map(|env| env.parse().unwrap());
    let choose = |slow_up_to: u64, change: fn(&mut Row)| {
        let factor = |env: &Env, bytes| match env.is_baseline() {
            true => 1.0,
            false if bytes <= slow_up_to => 4.0,
            false => 0.3,
        };
        let mut rows = rows(&envs, &sizes(), &mut fastrand::Rng::with_seed(1), factor);
        rows.iter_mut().filter(|row| !row.cell.env.is_baseline()).for_each(change);
        let choice = choose_env(&[Vec::from_iter(&rows)], &Options::default()).unwrap();
        format!("{}|{}", choice.env, choice.passed_over.concat())
    };
    assert_eq!(choose(0, |_| {}), "A=1|");
    let with_loss = choose(1 << 20, |_| {});
    assert!(with_loss.starts_with("|A=1 is up to") && with_loss.contains("as long"), "{with_loss}");
    assert_eq!(
        choose(0, |row| row.used.unread = vec!["A".into()]),
        "|A=1 is not advised: NCCL never read A."
    );
    let wrong = |row: &mut Row| row.status = if row.cell.bytes == 4096 { Status::Wrong } else { row.status };
    assert_eq!(choose(0, wrong), "|A=1 is not advised: cell 0 ended as `wrong`.");
}

#[test]
fn microseconds_lost_at_small_sizes_are_stated_or_weighed_by_the_workload() {
    let envs = ["", "A=1"].map(|env| env.parse().unwrap());
    let mut rows =
        rows(
            &envs,
            &sizes(),
            &mut fastrand::Rng::with_seed(1),
            |env, _| if env.is_baseline() { 1.0 } else { 0.1 },
        );
    let is_small = |row: &&mut Row| !row.cell.env.is_baseline() && row.cell.bytes <= 8 << 10;
    rows.iter_mut().filter(is_small).for_each(|row| scale(row, 1.6));
    let choose = |calls: Option<&str>| {
        let parse = |calls| {
            Workload::parse("w.csv".as_ref(), format!("collective,ranks,bytes,calls\n{calls}\n")).unwrap()
        };
        choose_env(&[Vec::from_iter(&rows)], &Options { workload: calls.map(parse), ..Options::default() })
            .unwrap()
    };
    let ranges = choose(None).gain.unwrap().ranges();
    assert!(ranges[0].calls.ends_with("to 64 MiB") && ranges[0].speedup > 2.0, "{}", ranges[0].calls);
    assert_eq!(ranges.last().unwrap().calls, "allreduce of 1 KiB to 8 KiB");
    assert_eq!(choose(Some("allreduce,16,32M,1\nallreduce,16,2K,10")).env, envs[1]);
    assert_eq!(choose(Some("allreduce,16,32M,1\nallreduce,16,2K,1000")).env, envs[0]);
    assert_eq!(choose(Some("allreduce,16,32M,1\nallgather,16,2K,1")).env, envs[0]);
}

#[test]
fn a_socket_thread_is_advised_on_real_hosts_however_it_slows_tiny_calls() {
    for (host, from_16_mib, slower) in [(1, "1.91", "8 KiB"), (2, "1.98", "8 KiB"), (3, "2.00", "128 KiB")] {
        let path = format!("{}/../../tests/data/socket-threads/h100-{host}.csv", env!("CARGO_MANIFEST_DIR"));
        let rows = Run::open(path.as_ref()).unwrap().rows;
        let choice = choose_env(&[Vec::from_iter(&rows)], &Options::default()).unwrap();
        assert_eq!(choice.env.to_string(), "NCCL_SOCKET_NTHREADS=1", "host {host}");
        let gain = choice.gain.unwrap();
        let large = gain.sizes.iter().filter(|size| size.bytes >= 16 << 20).map(|size| size.gain.speedup);
        assert_eq!(format!("{:.2}", large.product::<f64>().cbrt()), from_16_mib);
        assert_eq!(gain.ranges().last().unwrap().calls, format!("allreduce of 1 KiB to {slower}"));
    }
}

#[test]
fn a_stray_row_neither_makes_nor_hides_a_gain() {
    let envs = ["", "A=1"].map(|env| env.parse::<Env>().unwrap());
    for (share, strays) in [(1.0, &envs[0]), (0.3, &envs[0]), (0.3, &envs[1])] {
        let factor = |env: &Env, _| if env.is_baseline() { 1.0 } else { share };
        let mut rows = rows(&envs, &sizes(), &mut fastrand::Rng::with_seed(2), factor);
        let is_stray =
            |row: &&mut Row| row.cell.env == *strays && [1 << 20, 1 << 24].contains(&row.cell.bytes);
        rows.iter_mut().filter(is_stray).for_each(|row| scale(row, 2.0));
        let chosen = choose_env(&[Vec::from_iter(&rows)], &Options::default()).unwrap().env;
        assert_eq!(chosen, envs[usize::from(share < 1.0)], "{share} {strays}");
    }
}

type Change<'a> = &'a dyn Fn(&mut Vec<Row>);

/// What is chosen from runs of the baseline and `A=1`, in which `A=1` leaves a share of each size's whole time.
fn chosen(runs: &[Change], share: fn(u64) -> f64, calls: Option<&str>) -> String {
    let run = |change: &Change| {
        let mut rows = Vec::new();
        for (bytes, env) in sizes().into_iter().flat_map(|bytes| [(bytes, ""), (bytes, "A=1")]) {
            rows.push(row(
                bytes,
                None,
                None,
                (20.0 + bytes as f64 / 1e4) * if env.is_empty() { 1.0 } else { share(bytes) },
            ));
            rows.last_mut().unwrap().cell.env = env.parse().unwrap();
        }
        change(&mut rows);
        rows
    };
    let runs = Vec::from_iter(runs.iter().map(run));
    let parse = |calls| {
        Workload::parse("w.csv".as_ref(), format!("collective,ranks,bytes,calls\n{calls}\n")).unwrap()
    };
    let options = Options { workload: calls.map(parse), ..Options::default() };
    let choice = choose_env(&Vec::from_iter(runs.iter().map(Vec::from_iter)), &options).unwrap();
    format!("{}|{}", choice.env, choice.passed_over.concat())
}

#[test]
fn a_workload_decides_between_gains_at_some_sizes_and_losses_at_others() {
    let large_calls = Some("allreduce,16,64M,1");
    let helps_small = |bytes| if bytes < 4 << 20 { 0.8 } else { 1.09 };
    assert_eq!(
        chosen(&[&|_| {}], helps_small, large_calls),
        "|A=1 is up to 1.25x as fast, but it gains too little overall."
    );
    assert!(chosen(&[&|_| {}], helps_small, None).ends_with("takes 1.09x as long."));
    assert_eq!(chosen(&[&|_| {}], helps_small, Some("allreduce,16,4K,1")), "A=1|");
    let helps_large = |bytes| if bytes < 16 << 20 { 1.5 } else { 0.5 };
    assert_eq!(chosen(&[&|_| {}], helps_large, large_calls), "A=1|");
    assert!(chosen(&[&|_| {}], helps_large, None).starts_with("|A=1 is up to 2.00x as fast, but"));
}

#[test]
fn another_run_a_better_rule_and_failing_defaults_are_not_taken_for_a_gain() {
    let slow_day = |rows: &mut Vec<Row>| {
        rows.retain(|row| row.cell.env.is_baseline());
        rows.iter_mut().for_each(|row| scale(row, 1.4));
    };
    assert_eq!(chosen(&[&slow_day, &|_| {}], |_| 1.0, None), "|");
    let with_rule = |rows: &mut Vec<Row>| {
        let tree = Some(("tree", collbench_core::collective::Protocol::Simple));
        rows.extend(
            sizes().into_iter().map(|bytes| row(bytes, tree, Some(8), 0.4 * (20.0 + bytes as f64 / 1e4))),
        );
    };
    assert!(
        chosen(&[&with_rule], |_| 0.8, None)
            .contains("|A=1 is up to 1.25x as fast, but other settings gain more")
    );
    let hang = |rows: &mut Vec<Row>| (rows[20].status, rows[20].timing) = (Status::Timeout, None);
    assert!(chosen(&[&hang], |_| 1.0, None).starts_with("|A=1 ran soundly where the defaults failed"));
}
