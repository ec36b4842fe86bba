//! `sweep --workload`: a job's own calls, and what tuning saves in its step.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::stand_in::stand_in_nccl;
use crate::{binary, columns, sweep, sweep_with};

const QUICK: &str = "--backend cpu --cell-time 1ms --batch 1 --trace off";

/// Traces of three steps of 100 ms on four ranks. In each, 30 ms of computation hide an all-reduce of neighbours. An
/// all-gather of all ranks and two all-reduces of ranks that are two apart follow, and each call takes `call_ms`.
/// Rank 3 computes for 5 ms more, which the others spend in the all-gather.
fn traces(call_ms: u32) -> TempDir {
    traces_with(call_ms, (0, call_ms.min(30)))
}

/// The all-reduce of neighbours starts and lasts as `near_ms` says.
fn traces_with(call_ms: u32, near_ms: (u32, u32)) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for rank in 0..4u32 {
        let (near, far) = ([rank & 2, rank | 1], [rank & 1, rank | 2]);
        let mut events = Vec::new();
        for step in 0..3u32 {
            let mut event = |category: &str, name: &str, start_ms: u32, length_ms: u32, args: Value| {
                let (ts, dur) = (1000 * (100 * step + start_ms), 1000 * length_ms);
                events.push(
                    json!({"ph": "X", "cat": category, "name": name, "ts": ts, "dur": dur, "args": args}),
                );
            };
            let computed = if rank == 3 { 35 } else { 30 };
            event("user_annotation", &format!("ProfilerStep#{step}"), 0, 100, json!({}));
            event("kernel", "gemm", 0, computed, json!({}));
            event("cuda_runtime", "cudaDeviceSynchronize", 1, 34 + 3 * call_ms, json!({}));
            let calls: [(_, &[u32], _, _, _); 4] = [
                ("allreduce", &near, 1024, near_ms.0, near_ms.1),
                ("_allgather_base", &[0, 1, 2, 3], 4100, computed, 35 - computed + call_ms),
                ("allreduce", &far, 16384, 35 + call_ms, call_ms),
                ("allreduce", &far, 16384, 35 + 2 * call_ms, call_ms),
            ];
            for (number, (name, members, elements, start_ms, length_ms)) in (4 * step + 1..).zip(calls) {
                event("cuda_runtime", "cudaLaunchKernel", 0, 0, json!({"correlation": number}));
                let args = json!({
                    "correlation": number, "Seq": number, "Collective name": name, "dtype": "Float",
                    "Out msg nelems": elements, "Group size": members.len(),
                    "Process Group Name": format!("{members:?}"), "Process Group Ranks": format!("{members:?}"),
                });
                event("kernel", "ncclDevKernel_Generic", start_ms, length_ms, args);
            }
        }
        let trace = json!({"distributedInfo": {"rank": rank, "world_size": 4}, "traceEvents": events});
        std::fs::write(folder.path().join(format!("rank-{rank}.json")), trace.to_string()).unwrap();
    }
    folder
}

fn table(rows: &str) -> tempfile::NamedTempFile {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("collective,ranks,nodes,bytes,calls\n{rows}")).unwrap();
    file
}

#[test]
fn exactly_the_jobs_calls_are_measured_on_groups_like_its_own() {
    let job = traces(12);
    let flags = "--virtual-nodes 2 --algorithms auto --channels auto";
    let rows = sweep(&format!("{QUICK} {flags} --workload {}", job.path().display())).rows(0);
    let expected = [
        "none 0 4 2 allgather f32 16400 ok",
        "div:2 0 2 1 allreduce f32 4096 ok",
        "div:2 1 2 1 allreduce f32 4096 ok",
        "mod:2 0 2 2 allreduce f32 65536 ok",
        "mod:2 1 2 2 allreduce f32 65536 ok",
    ];
    assert_eq!(columns(&rows, "split group ranks nodes collective dtype bytes status"), expected);
}

