//! Every command that takes a RUN, on each kind of RUN.

use std::fs;
use std::num::NonZeroU16;
use std::path::Path;

use serde_json::Value;

use super::{collbench, tests_folder, two_logs};

fn json(dir: &Path, arguments: &str) -> Value {
    serde_json::from_str(&collbench(dir, &format!("{arguments} --json")).expect(0)).unwrap()
}

/// Gives the report, once the other commands have read `run` too.
fn read_with_every_command(dir: &Path, run: &str, timed_cells: u32) -> String {
    assert_eq!(json(dir, &format!("compare {run} {run} --fail-above 0"))["shared_cells"], timed_cells);
    assert!(json(dir, &format!("tune {run}"))["rules"][0]["ranks"] == 2);
    let cells = json(dir, &format!("explain {run}"))["cells"].take();
    let timed = cells.as_array().unwrap().iter().filter(|cell| cell["time_us"].is_f64());
    assert_eq!(timed.count(), timed_cells as usize);
    let export = json(dir, &format!("export {run} --listen 127.0.0.1:0 --linger 0s"));
    let port = export["serving"].as_str().unwrap().strip_prefix("http://127.0.0.1:").unwrap();
    port.strip_suffix("/metrics").unwrap().parse::<NonZeroU16>().unwrap();
    let outcome = collbench(dir, &format!("report {run}"));
    assert_eq!((outcome.code, outcome.stderr.as_str()), (0, ""));
    fs::read_to_string(dir.join("report.html")).unwrap()
}

/// The folder is never written again: it stands for those that users have kept.
#[test]
fn a_folder_of_format_1_still_opens() {
    let dir = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(tests_folder().join("data/format-1"), dir.path().join("kept")).unwrap();
    let page = read_with_every_command(dir.path(), "kept", 10);
    assert!(page.contains("Label purpose") && page.contains(r#""all_steps":"#));
    assert_eq!(json(dir.path(), "export kept --perfetto trace.json")["perfetto"]["steps"], 110);
    read_with_every_command(dir.path(), "kept/results.csv", 10);
}

#[test]
fn a_folder_of_format_1_with_groups_and_overlap_still_opens() {
    let dir = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(tests_folder().join("data/format-1-groups"), dir.path().join("kept")).unwrap();
    for run in ["kept", "kept/results.csv"] {
        let page = read_with_every_command(dir.path(), run, 3);
        assert!(page.contains("vm/2") && page.contains("gemm:8x8x8"));
        let below = collbench(dir.path(), &format!("explain {run} --min-busbw 0.006 --json")).expect(1);
        assert_eq!(
            serde_json::from_str::<Value>(&below).unwrap()["below_floor"].as_array().unwrap().len(),
            2
        );
    }
}

#[test]
fn a_log_is_a_run() {
    let page = read_with_every_command(two_logs().path(), "old.log", 36);
    assert!(page.contains("NCCL 2.27.5 · 2 ranks on 2 nodes") && page.contains("Times without intervals"));
}

#[test]
fn the_output_of_perf_is_a_run_of_the_engine_that_it_names() {
    let dir = tempfile::tempdir().unwrap();
    let log =
        collbench(dir.path(), "perf allgather -b 1K -e 64K -f 8 -g 2 -n 2 -I 1 -S 1 --backend cpu").expect(0);
    fs::write(dir.path().join("perf.log"), log).unwrap();
    let page = read_with_every_command(dir.path(), "perf.log", 6);
    assert!(
        page.contains("Native engine · 2 ranks")
            && page.contains("Ran on the CPU")
            && !page.contains("shared a GPU")
    );
}
