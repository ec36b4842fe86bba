//! `tune` on rows that invite wrong advice.

use serde_json::{Value, json};

use crate::{collbench, faults};

fn advice(arguments: &str) -> Value {
    serde_json::from_str(&collbench(&faults(), &format!("tune --json {arguments}")).expect(0)).unwrap()
}

/// The limit, and each forced rule as `ranks nodes algorithm protocol channels gain`.
fn settings(advice: &Value) -> (Option<u64>, Vec<String>) {
    let forced = advice["rules"].as_array().unwrap().iter().filter(|rule| rule["algorithm"] != "auto");
    let describe = |rule: &Value| {
        let keys = ["ranks", "nodes", "algorithm", "protocol", "channels"].map(|key| rule[key].to_string());
        format!(
            "{} {:.2}",
            keys.join(" ").replace('"', ""),
            rule["gain"]["rules"]["speedup"].as_f64().unwrap()
        )
    };
    (advice["max_nchannels"].as_u64(), forced.map(describe).collect())
}

/// `tune` on a table that is one of the faults, changed line by line.
fn edited(name: &str, edit: impl Fn(&str) -> String) -> crate::Outcome {
    let (dir, text) = (tempfile::tempdir().unwrap(), std::fs::read_to_string(faults().join(name)).unwrap());
    std::fs::write(dir.path().join(name), String::from_iter(text.lines().map(|line| edit(line) + "\n")))
        .unwrap();
    collbench(dir.path(), &format!("tune {name}"))
}

#[test]
fn the_defaults_are_kept_where_nothing_safe_is_faster_and_the_reason_is_given() {
    for (arguments, reason) in [
        ("lost-baseline-a.csv", "The defaults gave no time in 1 cell (timeout in cell 0: allreduce of 1 MiB"),
        ("impossible-row-a.csv", "ring ll on 4 channels took 3.0 us for allreduce of 64 MiB"),
        ("hiccup-baseline-a.csv", "sweep with `--collectives allreduce --sizes 4194304 --algorithms auto"),
        ("tune-outlier-a.csv", "auto took 304.9 us for allreduce of 1 MiB"),
        ("limit-hides-loss-a.csv", "1.33 times slower at 1 GiB"),
        ("dtype-loser.csv", "1.60 times slower than the defaults with bf16"),
        ("wrong-column.csv", "Never recommended: tree ll (wrong in cell 2"),
        ("short-allreduce.csv", "allreduce on 16 ranks on 2 nodes was measured only to 4 KiB"),
        ("workload-run.csv --workload workload-big-calls-unmeasured.csv", "(99.98% of the bytes)"),
    ] {
        let text = collbench(&faults(), &format!("tune {arguments}")).expect(0);
        assert!(text.starts_with("Keep the defaults.\n") && text.contains(reason), "{arguments}: {text}");
        let advice = advice(arguments);
        assert_eq!((settings(&advice), &advice["gain"]["rules"]["speedup"]), ((None, vec![]), &json!(1.0)));
    }
}

#[test]
fn only_the_stray_row_is_set_aside() {
    for (name, cell) in
        [("impossible-row-a.csv", 152), ("hiccup-baseline-a.csv", 132), ("tune-outlier-a.csv", 8)]
    {
        let advice = advice(name);
        let cells = Vec::from_iter(advice["set_aside"].as_array().unwrap().iter().map(|row| &row["cell"]));
        assert_eq!(cells, [cell], "{name}");
    }
}

#[test]
fn a_slow_range_of_several_sizes_still_gets_its_rule() {
    let slow_at_2_mib = |line: &str| line.replace(",40.972,40.562,41.381", ",409.72,405.62,413.81");
    let text = edited("tune-outlier-a.csv", slow_at_2_mib).expect(0);
    assert!(
        text.starts_with("Keep the default channel limits, and apply 1 rule.") && !text.contains("Set aside")
    );
    assert!(text.contains("8.33x"), "{text}");
}

