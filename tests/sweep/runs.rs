//! Sweeps that go well: their rows, their steps and what they print.

use std::collections::BTreeSet;

use crate::stand_in::stand_in_nccl;
use crate::{Row, columns, corpus, sweep, sweep_with};

const BRIEF: &str = "--backend cpu --cell-time 0s";

fn number(row: &Row, column: &str) -> f64 {
    row[column].parse().unwrap()
}

fn the_quick_configuration_runs(backend: &str) {
    let sweep = sweep(&format!(
        "--backend {backend} --engine native --config configs/quick.toml --sizes 1K,256K --cell-time 0s"
    ));
    let rows = sweep.rows(0);
    assert_eq!(columns(&rows, "cell"), Vec::from_iter((0..rows.len()).map(|cell| cell.to_string())));
    for row in &rows {
        assert_eq!(
            [&row["backend"], &row["ranks"], &row["nodes"], &row["virtual_nodes"]],
            [backend, "4", "2", "1"]
        );
        if (row["algorithm"].as_str(), row["collective"].as_str()) == ("tree", "allgather") {
            assert_eq!([&row["status"], &row["time_us"], &row["algorithm_used"]], ["skipped", "", ""]);
            continue;
        }
        assert_eq!([&row["status"], &row["wrong"], &row["transport"]], ["ok", "0", "tcp"], "{row:?}");
        let times = ["time_min_us", "time_low_us", "time_us", "time_high_us", "time_max_us"]
            .map(|column| number(row, column));
        assert!(times[0] > 0.0 && times.is_sorted() && number(row, "samples") >= 6.0, "{row:?}");
        assert_eq!(row["trace_id"].len(), 32);
    }
    let file = "msccl:allreduce-allpairs-4n";
    assert!(rows.iter().all(|row| (row["algorithm_used"] == file) == (row["algorithm"] == file)));
    assert_eq!(rows.iter().filter(|row| row["algorithm"] == file).count(), 2 * 3 * 2);

    let steps = sweep.table("steps.csv");
    let phases: BTreeSet<String> = columns(&steps, "source phase").into_iter().collect();
    let kernel = ["dep_wait", "move", "recv_wait", "send_wait"].map(|phase| format!("kernel {phase}"));
    let proxy = ["recv_flush", "recv_gpu_wait", "recv_wait", "send_gpu_wait", "send_peer_wait", "send_wire"]
        .map(|phase| format!("proxy {phase}"));
    assert_eq!(phases, kernel.into_iter().chain(proxy).collect());
    let total = |phase: &str, column| {
        steps
            .iter()
            .filter(|step| step["source"] == "proxy" && step["phase"] == phase)
            .map(|step| number(step, column))
            .sum::<f64>()
    };
    assert_eq!(
        [total("send_wire", "steps"), total("send_wire", "bytes")],
        [total("recv_wait", "steps"), total("recv_wait", "bytes")]
    );
    assert!(sweep.stdout.contains("2 virtual nodes") && sweep.stdout.contains("256 KiB"), "{}", sweep.stdout);
}

