use std::io::Write;
use std::path::{Path, PathBuf};

use collbench_core::collective::{Collective, DataType};
use serde_json::{Value, json};

use crate::*;

fn read_files(files: &[(&str, &[u8])]) -> collbench_core::Result<Records> {
    let folder = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        let path = folder.path().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, bytes).unwrap();
    }
    read(&[folder.path().into()])
}

/// Its record, without the path.
fn read_one(name: &str, bytes: &[u8]) -> Record {
    let Records { mut records, problems } = read_files(&[(name, bytes)]).unwrap();
    assert_eq!((records.len(), problems), (1, Vec::new()));
    Record { path: PathBuf::new(), ..records.remove(0) }
}

fn problems(records: &Records) -> Vec<(&str, &str)> {
    let name = |file| Path::file_name(Path::new(file)).unwrap().to_str().unwrap();
    records.problems.iter().map(|problem| (name(problem.file.as_str()), problem.message.as_str())).collect()
}

fn event(category: &str, name: &str, start_us: f64, duration_us: f64, arguments: Value) -> String {
    format!(
        r#"{{"ph": "X", "cat": "{category}", "name": "{name}", "ts": {start_us:.3}, "dur": {duration_us:.3}, "args": {arguments}}}"#
    )
}

fn kernel(start_us: f64, duration_us: f64, id: u64, name: &str, elements: [u64; 2]) -> String {
    let arguments = json!({
        "External id": id, "correlation": id, "Collective name": name, "In msg nelems": elements[0],
        "Out msg nelems": elements[1], "dtype": "BFloat16", "Group size": 40, "Process Group Name": "7",
        "Process Group Description": "dp", "Process Group Ranks": "[0, 1, ..., 39]", "Dst Rank": 5,
    });
    event(
        "kernel",
        "ncclDevKernel_Generic(ncclDevKernelArgsStorage<4096ul>)",
        start_us,
        duration_us,
        arguments,
    )
}

fn trace_of(rank: u32, events: &[String]) -> Vec<u8> {
    let info = json!({"rank": rank, "world_size": 40, "pg_config": [{"pg_name": "7", "ranks": Vec::from_iter(0..40)}]});
    format!(
        r#"{{"schemaVersion": 1, "distributedInfo": {info}, "traceEvents": [{}], "baseTimeNanoseconds": 5}}"#,
        events.join(",\n")
    )
    .into()
}

fn trace_events() -> Vec<String> {
    let launch =
        |us, id: u64| event("cuda_runtime", "cudaLaunchKernelExC", us, 1.0, json!({"correlation": id}));
    vec![
        event("user_annotation", "ProfilerStep#4", 0.0, 100.0, json!({})),
        event("user_annotation", "ProfilerStep#5", 100.0, 100.0, json!({})),
        event("gpu_user_annotation", "ProfilerStep#4", 50.0, 100.0, json!({})),
        event("cpu_op", "record_param_comms", 80.0, 15.0, json!({"Collective name": "allreduce"})),
        launch(90.0, 1),
        kernel(110.0, 40.0, 1, "_allgather_base", [10, 400]),
        kernel(140.0, 20.0, 2, "send", [8, 8]),
        launch(120.0, 2),
        event("kernel", "gemm", 100.0, 25.0, json!({})),
        event("gpu_memcpy", "Memcpy DtoD", 125.0, 30.0, json!({})),
        event("cuda_runtime", "cudaStreamSynchronize", 130.0, 60.0, json!({})),
    ]
}