#[test]
fn real_gains_are_advised_with_the_channels_and_nodes_that_nccl_will_have() {
    for (arguments, limit, rule) in [
        ("nvlink-domain-a.csv", None, "72 1 nvls simple 24 2.14"),
        ("nvls-channels-a.csv", Some(24), "8 1 nvls simple 24 1.29"),
        ("second-shape.csv", None, "16 2 tree ll 8 2.00"),
        ("false-keep-defaults-a.csv", None, "8 1 ring simple 8 2.00"),
        ("run-h100", None, "8 1 tree simple 16 1.25"),
        ("run-h100 run-a100", None, "8 1 tree simple 16 1.25"),
        ("run-a100 run-h100", None, "8 1 tree simple 16 1.25"),
    ] {
        assert_eq!(settings(&advice(arguments)), (limit, vec![rule.into()]), "{arguments}");
    }
    assert!(advice("nvls-channels-a.csv")["headline"].as_str().unwrap().contains("NCCL_MIN_CTAS=24"));
    assert!(
        advice("run-a100 run-h100")["warnings"].to_string().contains("run-a100, which ran on NVIDIA A100")
    );
}

#[test]
fn runs_with_other_settings_are_not_pooled() {
    let dir = tempfile::tempdir().unwrap();
    let slow = dir.path().join("slow");
    std::fs::create_dir(&slow).unwrap();
    std::fs::copy(faults().join("run-a100/results.csv"), slow.join("results.csv")).unwrap();
    let mut info: Value =
        serde_json::from_slice(&std::fs::read(faults().join("run-h100/run.json")).unwrap()).unwrap();
    info["settings"] = json!([{"name": "NCCL_P2P_DISABLE", "value": "1", "origin": "environment"}]);
    std::fs::write(slow.join("run.json"), info.to_string()).unwrap();
    let advice = advice(&format!("{} run-h100", slow.display()));
    assert_eq!(settings(&advice), (None, vec!["8 1 tree simple 16 1.25".into()]));
    assert!(advice["warnings"].to_string().contains("NCCL_P2P_DISABLE is 1 there, and unset in"));
}

#[test]
fn rows_that_cannot_tell_say_so_and_what_to_run() {
    for (arguments, code, words) in [
        (
            "default.log",
            0,
            "This run cannot tell: it measured only the defaults. Run `collbench sweep --tune`",
        ),
        ("one-crashed-a-1.log one-crashed-a-2.log one-crashed-a-3.log", 0, "it measured only the defaults"),
        ("default.log algo-tree.log", 0, "NCCL_ALGO=Tree is 2.00 times as fast"),
        ("default.log algo-tree.log", 0, "Measure it again with NCCL_PROTO set as well"),
        ("nothing-comparable-a.csv", 2, "no rows can be compared"),
        ("run-a100/results.csv run-h100/results.csv", 2, "cannot tell: its repeats differ 10.0-fold"),
        ("column-nchannels.csv", 2, "`nchannels` (did you mean `channels`?)"),
    ] {
        let outcome = collbench(&faults(), &format!("tune {arguments}"));
        let said = outcome.stderr.clone() + &outcome.expect(code);
        assert!(said.contains(words) && !said.contains("Keep the defaults"), "{arguments}: {said}");
        assert!(!said.contains("  chosen"), "{arguments}: {said}");
    }
    let text = edited("column-nchannels.csv", |line| line.replace("nchannels", "channels")).expect(0);
    assert!(text.starts_with("Set NCCL_MIN_NCHANNELS=32") && text.contains("1.80x"), "{text}");
}

#[test]
fn wrong_data_from_the_defaults_is_the_headline() {
    let text = collbench(&faults(), "tune floor-wrong-a.log").expect(1);
    assert!(
        text.starts_with("NCCL's own choice gave wrong data (wrong in cell 2: allreduce of 4 MiB"),
        "{text}"
    );
    let wrong_at_4_kib = |line: &str| line.replace("auto,16,2,2.27.5,4096,ok", "auto,16,2,2.27.5,4096,wrong");
    let text = edited("second-shape.csv", wrong_at_4_kib).expect(1);
    assert!(text.starts_with("NCCL's own choice gave wrong data") && !text.contains("tree"), "{text}");
}

#[test]
fn a_workload_counts_the_calls_of_one_rank() {
    for log in ["workload-a.log", "workload-a-rank0.log"] {
        let time_us =
            advice(&format!("workload-a-run.log --workload {log}"))["curve"][0]["limits_time_us"].as_f64();
        assert_eq!(format!("{:.1}", time_us.unwrap()), "1757.8");
    }
}