#[test]
fn the_quick_configuration_runs_on_the_host() {
    the_quick_configuration_runs("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn the_quick_configuration_runs_on_the_gpu() {
    the_quick_configuration_runs("cuda");
}

#[test]
fn rows_say_what_ran() {
    let rows = sweep(&format!(
        "{BRIEF} --ranks 2 --sizes 0,64,64K --algorithms auto,ring --protocols ll --channels 32"
    ))
    .rows(0);
    assert_eq!(
        columns(&rows[3..], "bytes algorithm protocol channels algorithm_used protocol_used channels_used"),
        [
            "64 auto auto auto direct simple 1",
            "64 auto auto 32 direct simple 1",
            "64 ring ll 32 ring ll 1",
            "65536 auto auto auto direct simple 1",
            "65536 auto auto 32 direct simple 32",
            "65536 ring ll 32 ring ll 16",
        ]
    );
    assert!(rows[4]["note"].ends_with("auto takes 1 of the 32 channels that it may"));
    assert_eq!(rows[5]["note"], "this size fills 1 of 32 channels");
    assert_eq!(columns(&rows[..3], "bytes status"), ["0 ok"; 3]);
}

#[test]
fn every_collective_runs_with_every_algorithm_that_serves_it() {
    let axes = "--collectives all --algorithms all --placements in,out --protocols simple --channels 2 --aggregate 2";
    let rows = sweep(&format!("{BRIEF} --ranks 3 --virtual-nodes 2 --sizes 50000 --roots 2 {axes}")).rows(0);
    let ran: Vec<Row> =
        rows.into_iter().filter(|row| row["status"] == "ok" && row["placement"] == "out").collect();
    let served = "allreduce ring,allreduce tree,allreduce collnet-direct,allreduce collnet-chain,allreduce direct,allgather ring,\
        allgather pat,allgather direct,reducescatter ring,reducescatter pat,reducescatter direct,broadcast ring,reduce ring,\
        alltoall direct,alltoallv direct,gather direct,scatter direct,sendrecv direct";
    assert_eq!(columns(&ran, "collective algorithm_used").join(","), served);
    assert!(ran[2..4].iter().all(|row| row["note"].contains("in software")));
    assert_eq!(columns(&ran[5..6], "bytes count"), ["49968 4164"]);
}

#[test]
fn direct_has_four_forms() {
    let rows = sweep(&format!(
        "{BRIEF} --ranks 4 --sizes 1K,256K --algorithms direct --protocols ll,simple --channels 1"
    ))
    .rows(0);
    assert_eq!(
        columns(&rows, "note"),
        ["one-shot through FIFOs", "one-shot zero-copy", "two-shot through FIFOs", "two-shot zero-copy"]
    );
}

#[test]
fn a_matrix_file_gives_the_sizes_of_an_all_to_all_v() {
    let matrix = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&matrix, "0 4K 0\n8 0 100K\n12 0 4\n").unwrap();
    let flags = format!(
        "{BRIEF} --ranks 3 --collectives alltoallv --algorithms direct --channels 2 --alltoallv-matrix {}",
        matrix.path().display()
    );
    assert_eq!(columns(&sweep(&flags).rows(0), "bytes count status"), ["102408 0 ok"; 3]);
}

#[test]
fn the_run_records_its_settings_and_no_secrets() {
    let environment = [("NCCL_BUFFSIZE", "65536"), ("NCCL_DEBUG", "WARN"), ("API_TOKEN", "hunter2")];
    let sweep = sweep_with(
        &format!("{BRIEF} --sizes 1K --algorithms auto --trace off --label rack=7 --json"),
        &environment,
    );
    assert!(
        sweep.rows(0).iter().all(|row| row["trace_id"].is_empty()) && sweep.table("steps.csv").is_empty()
    );
    let text = std::fs::read_to_string(sweep.folder().join("run.json")).unwrap();
    assert!(
        text.contains("NCCL_BUFFSIZE")
            && text.contains("not used by the native engine")
            && !text.contains("hunter2")
    );
    let (run, printed): (serde_json::Value, serde_json::Value) =
        (text.parse().unwrap(), sweep.stdout.parse().unwrap());
    assert_eq!((&run["labels"]["rack"], &run["plan"]["sizes"][0]), (&"7".into(), &1024.into()));
    assert_eq!((&printed["cells"]["ok"], &printed["best"][0]["bytes"]), (&4.into(), &1024.into()));
}

