//! `collbench job` on real jobs' records, whose truth the corpus states, and on small dumps of our own.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::collbench;

fn corpus(case: &str) -> PathBuf {
    let corpus = std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set");
    Path::new(&corpus).join("jobs").join(case)
}

fn diagnosis(dir: &Path, paths: &str, code: i32) -> Value {
    serde_json::from_str(&collbench(dir, &format!("job --json {paths}")).expect(code)).unwrap()
}

/// The files of a folder whose names start with `prefix`.
fn files(dir: &Path, prefix: &str) -> String {
    let names = dir.read_dir().unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    Vec::from_iter(names.filter(|name| name.starts_with(prefix))).join(" ")
}

/// Some fields of each item of a list.
fn fields(list: &Value, keys: &[&str]) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| Value::from_iter(keys.iter().map(|key| item[key].clone())))
        .collect()
}

fn suspects(job: &Value) -> Value {
    fields(&job["suspects"], &["rank", "kind"])
}

/// A dump of three ranks' all-reduces, of which the last is unfinished if there are 5.
fn dump(calls: u64) -> String {
    let entry = |number: u64| {
        json!({
            "record_id": number - 1, "pg_id": 0, "process_group": ["0", "default_pg"], "collective_seq_id": number,
            "profiling_name": "nccl:all_reduce", "input_sizes": [[256]], "output_sizes": [[256]],
            "input_dtypes": ["Float"], "state": if number < 5 { "completed" } else { "scheduled" },
        })
    };
    let config = json!({"0": {"desc": "default_pg", "ranks": "[0, 1, 2]"}});
    json!({"pg_config": config, "entries": Vec::from_iter((1..=calls).map(entry))}).to_string()
}

pub fn folder_of_dumps(calls: [u64; 3]) -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    for (rank, calls) in calls.into_iter().enumerate() {
        std::fs::write(dir.path().join(format!("rank_{rank}.json")), dump(calls)).unwrap();
    }
    dir
}

#[test]
fn a_hang_exits_with_1_and_a_job_that_ended_with_0() {
    let stuck = folder_of_dumps([5, 4, 5]);
    let text = collbench(stuck.path(), "job .").expect(1);
    assert!(
        text.contains(
            "If the dumps are of a time-out, the job is stuck on rank 1. Another 2 ranks only wait."
        ),
        "{text}"
    );
    assert!(
        text.contains("ranks 0, 2 in allreduce of 1 KiB f32 (call 5 of group 0, default_pg), for rank 1"),
        "{text}"
    );

    let job = diagnosis(folder_of_dumps([4; 3]).path(), ".", 0);
    assert_eq!(
        json!([job["ranks"], job["steps"], job["suspects"], job["findings"]]),
        json!([3, null, [], []])
    );
    assert_eq!(
        job["traffic"],
        json!([{"collective": "allreduce", "ranks": 3, "dtype": "f32", "bytes": 1024, "calls": 4}])
    );
}

#[test]
fn a_cut_off_or_missing_file_is_named_and_the_rest_is_judged() {
    let dir = folder_of_dumps([5, 4, 5]);
    std::fs::write(dir.path().join("rank_2.json"), &dump(5)[..300]).unwrap();
    let outcome = collbench(dir.path(), "job . absent --json");
    assert!(outcome.stderr.contains("warning: ./rank_2.json: it is cut off"), "{}", outcome.stderr);
    let job: Value = serde_json::from_str(&outcome.expect(1)).unwrap();
    assert_eq!(suspects(&job), json!([[1, "missing"]]));
    assert_eq!(fields(&job["problems"], &["file"]), json!([["absent"], ["./rank_2.json"]]));
    let no_times = "The dumps do not show how long the calls have waited, so they are taken for those of a time-out. \
                    With `TORCH_NCCL_ENABLE_TIMING=1` they show it.";
    assert_eq!(job["notes"], json!(["There is no usable Flight Recorder dump of rank 2.", no_times]));
    collbench(dir.path(), "job absent").expect(2);
}

