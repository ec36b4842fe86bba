//! Sizes and placements at which other tools give wrong results.

use crate::{columns, sweep};

fn export(arguments: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut command = std::process::Command::new(crate::binary());
    command.args(["msccl", "export"]).args(arguments.split(' ')).arg("--out").arg(file.path());
    assert!(command.output().unwrap().status.success());
    file
}

fn ragged_sizes_are_exact(backend: &str) {
    let brief = format!("--backend {backend} --engine native --cell-time 0s --trace off");
    let bytes = (36 << 20) + 8;
    let cells =
        "--ranks 2 --collectives sendrecv --dtypes u8 --algorithms direct --protocols simple --channels 2";
    for zero_copy in ["on", "off"] {
        let rows = sweep(&format!("{brief} {cells} --sizes {bytes} --zero-copy {zero_copy}")).rows(0);
        assert_eq!(columns(&rows, "bytes status wrong"), [format!("{bytes} ok 0")]);
    }

    let ring = export("--collective allreduce --algorithm ring --ranks 3 --protocol ll");
    let cells = "--algorithms none --protocols ll --channels 1 --sizes 12,24,36,48";
    let rows = sweep(&format!("{brief} {cells} --msccl {}", ring.path().display())).rows(0);
    let expected = [12, 24, 36, 48].map(|bytes| format!("3 {bytes} ll ok 0"));
    assert_eq!(columns(&rows, "ranks bytes protocol_used status wrong"), expected);
}

#[test]
fn ragged_sizes_are_exact_on_the_host() {
    ragged_sizes_are_exact("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn ragged_sizes_are_exact_on_the_gpu() {
    ragged_sizes_are_exact("cuda");
}

#[test]
fn what_cannot_run_is_skipped_without_figures_and_the_sweep_goes_on() {
    let brief = "--backend cpu --cell-time 0s --ranks 2 --sizes 1K --protocols ll --channels 1";
    let rows = sweep(&format!("{brief} --collectives broadcast --algorithms tree,ring")).rows(0);
    assert_eq!(columns(&rows, "algorithm status note"), ["tree skipped tree has no broadcast", "ring ok "]);

    let file = export("--collective alltoall --algorithm direct --ranks 2 --placement out");
    let rows =
        sweep(&format!("{brief} --algorithms none --placements in,out --msccl {}", file.path().display()))
            .rows(0);
    assert_eq!(columns(&rows, "placement status"), ["in skipped", "out ok"]);
    assert_eq!(columns(&rows[..1], "time_us algbw_gb_s busbw_gb_s"), ["  "]);
    assert!(rows[0]["note"].contains("place"), "{rows:?}");
}

#[test]
fn a_file_meets_the_built_in_algorithms_in_its_own_placement_and_at_its_own_root() {
    let brief = "--backend cpu --cell-time 0s --sizes 1K --algorithms ring --protocols ll --channels 1";
    let files = [
        export("--collective allreduce --algorithm ring --ranks 3 --placement in"),
        export("--collective broadcast --algorithm ring --ranks 3 --placement out --root 2"),
    ];
    let files = files.each_ref().map(|file| file.path().display().to_string()).join(",");
    let rows = sweep(&format!("{brief} --collectives allreduce,broadcast,reduce --msccl {files}")).rows(0);
    let built_in = Vec::from_iter(rows.iter().filter(|row| row["algorithm"] == "ring").cloned());
    let what = "collective placement root status";
    assert_eq!(columns(&built_in, what), ["allreduce in -1 ok", "broadcast out 2 ok", "reduce out 0 ok"]);
    assert_eq!(rows.len(), 5);
}

#[test]
fn rows_that_include_the_cost_of_tracing_are_checked_and_say_so() {
    let cells =
        "--backend cpu --cell-time 0s --ranks 2 --sizes 1K,1M --algorithms ring --protocols ll --channels 1";
    let rows = sweep(&format!("{cells} --trace timed")).rows(0);
    assert_eq!(columns(&rows, "status wrong note"), ["ok 0 timed with tracing on"; 2]);
}