#[test]
fn auto_never_takes_nccl_on_the_host() {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(stand_in_nccl(23207), folder.path().join("libnccl.so.2")).unwrap();
    let installed = [("LD_LIBRARY_PATH", folder.path().to_str().unwrap())];
    for flags in ["", "--engine auto", "--tune"] {
        let cells = "--sizes 1K --algorithms auto,ring --protocols ll --channels 1";
        let sweep = sweep_with(&format!("{BRIEF} {cells} {flags}"), &installed);
        assert_eq!(BTreeSet::from_iter(columns(&sweep.rows(0), "engine")), ["native".into()].into());
        assert!(!sweep.stderr.contains("only the native engine is measured"), "{}", sweep.stderr);
    }
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn auto_takes_nccl_too_on_a_gpu() {
    let library =
        std::path::PathBuf::from(std::env::var("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set"));
    let folder = if library.is_dir() { &library } else { library.parent().unwrap() }.display();
    let path = format!("{folder}:{folder}/lib:{}", std::env::var("LD_LIBRARY_PATH").unwrap_or_default());
    for (flags, engines) in [("", "native nccl"), ("--tune", "nccl"), ("--slow-rank 1", "native")] {
        let cells = "--ranks 2 --sizes 1K --algorithms auto,ring --protocols ll --channels 1 --cell-time 1ms";
        let sweep = sweep_with(&format!("--backend cuda {cells} {flags}"), &[("LD_LIBRARY_PATH", &path)]);
        let swept = BTreeSet::from_iter(columns(&sweep.rows(0), "engine"));
        assert_eq!(Vec::from_iter(swept).join(" "), engines, "{}", sweep.stderr);
        assert_eq!(sweep.stderr.contains("only the native engine is measured"), engines == "native");
    }
}

#[test]
fn a_dry_run_lists_cells_and_writes_nothing() {
    let sweep = sweep("--backend cpu --config configs/quick.toml --dry-run");
    assert!(
        sweep.code == 0 && sweep.stdout.contains("216 cells on 4 ranks") && !sweep.folder().exists(),
        "{}",
        sweep.stdout
    );
}

#[test]
#[ignore = "needs a GPU and the corpus in COLLBENCH_CORPUS"]
fn rings_trees_and_a_corpus_file_cross_virtual_nodes_on_the_gpu() {
    let file = corpus().join("msccl/tools-allreduce-ring-8n-ll128-x2.xml");
    let axes = "--collectives allreduce,allgather,reducescatter --sizes 1K..16M:x4 --algorithms ring,tree --channels 4,8 --placements in";
    let rows = sweep(&format!(
        "--backend cuda --engine native --ranks 8 --virtual-nodes 2 {axes} --msccl {}",
        file.display()
    ))
    .rows(0);
    assert_eq!(rows.len(), 8 * 6 * 7);
    assert!(rows.iter().all(
        |row| (row["status"] == "ok") == (row["algorithm"] != "tree" || row["collective"] == "allreduce")
    ));
}

#[test]
#[ignore = "needs a GPU and the corpus in COLLBENCH_CORPUS"]
fn every_corpus_file_of_up_to_16_ranks_is_exact_on_the_gpu() {
    let mut verdicts = csv::Reader::from_path(corpus().join("msccl/verdicts.csv")).unwrap();
    let files: Vec<Row> =
        verdicts.deserialize().map(Result::unwrap).filter(|file| number(file, "ranks") <= 16.0).collect();
    assert_eq!(files.len(), 33);
    // Slots of 8 KiB, so that the largest size takes several passes however many chunks a file has.
    let small_fifos = ["NCCL_BUFFSIZE", "NCCL_LL_BUFFSIZE", "NCCL_LL128_BUFFSIZE"].map(|name| (name, "64K"));
    // Starting CUDA takes longer than a file does, so those that are alike share a sweep.
    for alike in columns(&files, "ranks placement").into_iter().collect::<BTreeSet<_>>() {
        let (ranks, placements) = alike.split_once(' ').unwrap();
        let paths = files.iter().filter(|file| file["ranks"] == ranks && file["placement"] == placements);
        let paths: Vec<String> =
            paths.map(|file| corpus().join("msccl").join(&file["file"]).display().to_string()).collect();
        let axes =
            format!("--sizes 4K,100000,48M --channels auto --placements {}", placements.replace('+', ","));
        let rows = sweep_with(
            &format!(
                "--backend cuda --engine native --cell-time 0s --algorithms none {axes} --msccl {}",
                paths.join(" ")
            ),
            &small_fifos,
        )
        .rows(0);
        assert_eq!(rows.len(), paths.len() * 9 * placements.split('+').count());
        assert!(
            rows.iter().all(|row| row["status"] == "ok"),
            "{:?}",
            columns(&rows, "algorithm status note")
        );
    }
}

#[test]
#[ignore = "needs a GPU"]
fn blocks_that_would_not_be_resident_are_not_launched_on_the_gpu() {
    let rows = sweep("--backend cuda --engine native --ranks 16 --sizes 8M --algorithms ring --protocols simple --channels 2,64 --threads 256").rows(0);
    assert_eq!(columns(&rows, "status threads_used shared_gpu"), ["ok 256 1", "skipped  1"]);
    assert!(rows[1]["note"].contains("would not all be resident"));
}

/// The shipped all-pairs file, with `from` replaced by `to`, in a folder of its own.
fn edited_file(folder: &std::path::Path, name: &str, from: &str, to: &str) -> String {
    let text = std::fs::read_to_string("configs/allreduce-allpairs-4n.xml").unwrap();
    assert!(text.contains(from));
    std::fs::write(folder.join(name), text.replacen(from, to, 1)).unwrap();
    folder.join(name).display().to_string()
}

#[test]
fn a_file_that_states_no_result_is_checked_against_its_own_sums() {
    let folder = tempfile::tempdir().unwrap();
    let file = edited_file(folder.path(), "sums.xml", r#"coll="allreduce""#, r#"coll="custom""#);
    let flags = format!(
        "{BRIEF} --algorithms none --msccl {file} --sizes 1004,40K --dtypes f32,u8,f8e4m3 --protocols ll --channels 2"
    );
    assert_eq!(columns(&sweep(&flags).rows(0), "collective status"), ["custom ok"; 6]);
    assert_eq!(
        columns(&sweep(&format!("{flags} --plant-fault dropped-contribution")).rows(1), "status"),
        ["wrong"; 6]
    );
}

#[test]
fn auto_is_the_same_with_files_as_without_and_other_files_get_a_notice() {
    let folder = tempfile::tempdir().unwrap();
    edited_file(folder.path(), "bounded.xml", r#"maxBytes="0""#, r#"maxBytes="4096""#);
    edited_file(folder.path(), "other.xml", r#"coll="allreduce""#, r#"coll="custom""#);
    let axes =
        "--collectives allreduce --algorithms auto --sizes 1028,4K,8K --channels auto,2 --protocols ll";
    let (plain, sweep) = (
        sweep(&format!("{BRIEF} {axes}")),
        sweep(&format!("{BRIEF} {axes} --msccl {}", folder.path().display())),
    );
    let (auto, files): (Vec<Row>, Vec<Row>) =
        sweep.rows(0).into_iter().partition(|row| row["algorithm"] == "auto");
    let what_ran = "bytes channels algorithm_used protocol_used channels_used";
    assert_eq!(columns(&auto, what_ran), columns(&plain.rows(0), what_ran));
    assert_eq!(columns(&files, "algorithm_used"), ["msccl:bounded"; 6]);
    // Upstream would take the file at neither of these sizes.
    let notes = columns(&files, "note");
    assert!(
        notes[0].contains("does not divide")
            && notes[2].is_empty()
            && notes[4].contains("outside the file's sizes"),
        "{notes:?}"
    );
    assert_eq!(sweep.stderr.matches("other is left out: it is for custom on 4 ranks").count(), 1);
}

#[test]
fn a_file_that_cannot_have_the_channels_asked_for_says_so() {
    let file = "--msccl tests/data/faults/msccl-cap-a.xml --algorithms none --protocols simple --sizes 3M";
    for (asked, ran, refused) in [("2", "4", "2"), ("1,6", "4", "1,6"), ("2,4,8", "4,8", "2"), ("4", "4", "")]
    {
        let sweep = sweep(&format!("{BRIEF} {file} --channels {asked}"));
        let rows = sweep.rows(0);
        assert_eq!(columns(&rows, "channels").join(","), ran);
        let notice = format!(
            "msccl-cap-a needs 4 channels or a multiple, so it runs on {ran}, and not on the {refused} asked"
        );
        assert_eq!(
            [notice.as_str(), "or a multiple"].map(|words| sweep.stderr.contains(words)),
            [!refused.is_empty(); 2]
        );
        let note = format!("the file needs 4 channels, and {asked} were asked for");
        assert_eq!(rows[0]["note"].contains(&note), refused == asked, "{rows:?}");
    }
    for most in ["2", "4"] {
        let sweep = sweep_with(&format!("{BRIEF} {file} --channels auto"), &[("NCCL_MAX_NCHANNELS", most)]);
        assert_eq!(sweep.stderr.contains("needs 4 channels, so its cells override NCCL_MAX"), most == "2");
    }
}

#[test]
fn threads_are_an_axis_that_the_host_says_it_lacks() {
    let flags = format!("{BRIEF} --sizes 1K --algorithms ring --protocols ll --channels 1");
    let rows = sweep_with(&flags, &[("NCCL_NTHREADS", "256")]).rows(0);
    assert_eq!(columns(&rows, "threads threads_used status note"), ["256  ok the CPU has no thread blocks"]);
    assert_eq!(
        columns(
            &sweep_with(&format!("{flags} --threads 128,auto"), &[("NCCL_NTHREADS", "256")]).rows(0),
            "threads"
        ),
        ["128", "auto"]
    );
}
