//! Run folders, written and read back.

use std::fs;
use std::path::Path;

use collbench_core::{Error, Result};

use super::samples::{manifest, measured, ring_trace};
use super::*;

fn write_run(dir: &Path, candidates: &mut [Measured]) {
    RunWriter::create(dir, manifest(candidates.len() as u32)).unwrap().record(candidates).unwrap();
}

fn text(dir: &Path, name: &str) -> String {
    fs::read_to_string(dir.join(name)).unwrap()
}

fn refusal<T>(result: Result<T>) -> String {
    match result.map(|_| ()) {
        Err(Error::Invalid(message)) => message,
        other => panic!("expected bad input, got {other:?}"),
    }
}

#[test]
fn rows_and_events_come_back_unchanged() {
    let dir = tempfile::tempdir().unwrap();
    let mut candidates = [measured(0, vec![ring_trace(4, 2, 3), ring_trace(4, 1, 5)]), measured(1, vec![])];
    let skipped = &mut candidates[1].row;
    (skipped.status, skipped.used, skipped.timing, skipped.wrong) =
        (Status::Skipped, Used::default(), None, None);
    (skipped.cell.protocol, skipped.cell.op, skipped.cell.root) = (None, None, Some(3));
    skipped.note = "no \"tree\", sorry".into();
    write_run(dir.path(), &mut candidates);

    let run = Run::open(dir.path()).unwrap();
    assert_eq!(run.rows, [candidates[0].row.clone(), candidates[1].row.clone()]);
    assert_eq!(run.rows[0].trace_id, Some(run.info.trace_id(0, 0, 0)));
    assert_eq!(run.rows[1].trace_id, None);
    let traces: Vec<_> = run.operations().unwrap().map(|operation| operation.unwrap().trace).collect();
    assert_eq!(traces, candidates[0].traces);
    let mut totals = Vec::new();
    run.for_each_step_total(|total| totals.push(total)).unwrap();
    assert_eq!(totals, steps::summarise(&candidates[0].row.cell, &candidates[0].traces));
}

#[test]
fn results_are_spelled_as_documented() {
    let dir = tempfile::tempdir().unwrap();
    write_run(dir.path(), &mut [measured(0, vec![])]);
    assert_eq!(
        text(dir.path(), RESULTS_FILE),
        "cell,engine,backend,collective,algorithm,protocol,channels,threads,aggregate,ranks,nodes,dtype,op,root,\
         placement,launch,buffers,nccl_version,env,split,group,bytes,count,transport,shared_gpu,virtual_nodes,algorithm_used,\
         protocol_used,channels_used,threads_used,status,note,samples,time_us,time_low_us,time_high_us,\
         time_min_us,time_max_us,algbw_gb_s,busbw_gb_s,wrong,trace_id,nccl_nodes,tuner,env_unread,fifo_bytes,\
         spare_cores\n\
         0,native,cpu,allreduce,ring,ll,2,auto,1,4,2,f32,sum,-1,out,eager,plain,,,none,0,1024,256,tcp,0,1,ring,ll,2,,ok,,\
         6,8,7.5,8.5,7,9,0.128,0.192,0,,,,,,\n"
    );
}

#[test]
fn overlapping_steps_are_busy_once() {
    let dir = tempfile::tempdir().unwrap();
    let mut trace = ring_trace(4, 1, 3);
    trace.proxy.reverse();
    write_run(dir.path(), &mut [measured(7, vec![trace])]);
    let steps = text(dir.path(), STEPS_FILE);
    assert_eq!(
        steps.lines().filter(|line| line.starts_with("7,1,")).collect::<Vec<_>>(),
        [
            "7,1,0,kernel,recv_wait,0,2,1024,600,600,300",
            "7,1,0,kernel,send_wait,2,3,1536,300,300,100",
            "7,1,0,kernel,move,-1,3,1536,2100,2100,900",
            "7,1,0,proxy,send_gpu_wait,2,3,3072,4500,3500,1500",
            "7,1,0,proxy,send_peer_wait,2,3,3072,1500,1500,500",
            "7,1,0,proxy,send_wire,2,3,3072,3000,3000,1000",
        ]
    );
}

#[test]
fn steps_beyond_the_budget_still_count() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = RunWriter::create(dir.path(), manifest(1000)).unwrap();
    writer.record(&mut [measured(0, vec![ring_trace(4, 4, 100); 2])]).unwrap();
    assert_eq!((writer.steps_traced(), writer.steps_left_out()), (6400, 4800));
    let mut moves = 0;
    let count = |total: StepTotal| moves += if total.phase.name() == "move" { total.steps } else { 0 };
    Run::open(dir.path()).unwrap().for_each_step_total(count).unwrap();
    assert_eq!(moves, 3200);
}