#[test]
fn a_log_with_other_settings_is_not_taken_for_the_defaults() {
    let dir = tempfile::tempdir().unwrap();
    let log = |name: &str, from: &str, settings: &[&str]| {
        let text = std::fs::read_to_string(faults().join(from)).unwrap();
        let lines = settings
            .iter()
            .map(|it| format!("gpu00:1:1 [0] NCCL INFO {}\n", it.replace('=', " set by environment to ")));
        let text = text.replace("#\n#    ", &format!("{}#\n#    ", String::from_iter(lines)));
        std::fs::write(dir.path().join(name), text).unwrap();
    };
    log("tree.log", "algo-tree.log", &["NCCL_PROTO=Simple"]);
    log("first.log", "default.log", &[]);
    assert!(collbench(dir.path(), "tune first.log tree.log").expect(0).contains("2.00x"));
    for setting in ["NCCL_IB_DISABLE=1", "NCCL_MAX_NCHANNELS=2", "NCCL_ALGO=^Tree"] {
        log("first.log", "default.log", &[setting]);
        let text = collbench(dir.path(), "tune first.log tree.log").expect(0);
        let name = setting.split('=').next().unwrap();
        assert!(
            text.starts_with("This run cannot tell") && text.contains(&format!("since {name} is")),
            "{text}"
        );
    }
}

#[test]
fn a_kept_line_that_defeats_the_advice_is_named() {
    let dir = tempfile::tempdir().unwrap();
    let command = format!("tune {} --out .", faults().join("second-shape.csv").display());
    assert_eq!(collbench(dir.path(), &command).stderr, "");
    let conf = dir.path().join("nccl.conf");
    std::fs::write(&conf, std::fs::read_to_string(&conf).unwrap() + "NCCL_ALGO=Ring\nNCCL_MAX_NCHANNELS=2\n")
        .unwrap();
    let stderr = collbench(dir.path(), &command).stderr;
    assert!(
        stderr.contains("rules out tree ll") && stderr.contains("keeps NCCL_MAX_NCHANNELS=2"),
        "{stderr}"
    );
}

#[test]
fn a_slow_last_baseline_is_not_borne_out_by_a_setting_that_is_merely_close() {
    let outcome = edited("impossible-row-a.csv", |line| {
        let fields = Vec::from_iter(line.split(','));
        match (fields[0], fields[3].parse::<u64>()) {
            (_, Ok(bytes)) if bytes > 64 << 20 => String::new(),
            ("ring", Ok(0x400_0000)) if fields[1] == "ll" => String::new(),
            ("auto", Ok(0x400_0000)) => {
                line.replace("460.49", "690.7").replace("451.28", "676.9").replace("469.7", "704.5")
            }
            _ => line.into(),
        }
    });
    let text = outcome.expect(0);
    assert!(text.contains("auto took 690.7 us") && !text.contains("Expected gain"), "{text}");
}

#[test]
fn a_first_baseline_that_matches_the_best_setting_is_not_blamed_for_a_slow_second() {
    let outcome = edited("impossible-row-a.csv", |line| {
        let fields = Vec::from_iter(line.split(','));
        match (fields[0], fields[3].parse::<u64>()) {
            (_, Ok(bytes)) if bytes < 4 << 20 => String::new(),
            ("auto", Ok(0x100_0000)) => {
                line.replace("151.9", "227.9").replace("148.86", "223.3").replace("154.94", "232.4")
            }
            _ => line.into(),
        }
    });
    let text = outcome.expect(0);
    assert!(text.contains("auto took 227.9 us") && !text.contains("Expected gain"), "{text}");
}

/// `tune` on a folder of these files, or on the one table among them.
fn on_files(extension: &str, texts: &[String]) -> String {
    let dir = tempfile::tempdir().unwrap();
    for (number, text) in texts.iter().enumerate() {
        std::fs::write(dir.path().join(format!("{number}.{extension}")), text).unwrap();
    }
    collbench(dir.path(), if extension == "csv" { "tune 0.csv" } else { "tune ." }).expect(0)
}