#[test]
fn the_page_is_named_after_the_records_folder_without_its_path() {
    let dir = folder_of_dumps([4; 3]);
    let heading = format!("<h1>{}</h1>", dir.path().file_name().unwrap().display());
    for paths in [".", "rank_0.json rank_1.json", dir.path().to_str().unwrap()] {
        collbench(dir.path(), &format!("job {paths} --out job.html")).expect(0);
        assert!(std::fs::read_to_string(dir.path().join("job.html")).unwrap().contains(&heading), "{paths}");
    }
}

#[test]
fn the_page_replaces_an_earlier_page_but_no_record() {
    let dir = folder_of_dumps([5, 4, 5]);
    for _ in 0..2 {
        collbench(dir.path(), "job . --out job.html").expect(1);
    }
    assert!(
        std::fs::read_to_string(dir.path().join("job.html")).unwrap().contains("the job is stuck on rank 1.")
    );
    collbench(dir.path(), "job . --out rank_0.json").expect(2);
    assert_eq!(std::fs::read_to_string(dir.path().join("rank_0.json")).unwrap(), dump(5));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn nvidias_real_hangs_name_exactly_the_faulty_ranks() {
    for (case, faulty) in [("gpu_error_1st", [12, 14]), ("lock_gil_1st", [9, 14])] {
        let dir = corpus("public/flight-recorder").join(case);
        let expected = |ranks: &[u32]| Value::from_iter(ranks.iter().map(|rank| json!([rank, "missing"])));
        assert_eq!(suspects(&diagnosis(&dir, ".", 1)), expected(&faulty), "{case}");
        let waits = diagnosis(&dir, ".", 1)["hang"]["waits"].take();
        let waiting = waits.as_array().unwrap().iter().map(|wait| wait["waiting"].as_array().unwrap().len());
        assert_eq!(waiting.sum::<usize>(), 14, "{case}: each other rank waits in one call");
        // The loss of any one dump costs only that rank.
        for lost in 0..16 {
            let paths =
                Vec::from_iter((0..16).filter(|rank| *rank != lost).map(|rank| format!("_dump_{rank}")));
            let named = Vec::from_iter(faulty.into_iter().filter(|rank| *rank != lost));
            assert_eq!(
                suspects(&diagnosis(&dir, &paths.join(" "), 1)),
                expected(&named),
                "{case} without {lost}"
            );
        }
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn each_kind_of_a_real_jobs_records_names_the_same_rank() {
    let cases = [
        ("ddp-4", 0, json!([])),
        ("mixed-4", 0, json!([])),
        ("fsdp-4-late", 0, json!([[2, "late"]])),
        ("ddp-4-hang", 1, json!([[1, "missing"]])),
        ("ddp-3-mismatch", 1, json!([[2, "mismatch"]])),
    ];
    for (case, code, expected) in cases {
        let dir = corpus("pytorch").join(case);
        let kinds = ["", "rank-", "nccl_trace", "flight"].map(|prefix| files(&dir, prefix));
        for paths in kinds.iter().filter(|paths| !paths.is_empty()) {
            let job = diagnosis(&dir, paths, code);
            assert_eq!(suspects(&job), expected, "{case}: {paths}");
            assert_eq!(json!([job["findings"], job["problems"]]), json!([[], []]), "{case}: {paths}");
            if let Some(delay_us) = job["suspects"][0]["delay_us"].as_f64() {
                assert!((19_000.0..21_000.0).contains(&delay_us), "{paths}: {delay_us}");
            }
        }
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn a_real_rank_without_a_dump_is_named_only_by_its_log() {
    let (dir, dumps) =
        (corpus("pytorch/ddp-4-hang"), "nccl_trace_rank_0 nccl_trace_rank_2 nccl_trace_rank_3");
    let job = diagnosis(&dir, dumps, 1);
    assert_eq!(suspects(&job), json!([]));
    assert!(job["hang"]["message"].as_str().unwrap().contains("rank 1, whose dump is missing"), "{job}");
    let job = diagnosis(&dir, &format!("{dumps} {}", files(&dir, "nccl.")), 1);
    assert_eq!(suspects(&job), json!([[1, "missing"]]));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn a_real_stuck_call_is_given_with_its_group_and_its_stack() {
    for (case, operation, line) in [("ddp-4-hang", "allreduce", 124), ("ddp-3-mismatch", "allgather", 121)] {
        let suspect = &diagnosis(&corpus("pytorch"), case, 1)["suspects"][0];
        let call = &suspect["call"];
        assert_eq!(json!([call["group"], call["sequence"], call["operation"]]), json!(["0", 31, operation]));
        assert_eq!(
            suspect["stack"][2],
            json!({"function": "main", "file": "/app/job/train.py", "line": line})
        );
    }
    // With one rank on each side, their earlier calls tell which is wrong.
    let job = diagnosis(&corpus("pytorch/ddp-3-mismatch"), "nccl_trace_rank_0 nccl_trace_rank_2", 1);
    assert_eq!(suspects(&job), json!([[2, "mismatch"]]));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn real_jobs_calls_are_counted_once() {
    let loss = json!(["allreduce", 4, "f32", 4, 3]);
    let bucket = |bytes: u64| json!(["allreduce", 4, "bf16", bytes, 3]);
    let sharded = |collective: &str, calls: u64| json!([collective, 4, "bf16", 16_787_456, calls]);
    let mixed = json!([
        ["allreduce", 2, "f32", 33_554_432, 3],
        ["allreduce", 2, "bf16", 4_194_304, 12],
        loss,
        ["alltoall", 4, "bf16", 4_194_304, 3],
    ]);
    let cases = [
        (
            "ddp-4",
            json!([loss, bucket(8_390_656), bucket(25_184_256), bucket(33_574_912)]),
            json!([["data"]]),
        ),
        (
            "fsdp-4-late",
            json!([loss, sharded("allgather", 24), sharded("reducescatter", 12)]),
            json!([["data"]]),
        ),
        ("mixed-4", mixed, json!([["tensor"], ["data"], ["expert"]])),
    ];
    let traffic = |job: &Value| fields(&job["traffic"], &["collective", "ranks", "dtype", "bytes", "calls"]);
    for (case, expected, kinds) in cases {
        let job = diagnosis(&corpus("pytorch"), case, 0);
        assert_eq!(json!([job["ranks"], job["steps"], traffic(&job)]), json!([4, 3, expected]), "{case}");
        assert_eq!(fields(&job["groups"], &["parallelism"]), kinds, "{case}");
    }
    // Dumps and logs hold all ten steps, and mark none.
    let dir = corpus("pytorch/fsdp-4-late");
    let expected =
        json!([["allreduce", 4, "f32", 4, 10], sharded("allgather", 80), sharded("reducescatter", 40)]);
    for prefix in ["nccl_trace", "flight", "nccl."] {
        let job = diagnosis(&dir, &files(&dir, prefix), 0);
        assert_eq!(
            json!([job["ranks"], job["steps"], traffic(&job)]),
            json!([4, null, expected]),
            "{prefix}"
        );
    }
    assert!(collbench(&corpus("pytorch"), "job .").stderr.contains("are records of different jobs"));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn a_real_jobs_exposed_time_is_that_of_holistic_trace_analysis() {
    let cases = [
        ("nccl_data.json.gz", vec![[46_876.5, 39_559.5]]),
        (
            "sampled_rank-0.json.gz sampled_rank-1.json.gz",
            vec![[396_199.0, 336_983.0], [379_053.0, 303_523.0]],
        ),
    ];
    for (paths, expected) in cases {
        let job = diagnosis(&corpus("public/kineto"), paths, 0);
        let times: Vec<[f64; 2]> =
            serde_json::from_value(fields(&job["times"], &["communication_us", "exposed_us"])).unwrap();
        assert_eq!(
            Vec::from_iter(times.iter().map(|each| each.map(|us| (us * 10.0).round() / 10.0))),
            expected
        );
        assert_eq!(suspects(&job), json!([]));
    }
}
