//! Fuzz targets for the files of a run folder. Each replaces one file of the stored fixture.

use std::path::Path;

use collbench_analysis::{explain::explain, report};
use collbench_export::write_perfetto;
use collbench_run::Run;
use collbench_testing::fuzz::run;

const FIXTURE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/format-1");

fn stored(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(FIXTURE).join(name)).unwrap()
}

/// `contents` makes the file from the fuzzer's bytes.
fn run_on(names: &[&str], seeds: &[&[u8]], contents: impl Fn(&[u8]) -> Vec<u8>, target: impl Fn(&Run)) {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir(folder.path().join("tuned")).unwrap();
    for name in ["run.json", "results.csv", "steps.csv", "events.bin"] {
        std::fs::write(folder.path().join(name), stored(name)).unwrap();
    }
    run(seeds, |bytes| {
        names.iter().for_each(|name| std::fs::write(folder.path().join(name), contents(bytes)).unwrap());
        Run::open(folder.path()).iter().for_each(&target);
    });
}

/// The input is one frame's body, and gets a right checksum.
#[test]
fn fuzz_events() {
    let file = stored("events.bin");
    let (header, frames) = file.split_at(file.iter().position(|&byte| byte == b'\n').unwrap() + 1);
    let first_length = u32::from_le_bytes(frames[..4].try_into().unwrap()) as usize;
    let framed = |body: &[u8]| {
        [header, &(body.len() as u32).to_le_bytes(), &crc32fast::hash(body).to_le_bytes(), body].concat()
    };
    run_on(&["events.bin"], &[&frames[8..][..first_length]], framed, |run| {
        _ = explain(run, None);
        _ = write_perfetto(run, None, Path::new("/dev/null"));
    });
}

#[test]
fn fuzz_manifest() {
    let manifest: serde_json::Value = serde_json::from_slice(&stored("run.json")).unwrap();
    run_on(&["run.json"], &[manifest.to_string().as_bytes()], <[u8]>::to_vec, |run| _ = explain(run, None));
}

/// The input stands for either table.
#[test]
fn fuzz_step_tables() {
    let steps = Vec::from_iter(stored("steps.csv").into_iter().take(400));
    let clocks = b"cell,rank,clock,offset_ns,error_ns\n0,1,host,-5,20\n";
    run_on(&["steps.csv", "clocks.csv"], &[&steps, clocks], <[u8]>::to_vec, |run| {
        _ = (run.for_each_step_total(drop), run.clock_errors_ns(), run.clock_tick_ns());
    });
}

/// The advice that `sweep --tune` leaves in its folder, which the report shows.
#[test]
fn fuzz_advice() {
    let fixture = [Run::open(Path::new(FIXTURE)).unwrap()];
    let advice = serde_json::to_vec(&crate::advice::for_report(&fixture).unwrap()).unwrap();
    run_on(&["tuned/tune.json"], &[&advice], <[u8]>::to_vec, |run| {
        report::Page::new(std::slice::from_ref(run), &[], &Default::default(), crate::advice::for_report)
            .unwrap()
            .write(&mut std::io::sink())
            .unwrap();
    });
}
