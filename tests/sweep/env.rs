//! `--env`, and the search of variables, against the stand-in for libnccl.

use std::process::Command;

use serde_json::{Value, json};

use crate::stand_in::stand_in_nccl;
use crate::{Sweep, binary, columns, sweep, sweep_with};

fn on_nccl(flags: &str, environment: &[(&str, &str)]) -> Sweep {
    let library = stand_in_nccl(23207);
    let engine = if flags.contains("--engine") { "" } else { "--engine nccl" };
    let small =
        "--backend cpu --ranks 2 --algorithms auto --channels auto --cell-time 1ms --batch 1 --trace off";
    sweep_with(&format!("{small} {engine} --nccl-lib {library} {flags}"), environment)
}

#[test]
fn values_are_crossed_and_reach_nccl_alone() {
    let flags = "--engine both --sizes 4K --env NCCL_NTHREADS=default,128 --env NCCL_ALGO=Ring,Tree";
    let swept = on_nccl(flags, &[("NCCL_ALGO", "Ring")]);
    assert_eq!(
        columns(&swept.rows(0)[1..], "env algorithm_used threads_used env_unread"),
        [
            "NCCL_ALGO=Ring ring 512 ",
            "NCCL_ALGO=Tree tree 512 ",
            "NCCL_ALGO=Ring NCCL_NTHREADS=128 ring 128 ",
            "NCCL_ALGO=Tree NCCL_NTHREADS=128 tree 128 "
        ]
    );
    assert_eq!(columns(&swept.rows(0)[..1], "engine env"), ["native "]);
    let metrics = std::fs::read_to_string(swept.folder().join("metrics.prom")).unwrap();
    assert!(
        metrics.contains(r#"env="NCCL_ALGO=Tree NCCL_NTHREADS=128""#) && !swept.stderr.contains("never read")
    );
}

#[test]
fn nccls_rows_say_how_many_cores_stayed_spare() {
    let rows = on_nccl("--engine both --sizes 4K", &[]).rows(0);
    let cores_per_rank = std::thread::available_parallelism().unwrap().get() as f64 / 2.0;
    let spare_cores: f64 = rows[1]["spare_cores"].parse().unwrap();
    assert!(rows[0]["spare_cores"].is_empty() && (0.0..cores_per_rank).contains(&spare_cores), "{rows:?}");
}

#[test]
fn tune_is_the_next_command_only_if_it_has_a_baseline() {
    for (values, has_baseline) in [("default,128", true), ("128,256", false)] {
        let swept = on_nccl(&format!("--sizes 4K --channels 2 --env NCCL_NTHREADS={values}"), &[]);
        assert_eq!(swept.stdout.contains("collbench tune "), has_baseline, "{}", swept.stdout);
    }
}

#[test]
fn a_variable_that_nothing_reads_is_named() {
    let swept =
        on_nccl("--sizes 4K --env NCCL_ALGOO=default,Tree --env FI_X=1", &[("STAND_IN_READS", "FI_X")]);
    assert_eq!(columns(&swept.rows(0), "env_unread"), ["", "NCCL_ALGOO"]);
    assert!(swept.stderr.contains("never read NCCL_ALGOO") && !swept.stderr.contains("never read FI_X"));
    let searched = on_nccl("--sizes 4K,8K --channels 2 --tune --env NCCL_ALGOO=Tree", &[]);
    assert!(searched.stdout.contains("NCCL never read NCCL_ALGOO"), "{}", searched.stdout);
}

#[test]
fn a_value_that_hangs_or_crashes_costs_only_its_cells() {
    let flags = "--sizes 4K,8K --timeout 2s --env STAND_IN_FAULT=hang,default,crash";
    let rows = on_nccl(flags, &[("STAND_IN_FAULT_BYTES", "4096")]).rows(1);
    assert_eq!(columns(&rows, "status").join(" "), "timeout ok failed ok ok ok");
}

#[test]
fn a_cell_never_runs_under_another_value_than_its_row_says() {
    let rows = on_nccl("--sizes 4K --channels 2 --env NCCL_MAX_NCHANNELS=1", &[]).rows(0);
    assert_eq!(
        columns(&rows, "channels status note"),
        ["auto ok ", "2 skipped this cell's other axes take the place of NCCL_MAX_NCHANNELS"]
    );
}

#[test]
fn a_secret_reaches_nccl_and_no_file() {
    let flags = "--sizes 4K,8K --env MY_TOKEN=default,hunter2,hunter3 --env OTHER=1,ghp_16C7e42F292c6912E7710c838347Ae178B4a";
    let swept = on_nccl(flags, &[("STAND_IN_READS", "MY_TOKEN OTHER")]);
    assert_eq!(
        columns(&swept.rows(0)[2..6], "env").join(","),
        "MY_TOKEN=***2 OTHER=1,MY_TOKEN=***2 OTHER=***2,MY_TOKEN=***3 OTHER=1,MY_TOKEN=***3 OTHER=***2"
    );
    let files = swept.folder().read_dir().unwrap().map(|entry| std::fs::read(entry.unwrap().path()).unwrap());
    for text in
        files.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).chain([swept.stdout, swept.stderr])
    {
        assert!(!text.contains("hunter") && !text.contains("16C7e42F"));
    }
}

#[test]
fn a_list_in_a_configuration_file_keeps_its_values_commas() {
    let config = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&config, "[env]\nNCCL_ALGO = [\"Ring,Tree\", \"Tree\"]\nNCCL_NTHREADS = [128]\n").unwrap();
    let rows = on_nccl(&format!("--sizes 4K --config {}", config.path().display()), &[]).rows(0);
    assert_eq!(
        columns(&rows, "env"),
        ["NCCL_ALGO=Ring,Tree NCCL_NTHREADS=128", "NCCL_ALGO=Tree NCCL_NTHREADS=128"]
    );
}