/// A log with these messages of NCCL's, on hosts with this prefix.
fn log_with(messages: &[impl AsRef<str>], hosts: &str, time_us: impl Fn(u64) -> f64) -> String {
    let lines = String::from_iter(messages.iter().map(|it| format!("h:1:1 [0] NCCL INFO {}\n", it.as_ref())));
    crate::log("2.27.3", time_us)
        .replace("# size", &format!("{lines}# size"))
        .replace(" on ", &format!(" on {hosts}"))
}

/// The first line of `tune` on a folder of logs, and all of it. Each log has a setting or none, its GPU, its hosts' prefix,
/// and how long it takes.
fn on_logs(logs: &[(&str, &str, &str, f64)]) -> (String, String) {
    let log = |&(settings, gpu, hosts, factor): &(&str, &str, &str, f64)| {
        let messages =
            Vec::from_iter(settings.split_whitespace().map(|it| it.replace('=', " set by environment to ")));
        log_with(&messages, hosts, |bytes| factor * (20.0 + bytes as f64 / 1e5)).replace("H100", gpu)
    };
    let text = on_files("log", &Vec::from_iter(logs.iter().map(log)));
    (text.lines().next().unwrap().into(), text)
}

const TREE: &str = "NCCL_ALGO=Tree NCCL_PROTO=Simple";

#[test]
fn unlike_tests_in_one_folder_are_not_pooled() {
    assert!(on_logs(&[("", "H100", "a", 2.0), (TREE, "H100", "a", 1.0)]).1.contains("2.00x as fast"));
    for (first, cause) in [
        (("", "A100", "a", 2.0), "which ran on NVIDIA H100"),
        (("NCCL_IB_DISABLE=1", "H100", "a", 2.0), "since NCCL_IB_DISABLE is unset there"),
        (("", "H100", "b", 2.0), "nothing shows those hosts to be as fast as bone, btwo"),
    ] {
        let (headline, text) = on_logs(&[first, (TREE, "H100", "a", 1.0)]);
        assert!(headline.starts_with("This run cannot tell") && text.contains(cause), "{text}");
    }
}

#[test]
fn a_setting_is_set_against_the_defaults_of_its_own_hosts_or_of_like_ones() {
    let (headline, text) =
        on_logs(&[("", "H100", "a", 2.0), ("", "H100", "b", 1.0), (TREE, "H100", "b", 1.3)]);
    assert!(
        headline.starts_with("Keep the defaults") && text.contains("Left out: rows from aone, atwo"),
        "{text}"
    );
    let (_, text) = on_logs(&[("", "H100", "a", 2.0), ("", "H100", "b", 2.0), (TREE, "H100", "b", 1.0)]);
    assert!(text.contains("2.00x as fast") && !text.contains("Left out"), "{text}");
    let ring = "NCCL_ALGO=Ring NCCL_PROTO=Simple";
    let (headline, _) = on_logs(&[
        ("", "H100", "a", 2.0),
        (ring, "H100", "a", 2.0),
        ("", "H100", "b", 2.2),
        (TREE, "H100", "b", 1.1),
    ]);
    assert!(headline.starts_with("This run cannot tell: some settings were left out"), "{headline}");
}

/// `tune` on a table with these further columns. Each line of `rows` is repeated at 11 sizes up to its largest.
fn on_table(columns: &str, rows: &[(&str, f64, u64)]) -> String {
    let mut text = format!("engine,collective,ranks,bytes,time_us,algorithm,protocol,channels{columns}\n");
    for (rest, factor, largest) in rows {
        for bytes in (5..=15).map(|power| 1u64 << (2 * power)).filter(|bytes| bytes <= largest) {
            text += &format!("nccl,allreduce,8,{bytes},{},{rest}\n", factor * (20.0 + bytes as f64 / 1e5));
        }
    }
    on_files("csv", &[text])
}

#[test]
fn rows_over_another_network_are_not_compared() {
    let text = on_table(
        ",transport",
        &[("auto,auto,auto,tcp", 3.0, 1 << 30), ("tree,ll,auto,fabric", 1.0, 1 << 30)],
    );
    assert!(
        text.starts_with("This run cannot tell") && text.contains("the transport is fabric there"),
        "{text}"
    );
}