#[test]
fn a_trace_gives_each_kernel_its_size_its_launching_step_and_its_exposed_time() {
    let record = read_one("any name", &trace_of(3, &trace_events()));
    assert_eq!((record.rank, record.world, record.steps.len()), (Some(3), Some(40), 2));
    assert_eq!((record.groups[0].members.len(), record.groups[0].description.as_deref()), (40, Some("dp")));
    let calls = record.calls.iter().map(|call| {
        let kernel = call.kernel.as_ref().unwrap();
        (call.operation, call.bytes, kernel.step, kernel.exposed_us)
    });
    let expected = [
        (Operation::Collective(Collective::AllGather), Some(800), Some(0), 25.0),
        (Operation::Send(Some(5)), Some(16), Some(1), 10.0),
    ];
    assert_eq!(Vec::from_iter(calls), expected);
    assert_eq!(record.host_waits, [Span { start_us: 130.0, end_us: 190.0 }]);
}

#[test]
fn a_call_of_two_kernels_counts_once() {
    let events = [kernel(0.0, 10.0, 1, "allreduce", [4, 4]), kernel(10.0, 5.0, 1, "allreduce", [4, 4])];
    let calls = read_one("trace", &trace_of(0, &events)).calls;
    assert_eq!((calls.len(), calls[0].duration_us, calls[0].bytes), (1, Some(15.0), Some(8)));
}

#[test]
fn a_trace_reads_the_same_wherever_a_chunk_ends() {
    let events = trace_events();
    let expected = read_one("trace", &trace_of(0, &events));
    let length = trace_of(0, &events).len();
    for shift in 0..length {
        // The reader takes 256 KiB at a time.
        let padded = [&b"{"[..], &vec![b' '; (256 << 10) - 1 - shift], &trace_of(0, &events)[1..]].concat();
        assert_eq!(kineto::read(Path::new(""), &mut &padded[..]).unwrap(), expected, "{shift}");
    }
}

#[test]
fn compressed_files_and_a_byte_order_mark_change_nothing() {
    let plain = trace_of(0, &trace_events());
    let gzip = |bytes: &[u8]| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(bytes).unwrap();
        encoder.finish().unwrap()
    };
    let zstd =
        |bytes: &[u8]| ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest);
    let (start, end) = plain.split_at(500);
    let forms = [
        gzip(&plain),
        [gzip(start), gzip(end)].concat(),
        [zstd(start), zstd(end)].concat(),
        ["\u{feff}".as_bytes(), &plain].concat(),
    ];
    for form in forms {
        assert_eq!(read_one("trace", &form), read_one("trace", &plain));
    }
}

#[test]
fn a_bad_event_or_a_cut_costs_only_its_own_part_and_is_named() {
    let mut events = trace_events();
    events.insert(5, event("cpu_op", "a \"quoted\" name", 0.0, 1.0, json!({})));
    let whole = trace_of(1, &trace_events());
    let cut = &whole[..String::from_utf8_lossy(&whole).find("\"send\"").unwrap()];
    let dump = pickle(&dump_of(&[entry(1, "nccl:all_reduce", "completed")]));
    let files = [
        ("a", &trace_of(0, &events)[..]),
        ("b", cut),
        ("dump_2", &dump[..dump.len() - 9]),
        ("dump_3", b""),
        ("notes.txt", b"not a record"),
    ];
    let records = read_files(&files).unwrap();
    assert_eq!(Vec::from_iter(records.records.iter().map(|record| record.calls.len())), [2, 1]);
    let expected = [
        ("a", "1 event in it could not be read"),
        ("b", "it is cut off, so only its start was read"),
        ("dump_2", "it is cut off"),
        ("dump_3", "it is empty"),
    ];
    assert_eq!(problems(&records), expected);
}

#[test]
fn paths_without_a_record_are_refused() {
    let error = read_files(&[("notes.txt", b"not a record")]).unwrap_err().to_string();
    assert!(error.contains("it holds no Kineto trace"), "{error}");
    assert!(
        read(&["no/such/folder".into()]).unwrap_err().to_string().starts_with("no/such/folder: No such file")
    );
}