#[test]
fn calls_that_the_job_runs_at_once_are_timed_at_once() {
    // The neighbours' all-reduce lasts through both of the others.
    let (job, log) = (traces_with(12, (47, 24)), tempfile::NamedTempFile::new().unwrap());
    let flags = format!(
        "{QUICK} --engine nccl --nccl-lib {} --virtual-nodes 2 --algorithms auto,tree --protocols simple --channels auto \
         --workload {}",
        stand_in_nccl(23207),
        job.path().display()
    );
    let run = sweep_with(&flags, &[("STAND_IN_LOG", log.path().to_str().unwrap())]);
    let mut rows = columns(&run.rows(0), "split nccl_nodes status note");
    rows.retain(|row| row.contains(" ok"));
    let expected = [
        "div:2 1 ok timed beside 2 x allreduce of 64 KiB under --split mod:2",
        "mod:2 2 ok timed beside 1 x allreduce of 4 KiB under --split div:2",
        "none 2 ok",
    ];
    assert_eq!(
        (rows.len(), Vec::from_iter(BTreeSet::from_iter(rows.iter().map(|row| row.trim())))),
        (9, expected.into())
    );
    // Each has its count of elements. Alone, the two would follow each other once.
    let log = std::fs::read_to_string(log.path()).unwrap();
    let counts =
        Vec::from_iter(log.lines().filter_map(|line| line.split(' ').next()).filter(|&count| count != "1"));
    assert!(counts.windows(2).filter(|two| two == &["16384", "1024"]).count() >= 2 * 2 * 6, "{log}");

    for (fault, status, code) in [("wrong", "wrong", 1), ("crash", "failed", 1), ("hang", "timeout", 1)] {
        let environment = [("STAND_IN_FAULT", fault), ("STAND_IN_FAULT_BYTES", "65536")];
        let rows = sweep_with(&format!("{flags} --timeout 500ms"), &environment).rows(code);
        let near = columns(&rows, "split status").into_iter().filter(|row| row.starts_with("div:2"));
        assert_eq!(Vec::from_iter(near), vec![format!("div:2 {status}"); 4], "{fault}");
    }
}

/// The printed advice and the stored one.
fn tuned(job: &Path, flags: &str, environment: &[(&str, &str)]) -> (String, Value) {
    let library = stand_in_nccl(23207);
    let flags = format!(
        "{QUICK} --tune --engine nccl --nccl-lib {library} --channels 4 {flags} --workload {}",
        job.display()
    );
    let run = sweep_with(&flags, environment);
    let sizes = BTreeSet::from_iter(columns(&run.rows(0), "bytes"));
    assert_eq!(Vec::from_iter(sizes), ["16400", "4096", "65536"]);
    let again = std::process::Command::new(binary()).arg("tune").arg(run.folder()).output().unwrap();
    let again = String::from_utf8(again.stdout).unwrap();
    assert_eq!(
        [again.lines().next(), again.lines().last()],
        [run.stdout.lines().next(), run.stdout.lines().last()]
    );
    let stored = std::fs::read(run.folder().join("tuned/tune.json")).unwrap();
    (run.stdout, serde_json::from_slice(&stored).unwrap())
}

/// The machine's load adds to every time, and so lowers the saving.
#[track_caller]
fn assert_saves(text: &str, advice: &Value, expected_ms: f64) {
    let [low, saved, high] =
        ["saved_ms_low", "saved_ms_per_step", "saved_ms_high"].map(|key| advice[key].as_f64().unwrap());
    assert!((0.6..1.1).contains(&(saved / expected_ms)) && low < saved && saved < high, "{advice:#}");
    let sentence =
        format!("These settings save about {saved:.0} ms of a 100 ms step ({low:.0} to {high:.0} ms).\n");
    assert!(text.ends_with(&sentence), "{text}");
}

#[test]
fn a_variable_that_shortens_three_exposed_calls_saves_their_time_and_no_more() {
    // Calls take 12 ms without the variable, and 4 ms with it.
    let environment = [("STAND_IN_READS", "NCCL_BUFFSIZE"), ("STAND_IN_SLOW_UNLESS", "NCCL_BUFFSIZE")];
    let (text, advice) = tuned(traces(12).path(), "--algorithms auto", &environment);
    assert_eq!(advice["env"], json!({"NCCL_BUFFSIZE": "8388608"}));
    assert_saves(&text, &advice, 3.0 * 8.0);
}

#[test]
fn a_rule_for_one_shape_of_group_is_confirmed_there_and_saves_its_calls_time() {
    // Rings take 40 ms at the largest call, and all else 10 ms. The job's calls are half as long.
    let environment = [("STAND_IN_DELAYS", "3:65536:65536 5:65536:65536")];
    let flags = "--virtual-nodes 2 --algorithms ring,tree --protocols simple --tune-env off";
    let (text, advice) = tuned(traces(20).path(), flags, &environment);
    let rules = advice["rules"].as_array().unwrap().iter();
    let rule = rules.into_iter().find(|rule| rule["max_bytes"] == 65536).unwrap();
    assert_eq!([&rule["algorithm"], &rule["ranks"], &rule["nodes"]], [&json!("tree"), &json!(2), &json!(2)]);
    assert!(rule["confirmed"]["speedup"].as_f64() > Some(2.0), "{rule}");
    assert_eq!([&advice["confirmation"]["sizes"], &advice["confirmation"]["sizes_between"]], [3, 0]);
    assert_saves(&text, &advice, 2.0 * 15.0);
}

#[test]
fn a_job_that_hardly_communicates_is_told_so() {
    let job = traces(1);
    let run =
        sweep(&format!("{QUICK} --tune --algorithms auto --channels 1 --workload {}", job.path().display()));
    let sentence = "Communication is not what holds this job back: calls that took no time would save 3 ms of a 100 ms step.\n";
    assert!(run.stdout.ends_with(sentence), "{}{}", run.stdout, run.stderr);
}