#[test]
fn a_thousand_large_cells_at_8_ranks_take_under_100_mb() {
    let dir = tempfile::tempdir().unwrap();
    let mut writer = RunWriter::create(dir.path(), manifest(1000)).unwrap();
    let traces = [1, 2, 4, 8, 16, 32].map(|channels| ring_trace(8, channels, 160 / channels));
    for (number, trace) in (0..1000).zip(traces.iter().cycle()) {
        writer.record(&mut [measured(number, vec![trace.clone(); 2])]).unwrap();
    }
    assert!(writer.steps_left_out() > 0, "the budget was not reached");
    let bytes: u64 =
        fs::read_dir(dir.path()).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum();
    assert!(bytes < 100_000_000, "{bytes}");
}

#[test]
fn one_of_many_racing_sweeps_gets_the_folder() {
    let dir = tempfile::tempdir().unwrap();
    let attempts: Vec<_> = std::thread::scope(|scope| {
        let threads: Vec<_> =
            (0..8).map(|_| scope.spawn(|| RunWriter::create(dir.path(), manifest(1)))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    let (won, lost): (Vec<_>, Vec<_>) = attempts.into_iter().partition(Result::is_ok);
    assert_eq!(won.len(), 1);
    assert_eq!(&Run::open(dir.path()).unwrap().info, won[0].as_ref().unwrap().info());
    assert!(lost.into_iter().all(|attempt| refusal(attempt).contains("already holds a run")));
}

#[test]
fn a_refused_or_unused_folder_is_left_as_it_was() {
    let dir = tempfile::tempdir().unwrap();
    RunWriter::create(dir.path(), manifest(1)).unwrap().write_metrics(std::io::empty()).unwrap();
    drop(RunWriter::create(&dir.path().join("new/deeper"), manifest(1)).unwrap());
    fs::write(dir.path().join(STEPS_FILE), "mine").unwrap();
    assert!(refusal(RunWriter::create(dir.path(), manifest(1))).contains(STEPS_FILE));
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
    assert_eq!(text(dir.path(), STEPS_FILE), "mine");
}

#[test]
fn credentials_stay_out_of_the_manifest() {
    let dir = tempfile::tempdir().unwrap();
    let url = "https://me:hunter2@gateway:9091";
    let manifest = RunInfo {
        command: vec![format!("--push={url}")],
        plan: StoredPlan { nccl_lib: vec![url.into()], ..StoredPlan::default() },
        labels: [("source".into(), url.into())].into(),
        settings: vec![StoredSetting {
            name: "NCCL_X".into(),
            value: url.into(),
            origin: "environment".into(),
        }],
        ..manifest(1)
    };
    let _writer = RunWriter::create(dir.path(), manifest).unwrap();
    let json = text(dir.path(), MANIFEST_FILE);
    assert!(!json.contains("hunter2"), "{json}");
    assert_eq!(json.matches("https://***@gateway:9091").count(), 4);
}

#[test]
fn columns_are_found_by_name() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("mine.csv");
    let open = |values: &str| {
        let header = "time_us,extra,status,bytes,count,cell,engine,backend,collective,algorithm,ranks,nodes,\
                      dtype,placement,launch";
        fs::write(&path, format!("{header}\n{values},64,16,5,native,cpu,allgather,ring,2,1,f32,in,eager\n"))
            .unwrap();
        Run::open(&path)
    };
    let run = open("2.5,x,ok").unwrap();
    assert_eq!((run.rows[0].cell.number, run.rows[0].timing.unwrap().median_us), (5, 2.5));
    assert!(refusal(run.operations()).contains("has no steps"));
    assert!(refusal(open("fast,x,ok")).contains("mine.csv, line 2, column `time_us`: `fast`"));
    assert!(refusal(open("NaN,x,ok")).contains("is not a time"));
    assert!(refusal(open("2,5,x,ok")).contains("line 2: it has 16 fields, and the header has 15"));
}

#[test]
fn a_later_format_is_refused_by_number() {
    let dir = tempfile::tempdir().unwrap();
    fs::write(dir.path().join(MANIFEST_FILE), r#"{"format": 2}"#).unwrap();
    assert!(refusal(Run::open(dir.path())).contains("its format is 2"));
}

#[test]
fn damaged_events_give_an_error_after_the_sound_ones() {
    let dir = tempfile::tempdir().unwrap();
    write_run(dir.path(), &mut [measured(0, vec![ring_trace(4, 1, 2); 2])]);
    let path = dir.path().join(EVENTS_FILE);
    let mut flipped = fs::read(&path).unwrap();
    let cut = flipped[..flipped.len() - 1].to_vec();
    *flipped.last_mut().unwrap() ^= 1;
    for (bytes, cause) in [(cut, "ends inside"), (flipped, "checksum")] {
        fs::write(&path, bytes).unwrap();
        let mut operations = Run::open(dir.path()).unwrap().operations().unwrap();
        assert_eq!(operations.next().unwrap().unwrap().index, 0);
        assert!(refusal(operations.next().unwrap()).contains(cause));
        assert!(operations.next().is_none());
    }
}