fn entry(sequence: u64, name: &str, state: &str) -> Value {
    json!({
        "record_id": sequence - 1, "pg_id": 1, "process_group": ["12", "tensor"], "collective_seq_id": sequence,
        "p2p_seq_id": 0, "is_p2p": name.contains('-'), "profiling_name": name, "input_sizes": [[3, 5], []],
        "output_sizes": [[3, 5], []], "input_dtypes": ["Half", "Half"], "state": state, "retired": false,
        "time_created_ns": 1_798_880_800_000_000_000_u64 + 1000 * sequence, "duration_ms": 0.5,
        "frames": [{"name": "main", "filename": "train.py", "line": 70_000}],
    })
}

fn dump_of(entries: &[Value]) -> Value {
    let status = |issued: i64, completed: i64| json!({"last_enqueued_collective": issued, "last_completed_collective": completed});
    json!({
        "version": "2.10", "comm_lib_version": "2.27.3", "entries": entries,
        "pg_config": {"12": {"desc": "tensor", "ranks": "[2, 6]"}, "3": {"desc": "undefined", "ranks": "[2, 3]"}},
        "pg_status": {"0": status(1, -1), "1": status(9, 8)},
    })
}

fn pickle(value: &Value) -> Vec<u8> {
    fn body(value: &Value) -> Vec<u8> {
        match value {
            Value::Null => b"N".into(),
            Value::Bool(value) => vec![0x89 - u8::from(*value)],
            Value::Number(number) => match number.as_i64() {
                Some(whole) => [&b"\x8a\x08"[..], &whole.to_le_bytes()].concat(),
                None => [&b"G"[..], &number.as_f64().unwrap().to_be_bytes()].concat(),
            },
            Value::String(text) => [b"X", &(text.len() as u32).to_le_bytes()[..], text.as_bytes()].concat(),
            Value::Array(items) => [&b"]("[..], &Vec::from_iter(items.iter().flat_map(body)), b"e"].concat(),
            Value::Object(pairs) => {
                let items = pairs.iter().flat_map(|(key, value)| [body(&json!(key)), body(value)].concat());
                [&b"}("[..], &Vec::from_iter(items), b"u"].concat()
            }
        }
    }
    [&b"\x80\x02"[..], &body(value), b"."].concat()
}

#[test]
fn a_dump_gives_the_same_calls_as_a_pickle_and_as_json() {
    let dump = dump_of(&[entry(1, "nccl:all_reduce", "completed"), entry(2, "nccl:recv 0<-1", "scheduled")]);
    let mut record = read_one("job7_rank_2", &pickle(&dump));
    assert_eq!((record.rank, record.nccl_version.as_deref()), (Some(2), Some("2.27.3")));
    let calls = record
        .calls
        .iter()
        .map(|call| (call.operation, call.dtype, call.bytes, call.state, call.duration_us));
    let expected = [
        (
            Operation::Collective(Collective::AllReduce),
            Some(DataType::F16),
            Some(32),
            State::Completed,
            Some(500.0),
        ),
        (Operation::Recv(Some(6)), Some(DataType::F16), Some(32), State::Scheduled, Some(500.0)),
    ];
    assert_eq!(Vec::from_iter(calls), expected);
    let frame = Frame { function: "main".into(), file: "train.py".into(), line: 70_000 };
    assert_eq!(*record.calls[1].stack.take().unwrap(), [frame]);
    assert_eq!(read_one("rank_2.json", dump.to_string().replace(":9", ":\"9\"").as_bytes()), record);
}

#[test]
fn a_dump_without_entries_gets_its_counters_by_the_order_of_its_groups() {
    let groups = read_one("rank_2", &pickle(&dump_of(&[]))).groups;
    let counters =
        groups.iter().map(|group| (group.name.as_str(), group.counters.map(|it| (it.issued, it.completed))));
    assert_eq!(Vec::from_iter(counters), [("12", Some((9, 8))), ("3", Some((1, 0)))]);
}

