//! The memory of a sweep, under way and from start to end.

use std::net::TcpListener;

use crate::{Site, binary, run, wait_until};

const NOTICE: &str = "For all: collbench report";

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

/// The peak in KiB and the standard output of a sweep with every exporter, which lingers so that it can be asked.
/// Each data type has 1,000 sizes, and each size has 12 skipped cells and one that runs.
fn swept(site: &Site, flags: &str) -> (u64, String) {
    let receiver = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", receiver.local_addr().unwrap());
    std::thread::spawn(move || receiver.incoming().take(2).for_each(drop));
    let cells = format!(
        "--backend cpu --ranks 1 --collectives broadcast --sizes 8..8000:+8 --channels auto --cell-time 1us \
         --algorithms auto,tree,pat,collnet-direct,collnet-chain \
         --listen 127.0.0.1:0 --linger 1h --push {url} --otlp {url} {flags}"
    );
    let process = site.start(&cells, &[""]).remove(0);
    wait_until("the report is written", || process.said()[1].contains(NOTICE));
    let [stdout, _] = process.said();
    (process.peak_memory_kib(), stdout)
}

#[test]
fn the_peak_does_not_grow_with_the_cells_and_nothing_is_left_out_in_silence() {
    let (short, long, dtypes) = (Site::new(), Site::new(), "--dtypes f32,i32,u32,f16");
    let (short_kib, _) = swept(&short, "--dtypes f32");
    let (long_kib, table) = swept(&long, dtypes);
    std::fs::remove_file(long.out().join("metrics.prom")).unwrap();
    let (resumed_kib, json) = swept(&long, &format!("{dtypes} --resume --json"));
    // There are 39,000 more cells, so 80 bytes for each would show.
    assert!(long_kib.max(resumed_kib) < short_kib + 3072, "{short_kib}, {long_kib} and {resumed_kib}");

    assert_eq!(table.lines().filter(|line| line.contains("1.00x")).count(), 4_000);
    let document: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(document["best"].as_array().map(Vec::len), Some(4_000));

    let page = long.out().join("report.html");
    let says = |words: &str| std::fs::read_to_string(&page).unwrap().contains(words);
    assert!(
        says("has only 1334 of the 52000 rows") && says("this page has only some") && says("52000 cells")
    );
    run(&format!("{} report {} --out {}", binary(), long.out().display(), page.display())).assert(0, "");
    assert!(!says("has only"));
}
