//! `collbench tune` and `sweep --tune`, and engines that follow what they write.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::stand_in::stand_in_nccl;
use crate::{columns, corpus, sweep, sweep_with};

const USED: &str = "bytes algorithm_used protocol_used channels_used";

/// A finished `tune`, and the folder that it wrote into.
struct Tuned {
    code: i32,
    output: String,
    scratch: TempDir,
}

impl Tuned {
    fn file(&self, name: &str) -> PathBuf {
        self.scratch.path().join("tuned").join(name)
    }

    fn json(&self) -> Value {
        serde_json::from_str(&self.output).unwrap_or_else(|_| panic!("{}", self.output))
    }
}

fn tune(run: &Path, flags: &str) -> Tuned {
    let scratch = tempfile::tempdir().unwrap();
    let mut command =
        Command::new(std::env::var("COLLBENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_collbench").into()));
    command
        .arg("tune")
        .arg(run)
        .args(flags.split_whitespace())
        .arg("--out")
        .arg(scratch.path().join("tuned"));
    let ended = command.output().unwrap();
    let output = String::from_utf8(if ended.status.success() { ended.stdout } else { ended.stderr }).unwrap();
    Tuned { code: ended.status.code().unwrap(), output, scratch }
}

/// A candidate's engine, algorithm, protocol and channels, and its time at a size.
type Candidate<'a> = (&'a str, fn(f64) -> f64);

