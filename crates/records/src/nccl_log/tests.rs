use collbench_core::collective::{Collective, DataType};

use crate::{Fact, Operation, Record, inspector, ranks};

fn read(bytes: &[u8]) -> Vec<Record> {
    let mut records = super::read("job.log".as_ref(), &mut &*bytes);
    ranks::link(&mut records);
    records
}

/// Four ranks on two hosts, in a world and in pairs split from it, each with a call in both.
fn lines(rank: u32) -> Vec<String> {
    let (pair, position) = (rank % 2, rank / 2);
    let messages = [
        "NCCL version 2.27.3+cuda12.9".into(),
        "NCCL_IB_HCA set by environment to mlx5_0".into(),
        format!("comm 0xa rank {rank} nRanks 4 nNodes 2 localRanks 2 localRank {pair} MNNVL 0"),
        format!("ncclCommInitRankConfig comm 0xa rank {rank} nranks 4 cudaDev {pair} busId 1 commId 0x77 - Init COMPLETE"),
        format!("ncclCommSplit comm 0xb rank {position} nranks 2 cudaDev {pair} parent 0xa splitCount 1 color {pair} key 0 - Init COMPLETE"),
        "AllGather: opCount 7e sendbuff 0x1 recvbuff 0x2 count 100 datatype 9 op 0 root 0 comm 0xa [nranks=4] stream 0x5".into(),
        format!("Send: opCount 0 sendbuff 0x1 recvbuff (nil) count 3 datatype 7 op 0 root {} comm 0xb [nranks=2] stream 0x5", 1 - position),
    ];
    messages
        .map(|message: String| format!("gpu-0{position}.x:4{pair}:58 [{pair}] NCCL INFO {message}"))
        .into()
}

/// The ranks' lines in turns, each as `save` has it.
fn log(save: impl Fn(u32, &str) -> String) -> String {
    let turns = (0..lines(0).len()).flat_map(|at| (0..4).map(move |rank| (rank, at)));
    turns.map(|(rank, at)| save(rank, &lines(rank)[at])).collect()
}

#[test]
fn a_shared_file_gives_each_process_its_rank_groups_and_calls() {
    let records = read(log(|_, line| format!("{line}\n")).as_bytes());
    assert_eq!(
        Vec::from_iter(records.iter().map(|it| (it.rank, it.world))),
        [0, 1, 2, 3].map(|it| (Some(it), Some(4)))
    );
    let record = &records[3];
    assert_eq!((record.host.as_deref(), record.nccl_version.as_deref()), (Some("gpu-01.x"), Some("2.27.3")));
    let groups = record.groups.iter().map(|it| (it.name.as_str(), it.members.to_vec(), it.nodes));
    assert_eq!(Vec::from_iter(groups), [("0x77", vec![0, 1, 2, 3], Some(2)), ("0x77/1.1", vec![1, 3], None)]);
    let calls = record.calls.iter().map(|it| (it.operation, it.dtype, it.bytes, it.sequence));
    let expected = [
        (Operation::Collective(Collective::AllGather), Some(DataType::Bf16), Some(800), Some(1)),
        (Operation::Send(Some(1)), Some(DataType::F32), Some(12), None),
    ];
    assert_eq!(Vec::from_iter(calls), expected);
}

#[test]
fn launchers_prefixes_joined_lines_and_other_encodings_change_nothing() {
    let plain = read(log(|_, line| format!("{line}\n")).as_bytes());
    let ways: [fn(u32, &str) -> String; 7] = [
        |rank, line| format!(" {rank}: {line}\r\n"),
        |rank, line| format!("[default{rank}]:{line}\n"),
        |rank, line| format!("[1,{rank}]<stdout>:{line}\n"),
        |_, line| format!("\x1b[36m(Worker pid=9, ip=10.0.0.1)\x1b[0m \x1b[32m{line}\x1b[0m\n"),
        |_, line| format!("2027-01-02T09:06:27.123Z stdout F [2027-01-02 09:06:27] {line}\n"),
        |_, line| format!("\r 10%|█ | 1/10 [00:01<00:09, 1it/s]{line}\n"),
        |rank, line| format!("{line}{}", if rank % 2 == 0 { " " } else { "\n" }),
    ];
    for way in ways {
        assert_eq!(read(log(way).as_bytes()), plain, "{}", way(0, "LINE"));
    }
    let text = format!("\u{feff}{}", log(|_, line| format!("{line}\r\n")));
    assert_eq!(read(&Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes))), plain);
}

#[test]
fn a_cut_or_garbled_call_is_named_and_leaves_the_others_without_numbers() {
    let whole = log(|_, line| format!("{line}\n"));
    let records = read(&whole.as_bytes()[..whole.len() - 30]);
    assert!(records[3].is_cut_off && records[3].calls.len() == 1);
    assert_eq!(records[0].setup.as_ref().unwrap().garbled, [28]);
    assert!(records.iter().flat_map(|record| &record.calls).all(|call| call.sequence.is_none()));
}