#[test]
fn a_batch_takes_the_state_of_the_entry_that_closes_it() {
    let entries = [
        entry(1, "nccl:_broadcast_oop", "scheduled"),
        entry(1, "nccl:_broadcast_oop", "scheduled"),
        entry(1, "nccl:coalesced", "completed"),
        entry(2, "nccl:send 0->1", "scheduled"),
        entry(2, "nccl:recv 0<-1", "scheduled"),
        entry(2, "nccl:coalesced", "started"),
        // A dump of unfinished calls lacks the closing entry of a finished batch.
        entry(3, "nccl:send 0->1", "scheduled"),
        entry(3, "nccl:recv 0<-1", "scheduled"),
    ];
    let calls = read_one("rank_2", &pickle(&dump_of(&entries))).calls;
    let calls = Vec::from_iter(calls.iter().map(|call| (call.bytes.unwrap(), call.state)));
    use State::*;
    assert_eq!(calls, [(64, Completed), (32, Started), (32, Started), (32, Unknown), (32, Unknown)]);
}

#[test]
fn a_dump_of_unfinished_calls_tells_a_finished_batch_of_one_from_a_waiting_send() {
    // The group has issued 9 calls, and completed 8.
    let states = |sends: &[(u64, u64)]| {
        let send = |&(record_id, number): &(u64, u64)| {
            let mut entry = entry(1, "nccl:send 0->1", "scheduled");
            (entry["record_id"], entry["p2p_seq_id"]) = (record_id.into(), number.into());
            entry
        };
        let record = read_one("rank_2", &pickle(&dump_of(&Vec::from_iter(sends.iter().map(send)))));
        Vec::from_iter(record.calls.iter().map(|call| call.state))
    };
    use State::*;
    assert_eq!(states(&[(12, 7), (14, 8), (16, 9)]), [Unknown, Unknown, Scheduled]);
    assert_eq!(states(&[(12, 9), (14, 10), (16, 11)]), [Scheduled; 3]);
    assert_eq!(states(&[(12, 1)]), [Scheduled]);
}

#[test]
fn finished_batches_do_not_cost_a_waiting_call_its_stack() {
    let batch =
        |number| [entry(number, "nccl:send 0->1", "scheduled"), entry(number, "nccl:coalesced", "completed")];
    let waiting = [101, 102].map(|number| entry(number, "nccl:all_reduce", "scheduled"));
    let entries = Vec::from_iter((1..=100).flat_map(batch).chain(waiting));
    assert!(read_one("rank_2", &pickle(&dump_of(&entries))).calls[100].stack.is_some());
}

#[test]
fn calls_that_are_retired_as_they_are_issued_have_no_state() {
    let mut dump = dump_of(&[entry(1, "nccl:all_reduce", "scheduled")]);
    dump["entries"][0]["retired"] = true.into();
    // Counters that do advance show that the call timed out.
    assert_eq!(read_one("rank_2", &pickle(&dump)).calls[0].state, State::Scheduled);
    dump["pg_status"] = json!({});
    assert_eq!(read_one("rank_2", &pickle(&dump)).calls[0].state, State::Unknown);
}

