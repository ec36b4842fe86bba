//! `collbench explain`, on real sweeps and on recorded trials.

#[path = "../peers/stand_in.rs"]
mod stand_in;
mod trial;

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use trial::{Program, Trial};

const SMALL: &str = "--ranks 4 --virtual-nodes 2 --sizes 1K,64K --protocols ll,simple --channels 2";

fn program() -> Program {
    Program { path: env!("CARGO_BIN_EXE_collbench").into(), backend: "cpu".into() }
}

fn swept(flags: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    program().run(&format!("sweep --backend cpu --cell-time 1ms {flags} --out"), folder.path());
    folder
}

fn explained(run: &Path) -> Value {
    serde_json::from_str(&program().run("explain --json", run)).unwrap()
}

fn recorded(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/explain/recorded").join(name)
}

fn sum(parts: &Value) -> u64 {
    parts.as_object().unwrap().values().map(|time_ns| time_ns.as_u64().unwrap()).sum()
}

/// Each folder's name ends with what was planted: `rank-R`, `link-A-B` or `healthy`.
#[test]
fn recorded_trials_give_the_planted_cause_and_no_other() {
    let names = std::fs::read_dir(recorded(""))
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = Vec::from_iter(names.filter(|name| name != "README.md"));
    assert!(names.len() >= 8, "{names:?}");
    for name in names {
        let planted = match name.split('-').collect::<Vec<_>>()[..] {
            [.., "rank", rank] => vec![(rank.parse().unwrap(), None)],
            [.., "link", rank, peer] => vec![(rank.parse().unwrap(), Some(peer.parse().unwrap()))],
            [.., "healthy"] => Vec::new(),
            _ => panic!("{name} does not say what was planted"),
        };
        assert_eq!(program().suspects(&recorded(&name)), planted, "{name}");
    }
}

#[test]
fn a_seeded_trial_finds_a_link_inside_a_node() {
    let (trial, folder) = (Trial::draw(7, &program()), tempfile::tempdir().unwrap());
    assert_eq!((trial.kind, trial.cause), ("link in a node", Some((1, Some(0)))));
    // Twice as slow is found at a rate, which the benchmark measures and the recorded trials sample.
    trial.sweep(&program(), 10, folder.path());
    let first = program().suspects(folder.path()).first().copied();
    assert_eq!(first, trial.cause, "{}", program().run("explain", folder.path()));
}

#[test]
fn a_slow_rank_is_named_with_its_host_and_holds_the_critical_path() {
    let run = swept("--ranks 4 --sizes 64K,128K --algorithms ring --channels 1 --slow-rank 2 --slow-by 10");
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let explanation = explained(run.path());
    let suspect = &explanation["suspects"][0];
    assert_eq!(json!([suspect["rank"], suspect["host"], suspect["peer"]]), json!([2, host.trim(), null]));
    let cells = explanation["cells"].as_array().unwrap();
    let moving_ns = |rank: u64| {
        let stays = cells.iter().flat_map(|cell| cell["critical_path"]["stays"].as_array().unwrap());
        stays
            .filter(|stay| stay["rank"] == rank)
            .filter_map(|stay| stay["parts_ns"]["moving"].as_u64())
            .sum::<u64>()
    };
    assert!([0, 1, 3].into_iter().all(|rank| moving_ns(rank) < moving_ns(2)), "{cells:?}");

    let page = program().run("explain --cell 4", run.path());
    for words in
        ["Cell 4: allreduce", "It is limited by", "launch skew", "waiting for credit", "1. rank 2 on"]
    {
        assert!(page.contains(words), "{page}");
    }
    assert!(std::fs::read_to_string(run.path().join("results.csv")).unwrap().contains("on purpose"));
}