#[test]
fn calls_that_do_not_fit_the_machine_are_named_before_measuring() {
    let plan = |rows: &str, flags: &str| {
        let file = table(rows);
        sweep(&format!(
            "--backend cpu --dry-run --algorithms auto --channels auto {flags} --workload {}",
            file.path().display()
        ))
    };
    for rows in ["allreduce,16,,1M,1", "allreduce,3,,1M,1", "allreduce,4,2,1M,1"] {
        let refused = plan(rows, "--ranks 4");
        assert!(
            refused.code == 2 && refused.stderr.contains("4 ranks on 1 node do not divide into"),
            "{}",
            refused.stderr
        );
    }
    let partly = plan("allreduce,16,2,3M,1\nallgather,4,,1M,1", "");
    assert!(
        partly.stderr.contains("allreduce of 3 MiB on 16 ranks (75.00% of the bytes)"),
        "{}",
        partly.stderr
    );
    assert!(plan("allreduce,3,,1M,1", "").stdout.contains("1 cell on 3 ranks"));
    let many = plan(&String::from_iter((1..=500).map(|size| format!("alltoall,2,,{size}K,1\n"))), "");
    assert!(many.stdout.contains("16 cells") && many.stdout.contains("500 KiB"), "{}", many.stdout);
    assert!(plan("allreduce,4,,1M,1", "--sizes 1M").stderr.contains("it needs --tune"));
}

#[test]
fn a_run_is_resumed_only_with_the_same_calls() {
    let out = tempfile::tempdir().unwrap();
    let run = |rows| {
        let file = table(rows);
        let flags =
            format!("{QUICK} --algorithms auto --channels auto --resume --out {}/run", out.path().display());
        sweep(&format!("{flags} --workload {}", file.path().display()))
    };
    let rows = "allreduce,2,,1K,1\nallreduce,2,,2K,1\nreduce,2,,1K,1";
    assert_eq!([run(rows).code, run(rows).code], [0, 0]);
    let other = run("allreduce,2,,1K,1\nallreduce,2,,2K,1\nreduce,2,,2K,1");
    assert!(other.code == 2 && other.stderr.contains("the calls of --workload"), "{}", other.stderr);
}

/// A sum of products and quotients of numbers and names.
fn evaluate(formula: &str, names: &HashMap<&str, u64>) -> u64 {
    let value = |word: &str| word.trim().parse().unwrap_or_else(|_| names[word.trim()]);
    let quotient = |text: &str| text.split('/').map(value).reduce(|a, b| a / b).unwrap();
    formula.split('+').map(|term| term.split('*').map(quotient).product::<u64>()).sum()
}

#[test]
fn the_shipped_tables_follow_from_their_arithmetic_and_fit_their_machines() {
    // The parameters are as the models' makers count them.
    for (name, parameters, nodes, splits) in [
        ("llama3-8b-fsdp", 8_030_261_248, 4, ""),
        ("llama3-70b-tp-pp", 70_553_706_496, 8, "div:8 mod:16 mod:32"),
        ("mixtral-8x7b-ep", 46_702_792_704, 4, "div:8 mod:8"),
    ] {
        let path = format!("configs/workloads/{name}.csv");
        let (text, mut names) = (std::fs::read_to_string(&path).unwrap(), HashMap::new());
        for (name, rest) in text.lines().filter_map(|line| line.strip_prefix("# ")?.split_once(" = ")) {
            let (formula, result) = rest.split_once(" = ").unwrap_or((rest.split(' ').next().unwrap(), rest));
            let value = evaluate(formula, &names);
            assert!(result.starts_with(&format!("{value} ")), "{name} is {value}");
            names.insert(name, value);
        }
        assert_eq!(names["model"], parameters);
        for row in text.lines().filter(|line| !line.starts_with('#')).skip(1) {
            let [.., bytes, calls, of_bytes, of_calls] = Vec::from_iter(row.split(','))[..] else {
                panic!("{row}")
            };
            assert_eq!(
                [bytes, calls],
                [of_bytes, of_calls].map(|it| evaluate(it, &names).to_string()),
                "{row}"
            );
        }

        let machine = format!("--backend cpu --ranks {} --virtual-nodes {nodes}", 8 * nodes);
        let plan = sweep(&format!("{machine} --dry-run --algorithms auto --channels auto --workload {path}"));
        assert!(plan.code == 0 && !plan.stderr.contains("left out"), "{}", plan.stderr);
        let planned = plan.stdout.lines().filter_map(|line| line.split_once("split ")?.1.split(',').next());
        assert_eq!(Vec::from_iter(BTreeSet::from_iter(planned)).join(" "), splits);
    }
}