#[test]
fn a_dump_whose_name_gives_no_fitting_rank_is_refused() {
    for (name, cause) in
        [("dump", "only its name can give"), ("rank_5", "rank 5, which is no member of its group 12")]
    {
        let error = read_files(&[(name, &pickle(&dump_of(&[])))]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_pickle_of_more_than_plain_values_is_refused() {
    let with_object = b"\x80\x02}(X\x09\0\0\0pg_configccollections\nOrderedDict\n)Ru.";
    let error = read_files(&[("rank_0", with_object)]).unwrap_err().to_string();
    assert!(error.ends_with("the pickle holds more than plain values (opcode 0x63)"), "{error}");
}

#[test]
fn lists_that_a_pickle_fills_in_turns_keep_their_order() {
    // The outer list grows between the inner ones, as Python writes lists of over 1,000 items.
    let bytes = b"]](K\x01K\x02ea]K\x03aK\x04aK\x05aa(](K\x06e)e.";
    let pickle = pickle::Pickle::parse(bytes).unwrap();
    let lists: Vec<Vec<u8>> = serde::Deserialize::deserialize(pickle.root()).unwrap();
    assert_eq!(lists, [vec![1, 2], vec![3, 4, 5], vec![6], vec![]]);
}

#[test]
fn a_short_pickle_that_stands_for_a_vast_value_is_refused() {
    let repeated =
        |first: &[u8], memo: u8| [b"](", first, &[b'q', memo], &[b'h', memo].repeat(2000), b"e"].concat();
    let vast = repeated(&repeated(&repeated(b"K\x01", 0), 1), 2);
    let bytes = [&vast[..], b"."].concat();
    let pickle = pickle::Pickle::parse(&bytes).unwrap();
    let error = <Vec<Vec<Vec<u8>>> as serde::Deserialize>::deserialize(pickle.root()).unwrap_err();
    assert_eq!(error.to_string(), "it repeats itself too often");
}

#[test]
fn a_rank_keeps_its_latest_dump_and_two_jobs_are_not_mixed() {
    let dump = |calls: u64| {
        dump_of(&Vec::from_iter((1..=calls).map(|at| entry(at, "nccl:all_reduce", "completed"))))
    };
    let (early, late, as_json) = (pickle(&dump(1)), pickle(&dump(2)), dump(2).to_string());
    let records = read_files(&[("a_2", &late), ("b_2", &early), ("json/c_2", as_json.as_bytes())]).unwrap();
    assert!(records.records.len() == 1 && records.records[0].path.ends_with("a_2"));
    assert!(
        matches!(problems(&records)[..], [("b_2", message)] if message.contains("a_2 is a later record"))
    );
    let error = read_files(&[("one/rank_2", &late), ("other/rank_2", &early)]).unwrap_err().to_string();
    assert!(error.contains("are records of different jobs"), "{error}");
}

#[test]
fn the_number_after_rank_in_a_dumps_name_is_its_rank() {
    for name in ["rank_2_node6", "RANK2.v6.pkl", "trace_rank_2_20270102", "node_rank_6_trace_2", "8ranks_2"] {
        assert_eq!(read_one(name, &pickle(&dump_of(&[]))).rank, Some(2), "{name}");
    }
}

#[test]
fn members_that_kept_finishing_other_calls_are_of_different_jobs() {
    let dump = |name: &str, calls: u64| {
        let entries = Vec::from_iter((1..=calls).map(|at| entry(at, name, "completed")));
        dump_of(&entries).to_string().replace("[2, 3]", "[2, 6]").into_bytes()
    };
    let with =
        |name, calls| read_files(&[("rank_2", &dump("nccl:all_reduce", 5)), ("rank_6", &dump(name, calls))]);
    assert!(with("nccl:all_reduce", 9).is_ok() && with("nccl:_all_gather_base", 1).is_ok());
    assert!(
        with("nccl:_all_gather_base", 5).unwrap_err().to_string().contains("are records of different jobs")
    );
}

const MS: u64 = 1_000_000;

/// Ten calls at a pace, each retired 50 ms after it was issued, and an eleventh. Also when that was issued.
fn paced_entries(pace_ms: u64, last_state: &str) -> (Vec<Value>, u64) {
    let issued_ns = |number: u64| 1_700_000_000_000 * MS + number * pace_ms * MS;
    let timed = |number: u64| {
        let mut entry = entry(number, "nccl:all_reduce", if number < 11 { "completed" } else { last_state });
        (entry["time_created_ns"], entry["timeout_ms"]) = (issued_ns(number).into(), 600_000.into());
        if number < 11 {
            entry["retired"] = true.into();
            entry["time_discovered_started_ns"] = (issued_ns(number) + 50 * MS - 400).into();
            entry["time_discovered_completed_ns"] = (issued_ns(number) + 50 * MS).into();
        }
        entry
    };
    ((1..=11).map(timed).collect(), issued_ns(11))
}

#[test]
fn a_dumps_own_times_tell_a_stalled_rank_from_one_that_is_moving() {
    use Liveness::*;
    let liveness = |entries: &[Value]| read_one("rank_2", &pickle(&dump_of(entries))).liveness;
    let stamped = |pace_ms, state, waited_ms: u64| {
        let (mut entries, issued_ns) = paced_entries(pace_ms, state);
        entries[10][format!("time_discovered_{state}_ns")] = (issued_ns + waited_ms * MS).into();
        entries
    };
    assert_eq!(liveness(&stamped(30, "started", 4_000)), Stalled);
    assert_eq!(liveness(&stamped(30, "started", 500)), Moving);
    assert_eq!(liveness(&stamped(5_000, "started", 4_000)), Moving);
    assert_eq!(liveness(&stamped(300_000, "started", 600_000)), Stalled);
    assert_eq!(liveness(&stamped(30, "completed", 10)), Moving);
    assert_eq!(liveness(&stamped(30, "completed", 60_000)), Unknown);

    let mut polled = stamped(30, "started", 500);
    polled
        .iter_mut()
        .for_each(|entry| entry["time_discovered_started_ns"] = entry["time_created_ns"].clone());
    assert_eq!(liveness(&polled), Unknown);
    let (mut untimed, _) = paced_entries(30, "scheduled");
    assert_eq!(liveness(&untimed), Unknown);
    untimed[10]["retired"] = true.into();
    assert_eq!(liveness(&untimed), Stalled);
}

#[test]
fn a_files_time_shows_only_that_a_dump_was_written_soon_or_at_the_time_out() {
    let folder = tempfile::tempdir().unwrap();
    let (entries, issued_ns) = paced_entries(2_000, "scheduled");
    for (waited_ms, expected) in [
        (3_000, Liveness::Moving),
        (60_000, Liveness::Unknown),
        (602_000, Liveness::Stalled),
        (700_000, Liveness::Unknown),
    ] {
        let mut file = std::fs::File::create(folder.path().join("rank_2")).unwrap();
        file.write_all(&pickle(&dump_of(&entries))).unwrap();
        file.set_modified(
            std::time::UNIX_EPOCH + std::time::Duration::from_nanos(issued_ns + waited_ms * MS),
        )
        .unwrap();
        assert_eq!(read(&[folder.path().into()]).unwrap().records[0].liveness, expected);
    }
}

#[test]
fn a_wait_that_earlier_calls_had_too_is_usual() {
    let liveness = |slow_calls: usize| {
        let (mut entries, _) = paced_entries(2_000, "scheduled");
        for entry in &mut entries[1..=slow_calls] {
            entry["time_discovered_completed_ns"] =
                (entry["time_created_ns"].as_u64().unwrap() + 300 * MS).into();
        }
        read_one("rank_2", &pickle(&dump_of(&entries))).liveness
    };
    assert_eq!([1, 2].map(liveness), [Liveness::Unknown, Liveness::OftenWaits]);
}

/// Of three all-reduces that take 100 us, and are this far apart.
fn timed_trace(rank: u32, start_us: f64, pace_us: f64) -> Vec<u8> {
    let calls = [1, 2, 3].map(|id| kernel(start_us + id as f64 * pace_us, 100.0, id, "allreduce", [8, 8]));
    trace_of(rank, &calls)
}

#[test]
fn a_trace_of_another_run_with_the_same_calls_is_refused_and_a_wrong_clock_is_not() {
    const HOUR_US: f64 = 3.6e9;
    let are_one_run = |start_us, pace_us, hosts: [&str; 2]| {
        let traces = [timed_trace(0, 0.0, 5e3), timed_trace(1, start_us, pace_us)];
        let on_host = |at: usize| {
            [format!(r#"{{"host_name": "{}", "#, hosts[at]).as_bytes(), &traces[at][1..]].concat()
        };
        let outcome = read_files(&[("rank-0.json", &on_host(0)), ("rank-1.json", &on_host(1))]);
        outcome
            .inspect_err(|error| assert!(error.to_string().contains("of different jobs"), "{error}"))
            .is_ok()
    };
    assert!(are_one_run(HOUR_US, 5.05e3, ["a", "b"]) && are_one_run(30.0, 5e3, ["a", "a"]));
    assert!(!are_one_run(HOUR_US, 5.2e3, ["a", "b"]) && !are_one_run(HOUR_US, 5e3, ["a", "a"]));
}

#[test]
fn a_trace_from_before_its_ranks_first_call_is_left_out() {
    let (entries, issued_ns) = paced_entries(30, "completed");
    let left_out = |entries: &[Value], earlier_ms: u64| {
        let trace =
            String::from_utf8(timed_trace(2, ((issued_ns - earlier_ms * MS) / 1000) as f64, 5e3)).unwrap();
        let records =
            read_files(&[("rank-2.json", trace.as_bytes()), ("rank_2", &pickle(&dump_of(entries)))]).unwrap();
        Vec::from_iter(problems(&records).into_iter().map(|(file, _)| file.to_owned()))
    };
    assert_eq!(left_out(&entries, 60_000), ["rank-2.json"]);
    assert!(left_out(&entries, 100).is_empty() && left_out(&entries[1..], 60_000).is_empty());
}

#[test]
fn inspectors_processes_are_ranked_without_a_communicator_of_all() {
    // Four hosts of four processes, with a communicator on each host and four across them.
    let ranked = |pid_of: fn(u32) -> u32| {
        let line = |rank: u32, id: u32, position: u32| {
            let header = json!({"id": format!("{id:#x}"), "rank": position, "n_ranks": 4});
            let metadata = json!({"hostname": format!("gpu{}", rank / 4 * 7), "pid": pid_of(rank)});
            let call = json!({"coll": "AllReduce", "coll_sn": 0, "coll_msg_size_bytes": 8, "coll_exec_time_us": rank});
            format!("{}\n", json!({"header": header, "metadata": metadata, "coll_perf": call}))
        };
        let lines = (0..16).map(|rank| line(rank, rank / 4, rank % 4) + &line(rank, 4 + rank % 4, rank / 4));
        let mut records = read_files(&[("all.log", String::from_iter(lines).as_bytes())]).unwrap().records;
        records.sort_by_key(|record| record.calls[0].duration_us.map(|rank| rank as u32));
        assert!(records.iter().all(|record| record.world == Some(16)));
        records.iter().map(|record| record.rank).collect::<Option<Vec<_>>>()
    };
    assert_eq!(ranked(|rank| 100 + rank % 4), Some((0..16).collect()));
    assert_eq!(ranked(|rank| 100 - rank), None);
}

#[test]
fn one_hosts_communicator_is_not_taken_for_the_whole_job() {
    let line = |pid: u32, id: u32, rank: u32, ranks: u32, nodes: u32| {
        let header = json!({"id": format!("{id:#x}"), "rank": rank, "n_ranks": ranks, "nnodes": nodes});
        let call =
            json!({"coll": "AllReduce", "coll_sn": 0, "coll_msg_size_bytes": 8, "coll_exec_time_us": 1});
        format!(
            "{}\n",
            json!({"header": header, "metadata": {"hostname": "b", "pid": pid}, "coll_perf": call})
        )
    };
    let lines = String::from_iter((0..4).map(|own| line(own, 9, own, 4, 1) + &line(own, own, 1, 2, 2)));
    let records = read_files(&[("b.log", lines.as_bytes())]).unwrap().records;
    assert_eq!(Vec::from_iter(records.iter().map(|record| record.rank)), [None; 4]);
}
