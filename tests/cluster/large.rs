//! Jobs with more ranks than the native engine takes.

use crate::stand_in::stand_in_nccl;
use crate::{Site, all_succeed, binary, run};

fn nccl() -> String {
    format!(
        "--backend cpu --engine nccl --nccl-lib {} --algorithms auto --channels auto",
        stand_in_nccl(23207)
    )
}

#[test]
fn nccl_is_checked_on_1030_ranks_and_a_wrong_one_is_named() {
    let site = Site::new();
    let flags = format!("{} --sizes 16,32 --batch 1 --cell-time 1ms --timeout 2m --ranks 515", nccl());
    let ended =
        site.run(&flags, &["NCCL_HOSTID=a", "NCCL_HOSTID=b STAND_IN_FAULT=wrong STAND_IN_FAULT_BYTES=32"]);
    ended[0].assert(1, "no steps are traced in a job of over 1024 ranks");
    assert_eq!(site.distinct("bytes ranks nodes status"), ["16 1030 2 ok", "32 1030 2 wrong"]);
    let note = &site.rows()[1]["note"];
    assert!(
        note.starts_with("1 output elements are wrong, first on rank 1029 at element offset 0"),
        "{note}"
    );
}

#[test]
fn the_largest_job_is_planned_and_what_it_cannot_do_is_refused() {
    let plan = |flags: &str| {
        run(&format!(
            "{} sweep {} --ranks 16384 --virtual-nodes 2048 --sizes 1G --dry-run {flags}",
            binary(),
            nccl()
        ))
    };
    let planned = plan("--split node,pairs,rail-pairs,rail");
    all_succeed(std::slice::from_ref(&planned));
    let cells = 2048 + 3 * 1024 + 3 * 1024 * 8 + 8;
    assert!(planned.stdout.lines().last().unwrap().starts_with(&format!("{cells} cells on 16384 ranks")));
    plan("--split rail-pairs --rounds all").assert(2, "its 16769024 groups are over the limit of 1000000");
    plan("--collectives alltoallv").assert(2, "16384 ranks are over the limit of 1024 for alltoallv");
}

#[test]
fn process_0_says_at_once_if_it_may_not_open_a_connection_to_each() {
    let site = Site::new();
    let limited =
        format!("prlimit --nofile=1024:4096 {} {}", site.sweep("--backend cpu"), site.joining(0, 8192));
    run(&limited).assert(2, "needs 8256 open files for a job of 8192 processes, but `ulimit -Hn` is 4096");
}