#[test]
fn groups_that_only_have_the_same_size_give_no_rank() {
    let line = |pid: u32| {
        format!(
            "a:{pid}:1 [0] NCCL INFO comm 0xa rank {} nranks 2 cudaDev 0 commId 0x{} - Init COMPLETE\n",
            pid % 2,
            1 + pid / 2
        )
    };
    assert!(read(String::from_iter((0..4).map(line)).as_bytes()).iter().all(|record| record.rank.is_none()));
}

#[test]
fn a_restart_is_another_run_even_with_the_same_process_numbers() {
    let run = log(|_, line| {
        format!("{}\n", line.replace("NCCL version 2.27.3+cuda12.9", "cudaDriverVersion 12040"))
    });
    let shorter =
        String::from_iter(run.lines().filter(|line| !line.contains("Send")).map(|line| format!("{line}\n")));
    for pid in [":4", ":5"] {
        let earlier = shorter.replace("0x77", "0x66").replace(".x:4", &format!(".x{pid}"));
        let records = read((earlier + &run).as_bytes());
        let mut seen = Vec::from_iter(records.iter().map(|it| (it.is_of_other_run, it.rank, it.calls.len())));
        seen.sort();
        let expected = [(false, 2), (true, 1)]
            .map(|(is_other, calls)| [0, 1, 2, 3].map(|rank| (is_other, Some(rank), calls)));
        assert_eq!(seen, expected.concat(), "{pid}");
    }
}

#[test]
fn other_files_are_no_logs_and_a_warning_has_its_time() {
    assert_eq!(read(b"step 1, nccl is fine\n"), []);
    assert_eq!(read(b"PK\0\0a:1:1 [0] NCCL INFO Using network Socket\n"), []);
    let text = "a:1:1 [0] NCCL INFO Using network Socket\n\n[2027-01-02 09:06:27.5] a:1:2 [0] misc/x.cc:190 (f) NCCL WARN Oh No\n";
    let setup = read(text.as_bytes())[0].setup.clone().unwrap();
    let warning = &setup.warnings[0];
    assert_eq!(
        (warning.line, warning.time.as_deref(), &*warning.text),
        (3, Some("2027-01-02 09:06:27.5"), "Oh No")
    );
    assert!(setup.has(Fact::Sockets));
}

fn inspected(text: &str) -> Vec<Record> {
    assert!(inspector::recognises(text.as_bytes()));
    let mut records = inspector::read("a.log".as_ref(), &mut text.as_bytes());
    ranks::link(&mut records);
    records
}

fn header(pid: u32, rank: u32) -> String {
    format!(
        r#""header":{{"id":"0x7f","comm_name":"unknown","rank":{rank},"n_ranks":2,"nnodes":1}},"metadata":{{"inspector_output_format_version":"v4.0","hostname":"a","pid":{pid}}}"#
    )
}

const GATHER: &str = r#""coll_perf":{"coll":"AllGather","coll_sn":7,"coll_msg_size_bytes":64,"coll_exec_time_us":12,"coll_timing_source":"kernel_gpu"}"#;
const SEND: &str = r#""p2p_perf":{"p2p":"Send","p2p_sn":1,"p2p_peer":0,"p2p_msg_size_bytes":8,"p2p_exec_time_us":3,"p2p_timing_source":"kernel_cpu"}"#;

#[test]
fn inspector_gives_the_larger_buffer_and_only_the_gpus_times() {
    let with_headers =
        |pid| format!("{{{},{GATHER}}}\n{{{1},{GATHER}}}\n{{{1},{SEND}}}\n", header(1, 0), header(pid, 1));
    let records = inspected(&with_headers(2));
    let calls = records[1].calls.iter().map(|it| (it.operation, it.bytes, it.sequence, it.duration_us));
    let expected = [
        (Operation::Collective(Collective::AllGather), Some(128), Some(7), Some(12.0)),
        (Operation::Send(Some(0)), Some(8), None, None),
    ];
    assert_eq!(Vec::from_iter(calls), expected);
    assert_eq!((records[1].rank, &*records[1].groups[0].members), (Some(1), &[0, 1][..]));
    // One process with two GPUs, and the later format, in which a header holds for the lines after it.
    let of_one_process = records.iter().map(|record| Record { pid: Some(1), ..record.clone() });
    assert_eq!(inspected(&with_headers(1)), Vec::from_iter(of_one_process));
    let later = format!(
        "{{{},\"dump_stats\":{{}}}}\n{{{GATHER}}}\n{{{}}}\n{{{GATHER}}}\n\n{{{SEND}}}\n",
        header(1, 0),
        header(2, 1)
    );
    assert_eq!(inspected(&later), records);

    let damaged = inspected(&format!("{}oops\n{{\"coll_perf\":{{\"co", with_headers(2)));
    assert_eq!((damaged[0].bad_events, damaged[1].is_cut_off, damaged[1].calls.len()), (1, true, 2));
}