#[test]
fn mistakes_are_refused() {
    for (flags, message) in [
        ("--env NCCL_ALGO", "--env: it takes NAME=A,B"),
        ("--env 1A=2", "--env: it takes NAME=A,B"),
        ("--env A=1,", "a value can neither be empty"),
        ("--env A=1 --env A=2", "A is given twice"),
        ("--env A=1", "it is for NCCL"),
    ] {
        let refused = sweep(&format!("--backend cpu {flags}"));
        assert!(refused.code == 2 && refused.stderr.contains(message), "{flags}: {}", refused.stderr);
    }
}

/// Searches twelve variables, all of which the stand-in reads. It is three times as fast if `needed` are all set.
fn searched(needed: &str) -> (Sweep, Value) {
    let names = Vec::from_iter((0..12).map(|at| format!("NCCL_V{at}")));
    let flags = String::from_iter(names.iter().map(|name| format!("--env {name}=1 ")));
    let environment = [("STAND_IN_READS", &names.join(" ")[..]), ("STAND_IN_SLOW_UNLESS", needed)];
    let swept = on_nccl(&format!("--tune --channels 2 --sizes 4K,8K,16K --json {flags}"), &environment);
    assert_eq!(swept.code, 0, "{}", swept.stderr);
    let advice = serde_json::from_str(&swept.stdout).unwrap();
    (swept, advice)
}

#[test]
fn the_search_finds_a_pair_among_twelve_variables() {
    let (swept, advice) = searched("NCCL_V3 NCCL_V9");
    assert_eq!(advice["env"], json!({"NCCL_V3": "1", "NCCL_V9": "1"}));
    let written = |name| std::fs::read_to_string(swept.folder().join("tuned").join(name)).unwrap();
    assert!(written("nccl.conf").ends_with("\nNCCL_V3=1\nNCCL_V9=1\n"), "{}", written("nccl.conf"));
    assert!(written("env.sh").ends_with("\nexport NCCL_V3=1\nexport NCCL_V9=1\n"));
    let again =
        Command::new(binary()).arg("tune").arg(swept.folder()).args(["--tolerance", "5"]).output().unwrap();
    assert!(again.stdout.starts_with(b"Set NCCL_V3=1 NCCL_V9=1.\n"), "{again:?}");
}

#[test]
fn the_search_keeps_none_of_twelve_variables_that_do_nothing() {
    let (swept, advice) = searched("NCCL_NEVER_SET");
    assert_eq!(advice["env"], json!({}));
    assert!(!swept.folder().join("tuned/env.sh").exists());
}

#[test]
fn a_budget_ends_the_search_and_the_answer_says_what_was_left() {
    let flags = "--tune --channels 2 --sizes 4K,8K,16K --json --env NCCL_V=1 --budget";
    let environment = [("STAND_IN_READS", "NCCL_V"), ("STAND_IN_SLOW_UNLESS", "NCCL_V")];
    let searched = |budget: &str| {
        let swept = on_nccl(&format!("{flags} {budget}"), &environment);
        (swept.rows(0).len(), serde_json::from_str::<Value>(&swept.stdout).unwrap())
    };
    let (rows, advice) = searched("1ms");
    let headline = advice["headline"].as_str().unwrap();
    assert!(headline.starts_with("This run cannot tell: its budget ended") && headline.contains("variables"));
    assert_eq!((rows, &advice["env"]), (2, &json!({})));
    let (_, advice) = searched("1h");
    assert!(advice["headline"] == "Set NCCL_V=1." && !advice.to_string().contains("budget"), "{advice}");
}

#[test]
fn a_size_at_which_every_call_hangs_does_not_outlast_the_budget() {
    let flags = "--tune --tune-env off --channels 1,2,4 --sizes 4K --timeout 2s --budget 6s";
    let rows = on_nccl(flags, &[("STAND_IN_FAULT", "hang"), ("STAND_IN_FAULT_BYTES", "4096")]).rows(2);
    let count = |status| columns(&rows, "status").iter().filter(|it| *it == status).count();
    assert_eq!((count("timeout"), count("ok")), (1, 0));
    assert!(columns(&rows, "note").iter().any(|note| note.contains("the budget ended while a call hung")));
}

#[test]
fn buffers_that_win_are_named_with_the_way_to_get_them() {
    let fast = [("STAND_IN_FAST_WINDOWS", "1")];
    let tuned =
        |swept: &Sweep| Command::new(binary()).arg("tune").arg(swept.folder()).output().unwrap().stdout;
    let searched = on_nccl("--tune --tune-env off --channels 2 --sizes 4K,8K,16K", &fast);
    let swept = on_nccl("--buffers plain,registered,symmetric --sizes 4K,8K,16K", &fast);
    for text in [searched.stdout.clone().into(), tuned(&searched), tuned(&swept)] {
        let text = String::from_utf8(text).unwrap();
        let first_gain = text.lines().nth(1).unwrap();
        assert!(
            first_gain.ends_with("as fast for allreduce of 4 KiB to 16 KiB, with symmetric buffers"),
            "{text}"
        );
        assert!(text.contains("register_mem_pool(pool, symm=True)") && !text.contains("registered buffers"));
    }
    for (flags, environment) in [("--buffers plain", &fast), ("", &[("STAND_IN_SLOW_UNLESS", "NCCL_V")])] {
        let searched =
            on_nccl(&format!("--tune --tune-env off --channels 2 --sizes 4K,8K,16K {flags}"), environment);
        assert!(searched.code == 0 && !searched.stdout.contains("buffers"), "{}", searched.stdout);
    }
}
