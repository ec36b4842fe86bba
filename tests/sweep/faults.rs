//! The check can fail: planted faults give `wrong` and `timeout` rows, and exit code 1.

use crate::stand_in::stand_in_nccl;
use crate::{columns, sweep};

fn planted_faults_are_caught(backend: &str, engine: &str) {
    let (wrong, cell) = ("output elements are wrong", "--ranks 3 --protocols ll --channels 1 --cell-time 0s");
    let (reduce, gather) =
        ("--sizes 4000 --algorithms ring", "--sizes 4800 --algorithms ring --collectives allgather");
    for (fault, axes, count, note) in [
        ("flipped-byte", reduce, 1, format!("{wrong}, first on rank 2 at element offset 0")),
        (
            "late-flipped-byte",
            reduce,
            1,
            format!("{wrong} in the last timed operation, first on rank 2 at element offset 0"),
        ),
        ("dropped-contribution", reduce, 3000, format!("{wrong}, first on rank 0 at element offset 0")),
        // The last rank's block is the third, of 400 elements each.
        ("dropped-contribution", gather, 1200, format!("{wrong}, first on rank 0 at element offset 800")),
        (
            "flipped-byte",
            &format!("{reduce} --aggregate 2"),
            1,
            format!("{wrong}, first on rank 2 at element offset 0 in call 0"),
        ),
        (
            "overrun",
            reduce,
            1,
            "guard bytes were overwritten, first on rank 2 at byte offset 0 from the buffer's end".into(),
        ),
    ] {
        let sweep = sweep(&format!(
            "--backend {backend} {engine} {cell} {axes} --placements in --plant-fault {fault}"
        ));
        let rows = sweep.rows(1);
        assert_eq!(
            columns(&rows, "status wrong time_us busbw_gb_s"),
            [format!("wrong {count}  ")],
            "{fault}"
        );
        assert_eq!(rows[0]["note"].split("; ").next(), Some(&*format!("{count} {note}")));
        assert!(sweep.stderr.contains(&note), "{}", sweep.stderr);
    }
    for (fault, axes, expected) in [
        ("flipped-byte", reduce, format!("1 1 {wrong}, first on rank 2 at element offset 0")),
        (
            "late-flipped-byte",
            reduce,
            format!("1 1 {wrong} in the last timed operation, first on rank 2 at element offset 0"),
        ),
        (
            "overrun",
            reduce,
            "1 1 guard bytes were overwritten, first on rank 2 at byte offset 0 from the output's end".into(),
        ),
        (
            "dropped-contribution",
            gather,
            format!(
                "1600 1200 {wrong}, first on rank 0 at element offset 800; 400 input elements were changed, first on rank 2 at element offset 0"
            ),
        ),
    ] {
        let rows =
            sweep(&format!("--backend {backend} {engine} {cell} {axes} --plant-fault {fault}")).rows(1);
        assert!(columns(&rows, "wrong note")[0].starts_with(&format!("{expected}; ")), "{rows:?}");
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
    planted_faults_are_caught("cpu", "--engine native");
    planted_faults_are_caught("cpu", &format!("--engine nccl --nccl-lib {}", stand_in_nccl(23207)));
}

#[test]
fn a_stall_is_explained_on_the_host() {
    a_stall_says_who_waited_for_whom("cpu");
}

#[test]
#[ignore = "needs a GPU"]
fn planted_faults_and_stalls_are_caught_on_the_gpu() {
    planted_faults_are_caught("cuda", "--engine native");
    a_stall_says_who_waited_for_whom("cuda");
}