#[test]
fn the_parts_of_every_algorithm_add_up_and_the_path_crosses_ranks_and_nodes() {
    let run = swept(&format!("{SMALL} --collectives allreduce,allgather,alltoall --algorithms all"));
    let explanation = explained(run.path());
    let timed = explanation["cells"].as_array().unwrap().iter().filter(|cell| !cell["time_us"].is_null());
    let paths = Vec::from_iter(timed.map(|cell| &cell["critical_path"]));
    assert!(paths.len() > 20);
    for path in &paths {
        let stays = path["stays"].as_array().unwrap();
        assert_eq!(path["length_ns"], sum(&path["parts_ns"]), "{path}");
        assert_eq!(path["length_ns"], stays.iter().map(|stay| sum(&stay["parts_ns"])).sum::<u64>(), "{path}");
    }
    for part in ["launch_skew", "peer_wait", "moving", "network"] {
        assert!(paths.iter().any(|path| path["parts_ns"][part] != 0), "{part}");
    }
}

#[test]
fn nothing_of_nccl_is_called_moving_or_waiting() {
    let library = stand_in::stand_in_nccl(23207);
    let run = swept(&format!("{SMALL} --algorithms ring --engine nccl --nccl-lib {library}"));
    let explanation = explained(run.path());
    for cell in explanation["cells"].as_array().unwrap() {
        let path = &cell["critical_path"];
        assert_eq!(Vec::from_iter(path["parts_ns"].as_object().unwrap().keys()).len(), 3, "{path}");
        assert_eq!(
            path["length_ns"],
            ["launch_skew", "network", "unseen"]
                .map(|part| path["parts_ns"][part].as_u64().unwrap())
                .iter()
                .sum::<u64>()
        );
    }
    let overview = program().run("explain", run.path());
    assert!(overview.contains("NCCL reports") && !overview.contains("peer_wait"), "{overview}");
}

#[test]
fn a_run_without_steps_says_what_cannot_be_seen() {
    let untraced = swept("--sizes 1K,1M --algorithms ring --protocols simple --channels 1 --trace off");
    let without_events = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/h200-allreduce");
    for (run, cause) in [
        (untraced.path().to_owned(), "has no stored steps"),
        (untraced.path().join("results.csv"), "bare results file"),
        (without_events.clone(), "events.bin"),
    ] {
        let (explanation, text) = (explained(&run), program().run("explain", &run));
        assert_eq!(json!([explanation["operations"], explanation["suspects"]]), json!([0, []]));
        assert!(text.contains(cause) && !text.contains("No rank or link stands out"), "{text}");
    }
    let text = program().run("explain", &without_events);
    assert!(text.contains("fixed costs limit it") && text.contains("grow with the size"), "{text}");
}

#[test]
fn steps_that_are_cut_short_are_used_as_far_as_they_go() {
    let run = swept(&format!("{SMALL} --algorithms ring"));
    let (path, whole) =
        (run.path().join("events.bin"), explained(run.path())["operations"].as_u64().unwrap());
    let events = std::fs::read(&path).unwrap();
    std::fs::write(&path, &events[..events.len() - 1]).unwrap();
    let explanation = explained(run.path());
    assert_eq!(explanation["operations"], whole - 1);
    assert!(explanation["caveats"][0].as_str().unwrap().contains("ends inside an operation"));
}

#[test]
fn mistakes_exit_with_2_and_name_the_flag() {
    for (arguments, cause) in [
        ("explain tests/data/h200-allreduce --cell 999", "--cell 999"),
        ("explain nowhere", "nowhere"),
        ("sweep --dry-run --backend cpu --slow-rank 4", "--slow-rank: 4 is outside 0 to 3"),
        ("sweep --dry-run --backend cpu --slow-link 1", "--slow-link"),
        ("sweep --dry-run --backend cpu --slow-link 1:1", "two different ranks"),
        ("sweep --dry-run --backend cpu --slow-by 3", "--slow-rank or --slow-link"),
        ("sweep --dry-run --backend cpu --slow-rank 1 --slow-by nan", "--slow-by"),
    ] {
        let mut command = Command::new(program().path);
        let output =
            command.args(arguments.split(' ')).current_dir(env!("CARGO_MANIFEST_DIR")).output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{arguments}: {message}");
    }
}
