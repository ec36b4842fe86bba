//! The memory of a sweep that is under way.

use crate::Site;

/// The KiB that a sweep of so many sizes holds, when it has written so many rows. One cell in five can run.
fn held_kib(sizes: usize, rows: usize) -> u64 {
    let (site, largest) = (Site::new(), 4096 + 4 * sizes);
    let cells = format!(
        "--backend cpu --ranks 2 --collectives broadcast --sizes 4096..{largest}:+4 --protocols ll --channels 1 \
         --algorithms ring,tree,pat,collnet-direct,collnet-chain --cell-time 1us"
    );
    let process = site.start(&cells, &[""]).remove(0);
    site.wait_for_rows(rows);
    process.own_memory_kib()
}

#[test]
fn neither_the_cells_to_come_nor_those_measured_take_memory() {
    let (short_kib, long_kib) = (held_kib(2_000, 200), held_kib(40_000, 1_500));
    // The longer plan has 190,000 more cells. Its list of sizes does take some room.
    assert!(long_kib < short_kib + 4096, "{short_kib} and {long_kib}");
}
