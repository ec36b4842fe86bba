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

/// Keeps this thread and its children to one core. Cores can really differ in speed by half, as when another machine
/// uses a core's second thread, and `explain` would then rightly find more than was planted.
fn use_one_core() {
    // SAFETY: an empty set is all zeros, and the calls only read and write that set.
    unsafe {
        let mut cores: libc::cpu_set_t = std::mem::zeroed();
        libc::CPU_SET(libc::sched_getcpu().try_into().unwrap(), &mut cores);
        assert_eq!(libc::sched_setaffinity(0, size_of_val(&cores), &cores), 0);
    }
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
    assert_eq!(names.len(), 14, "{names:?}");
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
fn seeded_trials_name_what_is_twice_as_slow_and_nothing_else() {
    use_one_core();
    for (seed, kind, cause) in
        [(7, "link in a node", Some((1, Some(0)))), (13, "rank", Some((2, None))), (0, "healthy", None)]
    {
        let (trial, folder) = (Trial::draw(seed, &program()), tempfile::tempdir().unwrap());
        assert_eq!((trial.kind, trial.cause), (kind, cause));
        trial.sweep(&program(), folder.path());
        let found = program().suspects(folder.path());
        assert_eq!(found, Vec::from_iter(cause), "{}", program().run("explain", folder.path()));
    }
}

#[test]
fn a_slow_rank_holds_the_critical_path() {
    let explanation = explained(&recorded("h200-ring-rank-3"));
    let mut moving_ns = std::collections::BTreeMap::<u64, u64>::new();
    for cell in explanation["cells"].as_array().unwrap() {
        for stay in cell["critical_path"]["stays"].as_array().unwrap() {
            *moving_ns.entry(stay["rank"].as_u64().unwrap()).or_default() +=
                stay["parts_ns"]["moving"].as_u64().unwrap_or(0);
        }
    }
    let own_ns = moving_ns.remove(&3).unwrap();
    assert!(own_ns > moving_ns.values().sum(), "{own_ns} against {moving_ns:?}");
}

#[test]
fn a_slow_rank_is_named_with_its_host() {
    use_one_core();
    let run = swept("--ranks 4 --sizes 64K,256K,1M --algorithms ring --channels 1 --slow-rank 2");
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    let explanation = explained(run.path());
    let suspects = explanation["suspects"].as_array().unwrap().iter();
    let found = Vec::from_iter(suspects.map(|it| json!([it["rank"], it["host"], it["peer"]])));
    assert_eq!(found, [json!([2, host.trim(), null])]);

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
    assert_eq!(paths.len(), 32);
    for path in &paths {
        let stays = path["stays"].as_array().unwrap();
        assert_eq!(path["length_ns"], sum(&path["parts_ns"]), "{path}");
        assert_eq!(path["length_ns"], stays.iter().map(|stay| sum(&stay["parts_ns"])).sum::<u64>(), "{path}");
    }
    for part in ["launch_skew", "peer_wait", "moving", "network"] {
        assert!(paths.iter().any(|path| path["parts_ns"][part].as_u64().unwrap() > 0), "{part}");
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

#[test]
fn a_clock_that_is_coarser_than_the_steps_is_a_caveat() {
    let run = swept("--ranks 2 --sizes 1K --algorithms ring --protocols ll --channels 1");
    let caveats = |tick_ns: u64| {
        let header = "cell,rank,clock,offset_ns,error_ns,drift_ppm,drift_error_ppm,tick_ns";
        std::fs::write(run.path().join("clocks.csv"), format!("{header}\n0,0,gpu,5,9,,,{tick_ns}\n"))
            .unwrap();
        explained(run.path())["caveats"].to_string()
    };
    assert!(caveats(1 << 30).contains("ticks every 1073741824 ns. In 1 of the cells"));
    assert!(!caveats(1).contains("ticks"));
}
