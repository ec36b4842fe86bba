//! The check can fail: planted faults give `wrong` and `timeout` rows, and exit code 1.

use crate::{columns, sweep};

fn planted_faults_are_caught(backend: &str) {
    for (fault, note) in [
        ("flipped-byte", "1 output elements are wrong, first on rank 2"),
        ("late-flipped-byte", "1 output elements are wrong in the last timed operation"),
        ("dropped-contribution", "3000 output elements are wrong, first on rank 0"),
        ("overrun", "1 guard bytes were overwritten, first on rank 2"),
    ] {
        let cell = "--ranks 3 --sizes 4000 --algorithms ring --protocols ll --channels 1 --placements in,out --cell-time 0s";
        let rows =
            sweep(&format!("--backend {backend} --engine native {cell} --plant-fault {fault}")).rows(1);
        assert_eq!(columns(&rows, "status time_us busbw_gb_s"), ["wrong  "; 2], "{fault}");
        assert!(rows.iter().all(|row| row["note"].starts_with(note) && row["wrong"] != "0"), "{rows:?}");
    }
}

fn a_stall_says_who_waited_for_whom(backend: &str) {
    for nodes in [1, 3] {
        let cells =
            "--ranks 3 --sizes 1K,2K,4K --algorithms ring --protocols ll,simple --channels 1 --timeout 300ms";
        let rows = sweep(&format!(
            "--backend {backend} --engine native {cells} --virtual-nodes {nodes} --plant-fault stall"
        ))
        .rows(1);
        assert_eq!(
            columns(&rows, "status"),
            ["timeout", "timeout", "timeout", "timeout", "skipped", "skipped"]
        );
        let waits = "rank 0 waited for data from rank 2; rank 1 waited for data from rank 0; rank 2 waited for nobody";
        assert!(
            rows[..4].iter().all(|row| row["note"].starts_with(&format!("no progress for 300ms: {waits}"))),
            "{rows:?}"
        );
        assert_eq!(rows[4]["note"], "this setting has timed out twice");
    }
}

#[test]
fn planted_faults_are_caught_on_the_host() {
    planted_faults_are_caught("cpu");
}

#[test]
fn a_stall_is_explained_on_the_host() {
    a_stall_says_who_waited_for_whom("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn planted_faults_and_stalls_are_caught_on_the_gpu() {
    planted_faults_are_caught("cuda");
    a_stall_says_who_waited_for_whom("cuda");
}
