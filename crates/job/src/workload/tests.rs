use collbench_analysis::tune::Workload;
use collbench_core::Result;

use super::workload;

fn read(text: &str) -> Result<Workload> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    workload("job", &collbench_records::read(&[file.path().into()])?)
}

fn calls(text: &str) -> Vec<String> {
    let workload = read(text).unwrap();
    let calls = workload.calls();
    calls
        .map(|(call, count)| {
            format!("{count} {} {} {:?} {}", call.collective, call.ranks, call.nodes, call.bytes)
        })
        .collect()
}

#[test]
fn a_log_gives_the_larger_buffer_and_the_communicators_nodes() {
    let line = |name: &str, count: u32, datatype: u32, comm: &str, ranks: u32| {
        format!(
            "3: gpu7:41:58 [3] NCCL INFO {name}: opCount 1f sendbuff 0x7f01 recvbuff 0x7f02 count {count} \
             datatype {datatype} op 0 root 0 comm {comm} [nranks={ranks}] stream 0x55\r\n"
        )
    };
    let log = [
        "step 1, loss 2.5\n3: gpu7:41:41 [3] NCCL INFO comm 0xa0 rank 3 nRanks 16 nNodes 2 localRanks 8\n"
            .into(),
        line("AllReduce", 256, 7, "0xa0", 16).repeat(2),
        line("AllGather", 100, 9, "0xb0", 8),
        line("Send", 5, 1, "0xb0", 8),
        line("Recv", 5, 1, "0xb0", 8),
        line("AllReduce", 1, 7, "0xc0", 1),
        "gpu7:41:58 [3] NCCL INFO AllReduce: opCount 20 sendbuff 0x7f".into(),
    ];
    assert!(read(&log.concat()).unwrap().warnings[0].contains("1 call could not be read, first line 9"));
    let plain = log.concat();
    for saved in [plain.replace("\r\n", "\r"), plain.replace(' ', "\u{a0}\t"), plain.to_uppercase()] {
        assert_eq!(calls(&saved), calls(&plain));
    }
    assert_eq!(
        calls(&log.concat()),
        ["2 allreduce 16 Some(2) 1024", "1 allgather 8 None 1600", "1 sendrecv 8 None 5"]
    );
}

#[test]
fn a_log_of_all_ranks_counts_as_one_ranks() {
    let line = |process: &str, gpu: u32, comm: u32| {
        format!(
            "{process}:9 [{gpu}] NCCL INFO AllReduce: opCount 0 count 256 datatype 7 comm {comm:#x} [nranks=4] stream 0x5\n"
        )
    };
    let of_ranks = |each: &dyn Fn(u32) -> String| calls(&String::from_iter((0..4).map(each)));
    let init = |rank: u32| {
        format!(
            "a:1:9 [{rank}] NCCL INFO comm {rank:#x} rank {rank} nranks 4 cudaDev {rank} busId 1 - Init COMPLETE\n"
        )
    };
    let three = ["3 allreduce 4 None 1024"];
    assert_eq!(of_ranks(&|rank| line(&format!("a:{rank}"), 0, 7).repeat(3)), three);
    assert_eq!(of_ranks(&|rank| line(&format!("host{rank}:1"), 0, 7).repeat(3 - rank as usize % 2)), three);
    assert_eq!(of_ranks(&|rank| line("a:1", rank, rank).repeat(3)), three);
    assert_eq!(of_ranks(&|rank| init(rank) + &line("a:1", 0, rank).repeat(3)), three);
    // Containers that share a host name and a process id, and each call their GPU 0.
    let on_own_bus =
        |rank| init(rank).replace(&format!("cudaDev {rank} busId 1"), &format!("cudaDev 0 busId {rank}"));
    assert_eq!(of_ranks(&|rank| on_own_bus(rank) + &line("a:1", 0, rank).repeat(3)), three);
    for label in ["[rank#]: ", "#: ", "[1,#]<stdout>:"] {
        let labelled = |rank: u32| line(&(label.replace('#', &rank.to_string()) + "a:1"), 0, rank).repeat(3);
        assert_eq!(of_ranks(&labelled), three, "{label}");
    }
    // Each rank has two communicators of that size.
    assert_eq!(of_ranks(&|rank| line("a:1", rank, rank).repeat(2) + &line("a:1", rank, rank + 8)), three);
}