/// Tunes from made-up rows of 1 KiB to 64 MiB. `what` is the collective, the ranks and the placement.
fn tune_made_up(what: &str, candidates: &[Candidate], flags: &str) -> Tuned {
    let mut text =
        String::from("collective,ranks,placement,engine,algorithm,protocol,channels,bytes,time_us,");
    text += "time_low_us,time_high_us,backend,nodes,dtype,launch,status\n";
    for (bytes, (candidate, time_us)) in
        (10..=26).flat_map(|shift| candidates.iter().map(move |candidate| (1u64 << shift, candidate)))
    {
        let time_us = time_us(bytes as f64);
        writeln!(text, "{what},{candidate},{bytes},{time_us},{time_us},{time_us},cuda,1,f32,graph,ok")
            .unwrap();
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    tune(file.path(), flags)
}

/// Tree Simple up to 48 KiB and ring LL above, on 2 channels: what no engine would choose by itself.
fn odd_advice() -> Tuned {
    let candidates: [Candidate; 3] = [
        ("nccl,auto,auto,auto", |bytes| 99.0 + bytes),
        ("nccl,tree,simple,2", |bytes| 1.0 + bytes / 1024.0),
        ("nccl,ring,ll,2", |bytes| 37.0 + bytes / 4096.0),
    ];
    tune_made_up("allreduce,2,out", &candidates, "--json")
}

#[test]
fn the_json_result_has_the_limits_and_the_rules() {
    let advice = odd_advice().json();
    assert_eq!((&advice["min_nchannels"], &advice["max_nchannels"]), (&json!(2), &json!(2)));
    let keys =
        ["collective", "ranks", "nodes", "min_bytes", "max_bytes", "algorithm", "protocol", "channels"];
    let rules = advice["rules"].as_array().unwrap().iter().map(|rule| json!(keys.map(|key| &rule[key])));
    let expected = [
        json!(["allreduce", 2, 1, 0, 49152, "tree", "simple", 2]),
        json!(["allreduce", 2, 1, 49153, 64 << 20, "ring", "ll", 2]),
    ];
    assert_eq!(Vec::from_iter(rules), expected);
    assert!(advice["warnings"].to_string().contains("displaces a vendor's"));
}

#[test]
fn both_engines_follow_the_written_files() {
    let flags = "--backend cpu --ranks 2 --algorithms auto --channels auto --sizes 48K,64K --cell-time 1ms";
    let on_nccl = |version| format!("--engine nccl --nccl-lib {}", stand_in_nccl(version));
    for (engine, variable, file) in [
        (on_nccl(23207), "NCCL_TUNER_PLUGIN", "libnccl-tuner-collbench.so"),
        (on_nccl(22304), "NCCL_TUNER_PLUGIN", "libnccl-tuner-collbench.so"),
        (String::new(), "NCCL_TUNER_CONFIG_FILE", "nccl_tuner.conf"),
    ] {
        let tuned = odd_advice();
        let [conf, rules] = ["nccl.conf", file].map(|name| tuned.file(name).display().to_string());
        let rows = sweep_with(&format!("{flags} {engine}"), &[("NCCL_CONF_FILE", &conf), (variable, &rules)])
            .rows(0);
        assert_eq!(columns(&rows, USED), ["49152 tree simple 2", "65536 ring ll 2"], "{engine}");
    }
}

#[test]
fn a_published_run_gives_marked_advice_and_bad_flags_are_refused() {
    let run = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/h200-allreduce");
    let Tuned { code, output, .. } = tune(&run, "");
    assert_eq!(code, 0, "{output}");
    for part in [
        "The gain is unknown",
        "Not measured for NCCL on a cluster",
        "direct",
        "Time against channels",
        "collbench sweep --engine native",
    ] {
        assert!(output.contains(part), "{part}: {output}");
    }
    assert!(!output.contains("NCCL_") && !output.contains("export"), "{output}");
    for (flags, cause) in [
        ("--tolerance 300", "not a percentage"),
        ("--max-channels 2", "no limit of 2 or fewer channels was measured"),
        ("--engine nccl", "no row of the nccl engine is `ok`"),
        ("--workload /nowhere.csv", "/nowhere.csv"),
    ] {
        let refused = tune(&run, flags);
        assert!(refused.code == 2 && refused.output.contains(cause), "{flags}: {}", refused.output);
        assert!(!refused.file("").exists());
    }
}

#[test]
fn an_msccl_file_wins_only_where_it_beats_the_same_executor() {
    let candidates: [Candidate; 4] = [
        ("native,ring,simple,1", |bytes| 20.0 + bytes / 4096.0),
        ("native,msccl:allreduce-allpairs-4n,ll,1", |bytes| 10.0 + bytes / 3500.0),
        ("native,msccl:allreduce-allpairs-4n,ll,2", |bytes| 10.0 + bytes / 4000.0),
        ("nccl,auto,auto,auto", |bytes| 3.0 * (10.0 + bytes / 4000.0)),
    ];
    let flags = format!("--json --msccl {}/configs", env!("CARGO_MANIFEST_DIR"));
    let tuned = tune_made_up("allreduce,4,in", &candidates, &flags);
    let file = &tuned.json()["msccl"][0];
    let (win, load) = (&file["wins"][0], &file["loads"][0]);
    assert_eq!([&win["min_bytes"], &win["max_bytes"], &win["channels"]], [1024, 512 << 10, 2]);
    assert!((win["over_nccl"].as_f64().unwrap() - 3.0).abs() < 1e-6);
    assert_eq!([&load["min_bytes"], &load["max_bytes"]], [1024, 128 << 10]);
    assert!(file["notes"].to_string().contains("only on its own count of channels, 1"));
    let written = std::fs::read_to_string(tuned.file("msccl_algos.xml")).unwrap();
    assert!(
        written.contains(r#"allpairs-4n.xml" minbytes="1024" maxbytes="131073" proto="LL"/>"#),
        "{written}"
    );
    let swept =
        sweep(&format!("--backend cpu --msccl {} --dry-run", tuned.file("msccl_algos.xml").display()));
    assert!(swept.code == 0 && swept.stdout.contains("msccl:allreduce-allpairs-4n"), "{}", swept.stderr);

    for (placement, flags, note) in
        [("out", &*flags, "only calls that are in place"), ("in", "--json", "name it with --msccl")]
    {
        let tuned = tune_made_up(&format!("allreduce,4,{placement}"), &candidates, flags);
        assert!(
            tuned.json()["msccl"][0]["notes"].to_string().contains(note)
                && !tuned.file("msccl_algos.xml").exists()
        );
    }
}

#[test]
fn a_run_says_where_its_msccl_files_are() {
    let run = sweep(
        "--backend cpu --msccl configs/allreduce-allpairs-4n.xml --sizes 1K --protocols ll --channels 1",
    );
    let info: Value = serde_json::from_slice(&std::fs::read(run.folder().join("run.json")).unwrap()).unwrap();
    let file = std::path::absolute("configs/allreduce-allpairs-4n.xml").unwrap();
    assert_eq!(info["plan"]["msccl-paths"], json!([file]));
    assert_eq!(tune(&run.folder(), "--json").json()["msccl"][0]["compared"], true);
}

#[test]
#[ignore = "needs the corpus"]
fn corpus_msccl_gets_no_size_at_which_it_would_jam() {
    let candidates: [Candidate; 2] = [
        ("native,ring,simple,1", |bytes| 20.0 + bytes / 2048.0),
        ("native,msccl:tools-allgather-doubling-16n-simple,simple,1", |bytes| 10.0 + bytes / 4096.0),
    ];
    let flags = format!("--json --msccl {}", corpus().join("msccl").display());
    let file = &tune_made_up("allgather,16,in", &candidates, &flags).json()["msccl"][0];
    assert_eq!([&file["wins"][0]["max_bytes"], &file["loads"][0]["max_bytes"]], [64 << 20, 8 << 20]);
    assert!(file["notes"].to_string().contains("would jam above 8 MiB"));
}

#[test]
fn tuning_nccl_ends_with_the_plugin_in_force_and_a_confirmed_gain() {
    let flags =
        "--tune --json --backend cpu --ranks 2 --sizes 2K..16K --channels 4 --cell-time 1ms --trace off";
    let flags = format!("{flags} --engine nccl --nccl-lib {}", stand_in_nccl(23207));
    let run = sweep_with(&flags, &[("STAND_IN_SLOW_RING_LL", "1")]);
    let rows = run.rows(0);
    assert!(rows.iter().enumerate().all(|(number, row)| row["cell"] == number.to_string()));
    let advice: Value = serde_json::from_str(&run.stdout).unwrap();
    let confirmation = &advice["confirmation"];
    // The defaults take 50 ms more in every call, which is many times what a call takes.
    assert!(confirmation["gain"]["speedup"].as_f64() > Some(5.0), "{advice:#}");
    assert!(confirmation["gain"]["low"].as_f64() > Some(1.0), "{advice:#}");
    assert_eq!(["sizes_between", "withdrawn"].map(|key| &confirmation[key]), [&json!(1), &json!([])]);
    assert_eq!(confirmation["sizes_in_force"], confirmation["sizes"]);
    let ran =
        |side| columns(&run.table(&format!("confirm-1/{side}/results.csv")), "algorithm_used protocol_used");
    assert!(ran("defaults").contains(&"ring ll".into()) && !ran("files").contains(&"ring ll".into()));
    let stored: Value =
        serde_json::from_slice(&std::fs::read(run.folder().join("tuned/tune.json")).unwrap()).unwrap();
    assert_eq!(stored["rules"], advice["rules"]);
}

/// `sweep --tune` on the stand-in, from 4 to 64 KiB.
fn tuning_flags() -> String {
    let flags = "--tune --json --backend cpu --ranks 2 --sizes 4K..64K --channels 4 --cell-time 1ms --trace off --batch 1";
    format!(
        "{flags} --algorithms ring,tree --protocols ll,simple --engine nccl --nccl-lib {}",
        stand_in_nccl(23207)
    )
}

#[test]
fn where_a_vendors_tuner_is_right_the_plugin_repeats_it() {
    let always_tree: [Candidate; 2] = [("nccl,auto,auto,auto", |_| 2.0), ("nccl,tree,simple,auto", |_| 1.0)];
    let vendor = tune_made_up("allreduce,2,out", &always_tree, "");
    let vendor = vendor.file("libnccl-tuner-collbench.so").display().to_string();
    // Only trees are fast: LL up to 16 KiB and Simple above. Without a tuner, NCCL takes rings.
    let delays = "3:0:999999 5:0:999999 0:16385:999999 2:0:16384";
    let run = sweep_with(&tuning_flags(), &[("STAND_IN_VENDOR", &vendor), ("STAND_IN_DELAYS", delays)]);
    let tuners = BTreeSet::from_iter(columns(&run.rows(0), "algorithm tuner"));
    assert_eq!(Vec::from_iter(tuners), ["auto libnccl-tuner-collbench.so", "ring ", "tree "]);
    let ran = columns(&run.table("confirm-1/files/results.csv"), "bytes algorithm_used protocol_used");
    for expected in ["4096 tree ll", "65536 tree simple"] {
        assert!(ran.iter().any(|it| it == expected) && ran.iter().all(|it| it.contains("tree")), "{ran:?}");
    }
}

#[test]
fn what_confirming_withdrew_is_not_written_again() {
    // The defaults take ring LL, then ring Simple. Tree LL alone is fast, except between two of the grid's sizes.
    let delays = "3:0:8192 3:16384:999999 5:0:999999 2:0:999999 0:8193:16383";
    let run = sweep_with(&tuning_flags(), &[("STAND_IN_DELAYS", delays)]);
    let confirmed: Value = serde_json::from_str(&run.stdout).unwrap();
    assert!(confirmed["confirmation"]["withdrawn"][0].as_str().unwrap().starts_with("tree ll for allreduce"));
    let algorithms = |advice: &Value| {
        [4096, 12288, 65536].map(|bytes| {
            let mut rules = advice["rules"].as_array().unwrap().iter();
            rules.find(|rule| rule["max_bytes"].as_u64() >= Some(bytes)).unwrap()["algorithm"].clone()
        })
    };
    let again = tune(&run.folder(), "--json");
    assert_eq!(again.json()["rules"], confirmed["rules"]);
    let plugin = |dir: PathBuf| std::fs::read(dir.join("libnccl-tuner-collbench.so")).unwrap();
    assert!(plugin(again.file("")) == plugin(run.folder().join("tuned")));
    for path in [run.folder(), run.folder().join("results.csv")] {
        assert_eq!(algorithms(&tune(&path, "--json --tolerance 20").json()), ["tree", "auto", "tree"]);
    }
}

#[test]
fn a_search_that_is_interrupted_while_confirming_leaves_no_advice() {
    let scratch = tempfile::tempdir().unwrap();
    let (out, mut command) = (scratch.path().join("run"), Command::new(env!("CARGO_BIN_EXE_collbench")));
    command
        .arg("sweep")
        .args(tuning_flags().split(' '))
        .arg("--out")
        .arg(&out)
        .env("STAND_IN_SLOW_RING_LL", "1");
    let mut child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    while !out.join("confirm-1/files").exists() && child.try_wait().unwrap().is_none() {
        std::thread::sleep(Duration::from_millis(1));
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    assert!(!out.join("tuned").exists());
    let candidate = std::fs::read_to_string(out.join("confirm-1/candidate/nccl.conf")).unwrap();
    assert!(candidate.starts_with("# Written by collbench tune, format 1. Not confirmed."), "{candidate}");
}

#[test]
fn the_written_file_keeps_the_settings_of_the_one_that_it_replaces() {
    let flags = "--tune --backend cpu --ranks 2 --sizes 64K --channels 2 --max-channels 2 --algorithms auto";
    let flags = format!("{flags} --cell-time 1ms --engine nccl --nccl-lib {}", stand_in_nccl(23207));
    let site = tempfile::NamedTempFile::new().unwrap();
    let with_site = |more: &str| {
        std::fs::write(&site, format!("NCCL_ALGO=Tree\nFI_PROVIDER=efa\nNCCL_MAX_NCHANNELS=3\n{more}"))
            .unwrap();
        let run = sweep_with(&flags, &[("NCCL_CONF_FILE", site.path().to_str().unwrap())]);
        let rows = run.table("confirm-1/files/results.csv");
        assert_eq!(columns(&rows[..1], USED), ["65536 tree simple 2"], "{}", run.stderr);
        run
    };
    let settings = |path: PathBuf| {
        let text = std::fs::read_to_string(path).unwrap();
        Vec::from_iter(text.lines().filter(|line| !line.starts_with('#'))).join(" ")
    };
    let (run, expected) = (with_site(""), "NCCL_MIN_NCHANNELS=2 NCCL_MAX_NCHANNELS=2 NCCL_ALGO=Tree");
    assert_eq!(
        settings(run.folder().join("confirm-1/candidate/nccl.conf")),
        format!("{expected} FI_PROVIDER=efa")
    );
    // Where the file is not at hand, the run still says which of NCCL's settings it held.
    std::fs::remove_dir_all(run.folder().join("tuned")).unwrap();
    assert_eq!(settings(tune(&run.folder(), "--max-channels 2").file("nccl.conf")), expected);

    let run = with_site("NCCL_PLUGIN_API_TOKEN=FAKE123\n");
    assert!(!settings(run.folder().join("confirm-1/candidate/nccl.conf")).contains("FAKE123"));
}

#[test]
fn tuning_the_native_engine_confirms_its_rules_through_the_same_file() {
    let flags = "--tune --json --backend cpu --ranks 2 --sizes 4K,16K,64K --channels 1,2 --max-channels 1 --cell-time 1ms";
    // A budget below the defaults' count makes a limit certain, whatever the times are.
    let run = sweep_with(flags, &[("NCCL_MIN_NCHANNELS", "4")]);
    assert_eq!(
        BTreeSet::from_iter(columns(&run.rows(0), "channels")),
        ["1", "auto"].map(String::from).into()
    );
    let most = |side| {
        columns(&run.table(&format!("confirm-1/{side}/results.csv")), "channels_used").into_iter().max()
    };
    assert_eq!([most("defaults"), most("files")], ["4", "1"].map(|count| Some(count.into())));
    let collectives = columns(&run.table("confirm-1/files/results.csv"), "collective");
    assert!(collectives.contains(&"alltoall".into()));
}

#[test]
fn what_cannot_be_tuned_is_refused_before_measuring() {
    for (flags, cause) in [
        ("--tune --msccl configs/allreduce-allpairs-4n.xml", "it takes no MSCCL files"),
        ("--tune --aggregate 2", "no --aggregate"),
        ("--tune --channels auto", "it needs counts"),
        ("--tune --channels 4 --max-channels 2", "within --max-channels"),
        ("--tune --resume", "cannot be resumed"),
        ("--tolerance 5", "--tolerance: it needs --tune"),
    ] {
        let run = sweep(&format!("--backend cpu {flags}"));
        assert!(run.code == 2 && run.stderr.contains(cause), "{flags}: {}", run.stderr);
        assert!(!run.folder().exists());
    }
    assert_eq!(sweep("--backend cpu --config configs/tune.toml --dry-run").code, 0);
}

#[test]
fn an_unfinished_run_never_says_to_keep_the_defaults() {
    let run =
        sweep_with(&tuning_flags(), &[("STAND_IN_DELAYS", "3:0:999999 5:0:999999 2:0:999999 0:0:999999")]);
    std::fs::remove_dir_all(run.folder().join("tuned")).unwrap();
    let headline = tune(&run.folder(), "--json --tolerance 100").json()["headline"].to_string();
    assert!(
        headline.starts_with("\"This run cannot tell") && headline.contains("search stopped"),
        "{headline}"
    );
}

#[test]
fn a_dry_run_of_a_search_counts_what_it_will_measure_and_keeps_to_the_budget() {
    let seconds = |flags: &str| {
        let grid = "--backend cpu --ranks 2 --sizes 1K,2K --algorithms auto,ring,tree --channels 1..32 --cell-time 1s";
        let plan: serde_json::Value =
            sweep(&format!("{grid} --dry-run --json {flags}")).stdout.parse().unwrap();
        plan["expected_seconds"].as_f64().unwrap()
    };
    assert_eq!(["", "--tune", "--tune --budget 5s"].map(seconds), [87.0, 21.0, 5.0]);
}