#[test]
fn sizes_at_which_only_the_defaults_ran_say_nothing_for_them() {
    let tried_up_to =
        |largest| on_table("", &[("auto,auto,auto", 1.0, 1 << 30), ("tree,ll,auto", 1.5, largest)]);
    assert!([1 << 10, 1 << 24].iter().all(|&bytes| tried_up_to(bytes).starts_with("This run cannot tell")));
    let text = tried_up_to(1 << 26);
    assert!(
        text.starts_with("Keep the defaults") && text.contains("at 2 sizes (256 MiB to 1 GiB)"),
        "{text}"
    );
}

#[test]
fn no_rule_slows_groups_of_calls() {
    let with_groups = |factor| {
        let rows = [
            ("auto,auto,auto,1", 2.0),
            ("tree,ll,auto,1", 1.0),
            ("auto,auto,auto,4", 1.0),
            ("tree,ll,auto,4", factor),
        ];
        on_table(",aggregate", &rows.map(|(rest, factor)| (rest, factor, 1 << 30)))
    };
    let (gaining, losing) = (with_groups(0.5), with_groups(1.6));
    assert!(gaining.contains("2.00x as fast for allreduce of up to 1 GiB,"), "{gaining}");
    assert!(
        losing.starts_with("Keep the defaults")
            && losing.contains("slower than the defaults with groups of 4"),
        "{losing}"
    );
}

#[test]
fn a_narrower_or_another_network_is_no_gain_of_the_trees() {
    let log = |messages: &[&str], hosts: &str, bytes_per_us: f64| {
        log_with(messages, hosts, |bytes| 200.0 + bytes as f64 / bytes_per_us)
    };
    let tree = [
        "Using network IB",
        "NCCL_ALGO set by environment to Tree",
        "NCCL_PROTO set by environment to Simple",
    ];
    let narrower = on_files("log", &[log(&[], "a", 5e4), log(&[], "b", 1e5), log(&tree, "b", 8e4)]);
    assert!(narrower.starts_with("Keep the defaults"), "{narrower}");
    let fallback = on_files("log", &[log(&["Using network Socket"], "a", 1e4), log(&tree, "a", 8e4)]);
    assert!(
        fallback.starts_with("This run cannot tell") && fallback.contains("is IB there, and Socket"),
        "{fallback}"
    );
}

#[test]
fn no_limit_slows_groups_of_the_largest_calls() {
    let with_large_groups = |factor| {
        let mut text = "engine,collective,ranks,bytes,channels,aggregate,time_us\n".to_owned();
        for (bytes, calls) in (5..=14).flat_map(|power| [(1u64 << (2 * power), 1), (1 << (2 * power), 8)]) {
            let (time_us, limited) =
                (20.0 + bytes as f64 / 1e5, if calls * bytes > 1 << 28 { factor } else { 0.8 });
            text += &format!("nccl,allreduce,8,{bytes},auto,{calls},{time_us}\n");
            text += &format!("nccl,allreduce,8,{bytes},4,{calls},{}\n", limited * time_us);
        }
        on_files("csv", &[text]).contains("NCCL_MAX_NCHANNELS=4")
    };
    assert_eq!([0.8, 1.6].map(with_large_groups), [true, false]);
}

#[test]
fn neither_plain_logs_nor_the_rendezvous_part_the_defaults_from_a_setting() {
    let site = "NCCL_SOCKET_IFNAME=eth0 NCCL_COMM_ID=a:";
    let (defaults, tree, plain) = (format!("{site}1"), format!("{site}2 {TREE}"), ("", "H100", "a", 2.0));
    let (_, text) = on_logs(&[plain, plain, plain, (&defaults, "H100", "a", 2.0), (&tree, "H100", "a", 1.0)]);
    assert!(text.contains("2.00x as fast"), "{text}");
    let ring = "NCCL_ALGO=Ring NCCL_PROTO=Simple";
    let (headline, _) = on_logs(&[plain, (ring, "H100", "a", 2.0), (TREE, "A100", "a", 1.0)]);
    assert!(headline.starts_with("This run cannot tell: some settings were left out"), "{headline}");
}
