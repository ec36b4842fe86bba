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