#[test]
fn a_log_without_a_readable_call_is_refused_with_its_cure_or_its_place() {
    for (text, cause) in [
        ("h:1:1 [0] NCCL INFO Init COMPLETE\n", "NCCL_DEBUG_SUBSYS=COLL"),
        ("\nh:1:1 [0] NCCL INFO AllReduce: opCount 0 count 4 datatype 99 [nranks=2]\n", ":2: a call needs"),
    ] {
        let message = read(text).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn sends_to_every_rank_in_turn_are_one_all_to_all() {
    let line = |name: &str, peer: u32| {
        format!(
            "a:1:1 [0] NCCL INFO {name}: opCount 0 count {} datatype 9 op 0 root {peer} comm 0x1 [nranks=3]\n",
            10 + peer
        )
    };
    let exchange = |peer| line("Send", peer) + &line("Recv", peer);
    assert_eq!(calls(&String::from_iter([0, 1, 2, 0, 1, 2].map(exchange))), ["2 alltoall 3 None 66"]);
    assert_eq!(
        calls(&String::from_iter([1, 2].map(exchange))),
        ["1 sendrecv 3 None 22", "1 sendrecv 3 None 24"]
    );
}

fn of_corpus(path: &str) -> Workload {
    let corpus = std::path::PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").unwrap());
    workload("job", &collbench_records::read(&[corpus.join("jobs/pytorch").join(path)]).unwrap()).unwrap()
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_jobs_give_one_steps_calls_on_their_groups_shapes() {
    let workload = of_corpus("mixed-4");
    let calls = workload.calls.iter().map(|(call, usage)| {
        let (dtype, nodes, stride) = (call.dtype.unwrap(), call.nodes.unwrap(), call.stride.unwrap());
        format!("{} {} {dtype} {}, {} {nodes} {stride}", usage.count, call.collective, call.bytes, call.ranks)
    });
    let expected = [
        "4 allreduce bf16 4194304, 2 1 1",
        "1 allreduce f32 33554432, 2 1 2",
        "1 allreduce f32 4, 4 1 1",
        "1 alltoall bf16 4194304, 4 1 1",
    ];
    assert_eq!(Vec::from_iter(calls), expected);
    assert_eq!((workload.ranks, workload.steps.len()), (Some(4), 3));
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_waits_for_a_late_rank_are_not_transfer_time() {
    // Rank 0 waits 20 ms in each step's first all-gather. The transfers take some 0.12 ms each.
    for (path, most_us) in [("fsdp-4-late", 300.0), ("fsdp-4-late/rank-0.json.gz", 1000.0)] {
        let workload = of_corpus(path);
        let longest_us = workload.steps.iter().flat_map(|step| &step.calls).map(|call| call.transfer_us);
        assert!(longest_us.reduce(f64::max).unwrap() < most_us, "{path}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_jobs_gain_from_free_calls_only_what_their_hosts_wait_for() {
    let share = |path| {
        let steps = of_corpus(path).steps;
        let saved_us: f64 = steps.iter().map(|step| step.saving_us(|call| call.transfer_us)).sum();
        saved_us / steps.iter().map(|step| step.duration_us).sum::<f64>()
    };
    // The late rank's GPU is idle between launches, though 4% of its step is exposed transfers.
    assert!(share("fsdp-4-late") < 0.005);
    // Here the host ends each step of 1.85 ms by waiting some 0.5 ms, and the transfers take a little longer.
    assert!((0.22..0.32).contains(&share("mixed-4")));
}

#[test]
fn a_change_of_the_launching_thread_counts_for_the_call_that_is_under_way() {
    let event = |category: &str, name: &str, thread: u32, start_us: u32, duration_us: u32, id: usize| {
        serde_json::json!({
            "ph": "X", "cat": category, "name": name, "tid": thread, "ts": start_us, "dur": duration_us,
            "args": {
                "correlation": id, "Collective name": "allreduce", "In msg nelems": 8, "Out msg nelems": 8,
                "dtype": "Float", "Group size": 2, "Process Group Name": "0", "Process Group Ranks": "[0, 1]",
            },
        })
    };
    let mut events = vec![event("user_annotation", "ProfilerStep#1", 1, 0, 1000, 0)];
    // Each call's thread, launch and start. The last one is launched when all others have ended.
    for (id, (thread, launch_us, start_us)) in
        [(1, 10, 20), (1, 30, 120), (2, 150, 220), (2, 160, 320), (1, 170, 420), (2, 600, 610)]
            .into_iter()
            .enumerate()
    {
        events.push(event("cuda_runtime", "cudaLaunchKernel", thread, launch_us, 1, id));
        events.push(event("kernel", "ncclDevKernel_Generic", 7, start_us, 100, id));
    }
    let trace = serde_json::json!({"distributedInfo": {"rank": 0, "world_size": 2}, "traceEvents": events});
    let steps = read(&trace.to_string()).unwrap().steps;
    assert_eq!(Vec::from_iter(steps[0].calls.iter().map(|call| call.thread_changes)), [0, 2, 0, 0, 0, 0]);
}
