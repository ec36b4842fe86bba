//! Fuzz targets for what a training job leaves behind. What is accepted is then judged and drawn.

use collbench_analysis::verdict::Figures;
use collbench_job::{Diagnosis, Page};
use collbench_testing::fuzz::run;

const TRACE: &str = r#"{"distributedInfo": {"rank": 0, "world_size": 2, "pg_config": [{"pg_name": "0", "ranks": [0, 1]}]},
"traceEvents": [{"ph": "X", "cat": "user_annotation", "name": "ProfilerStep#1", "ts": 0, "dur": 90.5},
{"ph": "X", "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 5, "dur": 1, "args": {"correlation": 1}},
{"ph": "X", "cat": "kernel", "name": "gemm", "ts": 10, "dur": 20},
{"ph": "X", "cat": "kernel", "name": "ncclDevKernel_AllReduce", "ts": 20, "dur": 30, "args": {"correlation": 1,
"Collective name": "allreduce", "In msg nelems": 8, "Out msg nelems": 8, "dtype": "Float", "Group size": 2,
"Process Group Name": "0"}}]}"#;

const DUMP: &str = r#"{"pg_config": {"0": {"desc": "default_pg", "ranks": "[0, 1]"}},
"pg_status": {"0": {"last_enqueued_collective": "2", "last_completed_collective": "1"}},
"entries": [{"record_id": 0, "pg_id": 0, "process_group": ["0", ""], "collective_seq_id": 1, "duration_ms": 0.5,
"profiling_name": "nccl:all_reduce", "input_sizes": [[8]], "output_sizes": [[8]], "input_dtypes": ["Float"], "state": "completed"},
{"record_id": 1, "process_group": ["0", ""], "collective_seq_id": 1, "p2p_seq_id": 1, "is_p2p": true,
"profiling_name": "nccl:send 0->1", "input_sizes": [[]], "output_sizes": [[]], "state": "started"}]}"#;

const PICKLE: &[u8] =
    b"\x80\x02}(\x8c\x09pg_config}\x8c\x010q\x00}(\x8c\x05ranks\x8c\x06[0, 1]us\x8c\x07entries]}(\
\x8c\x09record_idK\x00\x8c\x0dprocess_grouph\x00h\x00\x86\x8c\x11collective_seq_idM\x01\x00\
\x8c\x0eprofiling_name\x8c\x0fnccl:all_reduce\x8c\x0binput_sizes]]K\x08aaq\x01\x8c\x0coutput_sizesh\x01\
\x8c\x05state\x8c\x09scheduled\x8c\x07retired\x89\x8c\x0ftime_created_ns\x8a\x02\x01\x02uau.";

const WATCHED: &str = r#"{"collbench_watch":1,"host":"a","rank":0,"world":2,"liveness":"stalled","lost_calls":0,"calls":3,"groups":[{"name":"0xa","description":null,"size":2,"position":0,"nodes":1,"counters":{"issued":2,"completed":1}}]}
[0,1,"allreduce","bf16",4096,"completed",10.0,5.5]
[0,1,{"to":1},"f32",8,"started",20.0,null]
[0,2,"allgather",null,4096,"scheduled",30.0,null]
"#;

/// The input is rank 0's record, beside a sound one of rank 1.
fn fuzz_beside(seed: &[u8], sound: &[u8]) {
    let folder = tempfile::tempdir().unwrap();
    let read = |bytes: &[u8]| {
        std::fs::write(folder.path().join("rank_0"), bytes).unwrap();
        collbench_records::read(&[folder.path().into()])
    };
    std::fs::write(folder.path().join("rank_1"), sound).unwrap();
    assert_eq!(read(seed).unwrap().records.len(), 2);
    run(&[seed], |bytes| {
        if let Ok(records) = read(bytes) {
            let diagnosis = Diagnosis::of(&records, &Figures::default());
            _ = collbench_job::workload("job", &records);
            serde_json::to_string(&diagnosis).unwrap();
            Page::new("job", &records, &diagnosis).write(&mut std::io::sink()).unwrap();
        }
    });
}

#[test]
fn fuzz_kineto_trace() {
    fuzz_beside(TRACE.as_bytes(), TRACE.replace("\"rank\": 0", "\"rank\": 1").as_bytes());
}

#[test]
fn fuzz_flight_recorder_json() {
    fuzz_beside(DUMP.as_bytes(), DUMP.replace("send 0->1", "recv 1<-0").as_bytes());
}

#[test]
fn fuzz_watch_record() {
    let other = WATCHED.replace("\"rank\":0", "\"rank\":1").replace("\"position\":0", "\"position\":1");
    fuzz_beside(WATCHED.as_bytes(), other.as_bytes());
}

#[test]
fn fuzz_flight_recorder_pickle() {
    fuzz_beside(PICKLE, PICKLE);
}
