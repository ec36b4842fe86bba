//! The memory of a sweep, under way and from start to end.

use std::net::TcpListener;

use crate::{Site, binary, run, wait_until};

/// What a row may add to the peak when the sweep has ended and reads them all, as `docs/run-folder.md` says.
const KIB_PER_ROW: u64 = 4;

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

/// The peak in KiB and the standard output of a sweep, which lingers so that it can be asked.
/// Each data type has 1,000 sizes, and each size has 12 skipped cells and one that runs.
fn swept(site: &Site, dtypes: &str, flags: &str) -> (u64, String) {
    let cells = format!(
        "--backend cpu --ranks 1 --collectives broadcast --sizes 8..8000:+8 --dtypes {dtypes} --channels auto \
         --algorithms auto,tree,pat,collnet-direct,collnet-chain --cell-time 1us --listen 127.0.0.1:0 --linger 1h {flags}"
    );
    let process = site.start(&cells, &[""]).remove(0);
    wait_until("the report is written", || site.out().join("report.html").exists());
    let [stdout, _] = process.said();
    (process.peak_memory_kib(), stdout)
}

/// A sweep with every exporter, and then one that resumes it without, since a batch of spans would hide a lower peak.
fn swept_and_resumed(site: &Site, dtypes: &str) -> [(u64, String); 2] {
    let receiver = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", receiver.local_addr().unwrap());
    std::thread::spawn(move || receiver.incoming().for_each(drop));
    let first = swept(site, dtypes, &format!("--push {url} --otlp {url}"));
    ["metrics.prom", "report.html"]
        .iter()
        .for_each(|name| std::fs::remove_file(site.out().join(name)).unwrap());
    [first, swept(site, dtypes, "--resume --json")]
}

#[test]
fn the_peak_is_bounded_for_each_row_and_nothing_is_left_out() {
    let site = Site::new();
    let (short, long) = (swept_and_resumed(&Site::new(), "f32"), swept_and_resumed(&site, "f32,i32,u32,f16"));
    for ((short_kib, _), (long_kib, _)) in short.iter().zip(&long) {
        assert!(*long_kib < short_kib + 39_000 * KIB_PER_ROW, "{short_kib} and {long_kib}");
    }

    let [(_, table), (_, json)] = long;
    assert_eq!(table.lines().filter(|line| line.contains("1.00x")).count(), 4_000);
    let document: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert_eq!(document["best"].as_array().map(Vec::len), Some(4_000));

    let [left, made] = [site.out().join("report.html"), site.scratch.path().join("report.html")];
    run(&format!("{} report {} --out {}", binary(), site.out().display(), made.display())).assert(0, "");
    let [left, made] = [left, made].map(|page| std::fs::read_to_string(page).unwrap());
    assert!(left == made && left.contains("52000 cells"));
}

/// The peak in KiB and the standard error of a sweep, once it has written its report. Sweeps that are compared must
/// end at the same size, since larger buffers take more.
fn peak_kib(variables: &str, sizes: &str, cells: &str) -> (u64, String) {
    let site = Site::new();
    let common = "--backend cpu --cell-time 1us --listen 127.0.0.1:0 --linger 1h";
    let process = site.start(&format!("{common} --sizes {sizes} {cells}"), &[variables]).remove(0);
    wait_until("the report is written", || site.out().join("report.html").exists());
    let [_, stderr] = process.said();
    (process.peak_memory_kib(), stderr)
}

#[test]
fn the_peak_of_pairs_is_bounded_for_each_row() {
    // Each size has 37 skipped cells and one that runs.
    let cells = "--ranks 2 --virtual-nodes 2 --split pairs --collectives broadcast --channels auto \
                 --algorithms auto,tree,pat,collnet-direct,collnet-chain,nvls,nvls-tree --buffers plain,symmetric";
    let [(short_kib, _), (long_kib, _)] =
        ["8..2800:+8", "4..2800:+4"].map(|sizes| peak_kib("", sizes, cells));
    assert!(long_kib < short_kib + 13_300 * KIB_PER_ROW, "{short_kib} and {long_kib}");
}

#[test]
fn the_peak_of_a_search_does_not_grow_with_the_grid_and_it_says_what_it_left_out() {
    // Confirming takes memory of its own. With a budget below the default and no rules, it always has one round.
    let cells = "--tune --ranks 2 --algorithms auto --channels 1 --max-channels 1";
    let [(short_kib, short), (long_kib, long)] =
        ["8256..24K:+64", "8256..24K:+4"].map(|sizes| peak_kib("NCCL_MIN_NCHANNELS=2", sizes, cells));
    // Searching every size would take 28 MiB more.
    assert!(long_kib < short_kib + 4096, "{short_kib} and {long_kib}");
    assert!(!short.contains("the search takes") && long.contains("of the 4081 sizes"), "{short}{long}");
}

#[test]
fn a_dry_run_foretells_the_memory_within_a_factor_of_two() {
    for cells in [
        "--ranks 32 --sizes 1K",
        "--ranks 128 --sizes 1K",
        "--ranks 16 --sizes 256K",
        "--ranks 2 --sizes 16M --channels 1",
        "--ranks 128 --collectives alltoall --sizes 128K --algorithms auto --channels auto",
    ] {
        let (site, flags) = (Site::new(), format!("--backend cpu {cells} --cell-time 1ms"));
        let plan: serde_json::Value =
            serde_json::from_str(&run(&site.sweep(&format!("{flags} --dry-run --json"))).stdout).unwrap();
        let process = site.start(&format!("{flags} --listen 127.0.0.1:0 --linger 1h"), &[""]).remove(0);
        wait_until("the report is written", || site.out().join("report.html").exists());
        let expected = plan["expected_bytes_per_rank"].as_u64().unwrap()
            * site.info()["plan"]["ranks"].as_u64().unwrap();
        let peak = process.peak_memory_kib() << 10;
        assert!((expected / 2..expected * 2).contains(&peak), "{cells}: {peak} and not {expected}");
    }
}
