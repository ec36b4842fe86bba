//! Logs in each layout, with made-up figures.

mod folders;
mod formats;

use collbench_core::collective::{Collective, Placement};

use crate::saved_tests::{open_as, utf16};
use crate::{Engine, Launch, Row, Run, Split, Status, Used};

const RECENT: &str = "\
# nccl-tests version 2.19.6 nccl-headers=22803 nccl-library=23007
# Collective test starting: all_reduce_perf
# nThread 1 nGpus 1 minBytes 1024 maxBytes 1000000 step: 2(factor) warmup iters: 1 iters: 20 agg iters: 2 validation: 1 graph: 5
#
# Using devices
#  Rank  0 Group  0 Pid   4100 on      7a9e1 device  0 [0000:18:00] NVIDIA H100 80GB HBM3
#  Rank  1 Group  0 Pid   4101 on      7a9e1 device  1 [0000:2a:00] NVIDIA H100 80GB HBM3
#  Rank  2 Group  0 Pid   4100 on      node2 device  0 [0000:18:00] NVIDIA H100 80GB HBM3
#  Rank  3 Group  0 Pid   4101 on      node2 device  1 [0000:2a:00] NVIDIA H100 80GB HBM3
#
#                                                              out-of-place                       in-place
#       size         count      type   redop    root     time   algbw   busbw  #wrong     time   algbw   busbw  #wrong
#        (B)    (elements)                               (us)  (GB/s)  (GB/s)             (us)  (GB/s)  (GB/s)
           0             0     float     sum      -1     0.20    0.00    0.00       0     0.20    0.00    0.00       0
        1000           250     float     sum      -1    10.00    0.10    0.15       0    20.00    0.05    0.08       0
     1000000        250000     float     sum      -1    40.00   25.00   37.50       0    50.00   20.00   30.00       0
# Out of bounds values : 0 OK
# Avg bus bandwidth    : 11.2
";
const TIMES: [f64; 4] = [10.0, 20.0, 40.0, 50.0];

fn open(text: &str) -> Run {
    open_as("job.out", text).unwrap()
}

fn refusal(text: &str) -> String {
    open_as("job.out", text).unwrap_err().to_string()
}

fn times(run: &Run) -> Vec<f64> {
    run.rows.iter().filter_map(|row| Some(row.timing?.median_us)).collect()
}

fn spelled(run: &Run) -> String {
    format!("{:?} {:?}", run.rows, run.warnings)
}

fn prefixed(text: &str, prefix: impl Fn(usize) -> String) -> String {
    text.lines().enumerate().map(|(number, line)| format!("{}{line}\n", prefix(number))).collect()
}

/// A test from before logs named their collective, on 4 ranks.
fn unnamed(columns: &str, row: &str) -> String {
    let ranks: String = (0..4)
        .map(|rank| format!("#   Rank  {rank} Pid 7 on box device  {rank} [0x0{rank}] V100\n"))
        .collect();
    format!(
        "# nThread 1 nGpus 4 iters: 20 validation: 1\n{ranks}# {columns}\n{row}\n# Out of bounds values : 0 OK\n"
    )
}

#[test]
fn a_log_gives_what_it_says_and_no_more() {
    let run = open(RECENT);
    assert_eq!((times(&run), &run.warnings), (TIMES.into(), &vec![]));
    let Row { cell, used, timing, wrong, shared_gpu, .. } = &run.rows[3];
    assert_eq!((cell.number, cell.engine, cell.collective), (3, Engine::Nccl, Collective::AllReduce));
    assert_eq!((cell.ranks, cell.nodes, cell.bytes, cell.count), (4, 2, 1_000_000, 250_000));
    assert_eq!((cell.placement, cell.launch, cell.aggregate), (Placement::In, Launch::Graph, 2));
    assert_eq!((cell.algorithm.is_auto(), cell.protocol, cell.channels), (true, None, None));
    assert_eq!((cell.nccl_version.as_deref(), *wrong, *shared_gpu), (Some("2.30.7"), Some(0), false));
    assert_eq!((used, timing.unwrap().samples, timing.unwrap().interval_us()), (&Used::default(), 0, None));
    assert_eq!(run.info.hosts, ["7a9e1", "node2"]);
    assert_eq!((run.info.devices[2].node, run.info.devices[2].name.as_str()), (1, "NVIDIA H100 80GB HBM3"));
    assert!(open(&RECENT.replace("       0\n", "     N/A\n")).rows[3].wrong.is_none());
}

#[test]
fn prefixes_and_encodings_change_nothing() {
    let expected = spelled(&open(RECENT));
    let fixed =
        ["[1,0]<stdout>:", " 0: ", "[0] ", "node2: ", "[default0]:", "> ", "launcher-1  | ", "\x1b[0;32m"];
    let mut texts = Vec::from(fixed.map(|prefix| prefixed(RECENT, |_| prefix.into())));
    texts.push(prefixed(RECENT, |line| format!("2025-01-02T03:04:{line:02}.5Z [pod/a] ")));
    texts.push(prefixed(RECENT, |line| format!("[ {line}.25] ")));
    texts.extend(["\r\n", "\r", "  \n\n"].map(|end| RECENT.replace('\n', end)));
    texts.extend([RECENT.to_uppercase(), RECENT.replace("  ", "\t"), format!("\u{feff}{RECENT}")]);
    for text in texts {
        assert_eq!(spelled(&open(&text)).to_lowercase(), expected.to_lowercase(), "{text}");
    }
    assert_eq!(spelled(&open_as("job.out", utf16(RECENT)).unwrap()), expected);
}

#[test]
fn rows_that_debug_lines_cut_are_joined() {
    let debug = "7a9e1:41:43 [0] NCCL INFO Channel 00 : 0 1 2 3\n";
    let cut = RECENT
        .replace("-1    10.00", &format!("-1{debug}{debug}    10.00"))
        .replace("0    20.00", &format!("0{debug}ucx: retry 3 of 5\n    20.00"))
        .replace("-1    40.00", "-1\n[2025-01-02 03:04:05] node2:9:9 [1] ib.cc:8 NCCL WARN slow\n    40.00");
    let tagged = prefixed(RECENT, |_| "[1,0]<stdout>:".into())
        .replace("-1    10.00", &format!("-1[1,1]<stdout>:{debug}[1,0]<stdout>:    10.00"))
        .replace("0    50.00", "0[1,0]<stdout>:    50.00");
    let stamped = cut.replace(debug, &format!("[2026-02-11 04:00:03.25] {debug}"));
    for text in [cut, tagged, stamped] {
        assert_eq!(spelled(&open(&text)), spelled(&open(RECENT)), "{text}");
    }
}

#[test]
fn jobs_that_write_at_once_stay_apart() {
    let other = RECENT.replace("all_reduce", "sendrecv").replace("37.50", "25.00").replace("30.00", "20.00");
    let other = other.replace("0.15", "0.10").replace("0.08", "0.05");
    let both: String = RECENT.lines().zip(other.lines()).map(|(a, b)| format!("0: {a}\n1: {b}\n")).collect();
    let run = open(&both);
    assert_eq!((times(&run), &run.warnings), ([TIMES, TIMES].concat(), &vec![]));
    assert_eq!(
        (run.rows[3].cell.collective, run.rows[4].cell.collective),
        (Collective::AllReduce, Collective::SendRecv)
    );
}

#[test]
fn settings_come_from_debug_lines() {
    let with = |settings: &[(&str, &str)]| {
        let line = |(name, value): &(&str, &str)| {
            format!("node2:1:2 [0] NCCL INFO {name} set by environment to {value}\n")
        };
        RECENT.replace("# Using devices\n", &settings.iter().map(line).collect::<String>())
    };
    let forced = [
        ("NCCL_ALGO", "NVLSTree"),
        ("NCCL_PROTO", "Simple"),
        ("NCCL_MIN_NCHANNELS", "8."),
        ("NCCL_MAX_NCHANNELS", "8."),
    ];
    let run = open(&(with(&forced) + &with(&[("NCCL_ALGO", "^Tree"), ("NCCL_MAX_NCHANNELS", "8.")])));
    let asked = |row: &Row| row.cell.axes()[3..6].join(" ");
    assert_eq!([asked(&run.rows[0]), asked(&run.rows[4])], ["nvls-tree simple 8", "auto auto auto"]);
    assert_eq!(
        (&run.rows[0].used, run.rows[4].note.as_str()),
        (&Used::default(), "NCCL_ALGO=^Tree; NCCL_MAX_NCHANNELS=8")
    );
    assert!(run.warnings.is_empty());
    assert!(open(&RECENT.repeat(2)).warnings[0].contains("4 rows are taken as repeats"));
}

#[test]
fn debug_lines_give_nccls_own_node_count() {
    let nodes = |ranks: u32| {
        let line =
            format!("node2:1:2 [0] NCCL INFO comm 0x4 rank 2 nRanks {ranks} nNodes 1 localRanks 4 MNNVL 1\n");
        open(&RECENT.replace("# Using devices\n", &line)).rows[0].used.nccl_nodes
    };
    assert_eq!([nodes(4), nodes(2)], [Some(1), None]);
}

#[test]
fn older_layouts_are_known_by_their_figures() {
    let halves = "time algbw busbw error time algbw busbw error";
    for (columns, row, collective) in [
        (
            "size count type redop",
            "1000000 250000 float sum 40.00 25.00 37.50 2e-07 40.00 25.00 37.50 2e-07",
            "allreduce",
        ),
        (
            "size count type redop",
            "1000000 62500 float sum 40.00 18.75 18.75 2e-07 40.00 18.75 18.75 2e-07",
            "reducescatter",
        ),
        (
            "size count type",
            "1000000 62500 float 40.00 25.00 18.75 0e+00 40.00 25.00 18.75 0e+00",
            "allgather",
        ),
        (
            "size count type root",
            "1000000 250000 float 0 40.00 25.00 25.00 0e+00 40.00 25.00 25.00 0e+00",
            "broadcast",
        ),
        (
            "size count type redop root",
            "1000000 250000 float max 2 40.00 25.00 25.00 0e+00 40.00 25.00 25.00 0e+00",
            "reduce",
        ),
        ("size count type", "1000000 250000 float 40.00 25.00 25.00 0e+00 40.00 25.00 25.00 N/A", "sendrecv"),
        (
            "bytes N type op",
            "1000000 1000000 char sum 0.040 25.00 37.50 0e+00 0.040 25.00 37.50 0e+00",
            "allreduce",
        ),
    ] {
        let run = open(&unnamed(&format!("{columns} {halves}"), row));
        assert_eq!((run.rows[0].cell.collective.name(), times(&run)), (collective, vec![40.0; 2]), "{row}");
        assert_eq!((run.rows[0].wrong, &run.rows[0].cell.nccl_version), (Some(0), &None));
    }
}

#[test]
fn a_collective_is_never_guessed() {
    let columns = "size count type redop root time algbw busbw #wrong time algbw busbw #wrong";
    let text = unnamed(columns, "1000000 62500 float none -1 40.00 25.00 18.75 N/A 40.00 25.00 18.75 N/A");
    assert!(refusal(&text).contains("could be allgather or alltoall or alltoallv"));
    assert!(open_as("all_reduce.log", &text).is_err());
    assert_eq!(open_as("h100-all_gather.log", &text).unwrap().rows[0].cell.collective, Collective::AllGather);
    assert_eq!(
        open(&format!("+ srun build/alltoall_perf -g 4\n{text}")).rows[0].cell.collective,
        Collective::AllToAll
    );
}

#[test]
fn added_columns_are_followed() {
    let half = "time algbw busbw #wrong i_min i_max i_p99 i_cv%";
    let row = "1000000 250000 float sum -1 40.00 25.00 37.50 0 1 2 3 4 50.00 20.00 30.00 0 1 2 3 4 2025-01-02 03:04:05";
    assert_eq!(
        times(&open(&unnamed(&format!("size count type redop root {half} {half} timestamp"), row))),
        [40.0, 50.0]
    );

    let columns = "in-place\n# size count type redop root time algbw busbw #wrong algo proto nchannels";
    let text = unnamed(columns, "1000000 250000 float sum -1 40.00 25.00 37.50 0 RING SIMPLE 32");
    let run = open(&text.replace(
        "# in-place",
        "rccl-tests: Version develop:abc\nRCCL version : 2.27.7-develop:def\n# in-place",
    ));
    let [Row { cell, used, .. }] = &run.rows[..] else { panic!("{:?}", run.rows) };
    assert_eq!((cell.placement, cell.nccl_version.as_deref()), (Placement::In, Some("rccl-2.27.7")));
    assert_eq!((used.algorithm.clone(), used.channels, cell.channels), (Some("ring".into()), Some(32), None));
}

#[test]
fn groups_shared_gpus_and_our_own_engine_are_recognised() {
    let split = open(
        &RECENT
            .replace("2 Group  0", "2 Group  1")
            .replace("3 Group  0", "3 Group  1")
            .replace("37.50", "25.00")
            .replace("30.00", "20.00"),
    );
    assert_eq!((split.rows[0].cell.ranks, split.rows[0].cell.nodes), (2, 1));
    assert!(open(&RECENT.replace("device  1 [0000:2a", "device  0 [0000:18")).info.shared_gpu);
    let ours =
        open(&RECENT.replace("nccl-tests version 2.19.6", "collbench 0.1.0 engine=native backend=cpu"));
    assert_eq!((ours.rows[0].cell.engine, &ours.rows[0].cell.nccl_version), (Engine::Native, &None));
}

#[test]
fn faults_become_rows_without_times() {
    let statuses = |run: &Run| Vec::from_iter(run.rows.iter().map(|row| row.status));
    let wrong = open(&RECENT.replace("30.00       0", "30.00  1.2e+06"));
    assert_eq!(
        (wrong.rows[3].status, wrong.rows[3].wrong, times(&wrong).len()),
        (Status::Wrong, Some(1_200_000), 3)
    );

    let start = &RECENT[..RECENT.find("    50.00").unwrap()];
    let failed = open(&format!(
        "{start}node2: Test NCCL failure common.cu:9 'remote error'\n .. node2 pid 9: Test failure common.cu:1\n"
    ));
    assert_eq!(statuses(&failed), [Status::Ok, Status::Ok, Status::Ok, Status::Failed]);
    assert_eq!(failed.rows[3].note, "node2: Test NCCL failure common.cu:9 'remote error'");
    assert_eq!(
        open(&format!("{start}\nnode2: Test timeout (9s) common.cu:9\n")).rows[3].status,
        Status::Timeout
    );

    let columns = "size count type redop time algbw busbw error time algbw busbw error";
    let old = unnamed(columns, "1000000 250000 float sum 40.00 25.00 37.50 0e+00 40.00 25.00 37.50 3e+00");
    assert_eq!(statuses(&open(&old.replace("0 OK", "1 FAILED"))), [Status::Ok, Status::Wrong]);
}

#[test]
fn what_cannot_be_trusted_is_left_out_aloud() {
    let garbled = open(&RECENT.replace("10.00    0.10", "1.00    0.10"));
    assert_eq!(times(&garbled), TIMES[2..]);
    assert!(garbled.missing[0].contains("line 15: this row's size, time and bandwidth disagree"));
    let killed = open(&RECENT[..RECENT.find("0.00   20.00").unwrap()]);
    assert_eq!((times(&killed), killed.rows[3].status), (TIMES[..3].into(), Status::Failed));

    let without =
        |part: &str| RECENT.lines().filter(|line| !line.contains(part)).collect::<Vec<_>>().join("\n");
    let unstarted = format!(
        "{}node2: Test CUDA failure util.cu:7 'no device'",
        &RECENT[..RECENT.find("#  Rank").unwrap()]
    );
    for (text, cause) in [
        (RECENT.replace("   time", "cputime"), "-C 1"),
        (RECENT.replace("all_reduce", "hypercube"), "no collective like `hypercube_perf`"),
        (
            without("Rank")
                .replace("all_reduce", "sendrecv")
                .replace("37.50", "25.00")
                .replace("30.00", "20.00")
                .replace("0.15", "0.10")
                .replace("0.08", "0.05"),
            "lacks the `# Rank` lines",
        ),
        (without("Rank  3"), "not those of allreduce on the 3 ranks"),
    ] {
        assert!(refusal(&text).contains(cause), "{}", refusal(&text));
    }
    assert!(
        open(&unstarted).missing[0].ends_with("first result: node2: Test CUDA failure util.cu:7 'no device'")
    );
    let after_failure = open(&format!("{unstarted}\n{RECENT}"));
    assert_eq!((times(&after_failure), after_failure.missing.len()), (TIMES.into(), 1));
}

#[test]
fn each_set_of_hosts_is_a_group() {
    let on = |first: &str, second: &str| RECENT.replace("7a9e1", first).replace("node2", second);
    let groups = |texts: &[String]| {
        let rows = open(&texts.concat()).rows;
        Vec::from_iter(
            rows.iter().step_by(4).map(|row| (row.cell.split, row.cell.group, row.location.nodes.join(" "))),
        )
    };
    assert_eq!(
        groups(&[on("b", "a"), on("c", "d"), on("a", "b"), on("a", "a")]),
        [(Split::Pairs, 0, "a b"), (Split::Pairs, 1, "c d"), (Split::Pairs, 0, "a b"), (Split::None, 2, "a")]
            .map(|(split, group, hosts)| (split, group, hosts.to_owned()))
    );
    assert_eq!(groups(&[on("a", "a"), on("b", "b")])[1], (Split::Node, 1, "b".into()));
}

#[test]
fn a_test_that_stops_anywhere_is_failed_there() {
    let whole = RECENT.replace("minBytes 1024", "minBytes 1").replace("2(factor)", "1000(factor)");
    let last_row_end = whole.find("\n# Out of bounds").unwrap();
    for ending in ["", "\nnode2: Test NCCL failure common.cu:9 'remote error'\n"] {
        for end in whole.find("#\n#      ").unwrap()..last_row_end - 1 {
            let text = format!("{}{ending}", &whole[..end]);
            let run = open(&text);
            let (last, timed) = run.rows.split_last().unwrap();
            assert_eq!((last.status, times(&run)), (Status::Failed, TIMES[..timed.len()].into()), "{text}");
            assert_eq!(last.cell.placement, [Placement::Out, Placement::In][timed.len() % 2], "{text}");
            assert!(run.missing.concat().contains("all_reduce_perf on 7a9e1, node2 failed"), "{text}");
        }
    }
    assert_eq!(open(&whole[..last_row_end]).missing, [""; 0]);
    let less_memory = whole.replace("maxBytes 1000000", "maxBytes 1000000000");
    let less_memory =
        less_memory.replace("#\n#      ", "# Reducing maxBytes to 2000000 due to memory\n#      ");
    assert_eq!(open(&less_memory[..less_memory.find("# Out of").unwrap()]).missing, [""; 0]);
}

#[test]
fn a_failure_belongs_to_the_test_on_its_host() {
    let started = &RECENT[..RECENT.find("#\n#      ").unwrap()];
    let other = started.replace("7a9e1", "c").replace("node2", "d");
    let error = "node2: Test NCCL failure a.cu:1 'x'\n .. node2 pid 9: Test failure a.cu:2\n";
    let run = open(&format!("{started}{other}{error}"));
    assert_eq!(
        Vec::from_iter(run.rows.iter().map(|row| row.note.as_str())),
        ["node2: Test NCCL failure a.cu:1 'x'", "its output ends, with no error message"]
    );
    for text in [format!("{RECENT}{error}"), format!("{error}{RECENT}")] {
        assert_eq!((times(&open(&text)), open(&text).missing.len()), (TIMES.into(), 1), "{text}");
    }
}

#[test]
fn a_launcher_tells_of_a_test_that_died_without_a_word() {
    let started = &RECENT[..RECENT.find("#\n#      ").unwrap()];
    for error in [
        "srun: error: node2: task 1: Segmentation fault",
        "*** STEP 7.0 ON node2 CANCELLED AT 2025-01-02T03:04:05 DUE TO TIME LIMIT ***",
        "mpirun noticed that process rank 2 with PID 0 on node node2 exited on signal 9 (Killed).",
    ] {
        assert_eq!(open(&format!("{started}{error}\n")).rows[0].note, format!("node2: {error}"));
        assert!(open(&format!("{error}\n")).missing[0].ends_with(error));
    }
}

#[test]
fn lines_out_of_place_make_up_no_dead_test() {
    let rank = RECENT.lines().find(|line| line.contains("Rank  3")).unwrap().to_owned() + "\n";
    let late = RECENT.replace(&rank, "").replace("           0             0", &format!("{rank}0 0"));
    assert_eq!(spelled(&open(&late)), spelled(&open(RECENT)));

    let run = open(&format!("{}{RECENT}", &RECENT[..RECENT.find("    40.00").unwrap()]));
    assert_eq!((times(&run), run.missing.len()), ([&TIMES[..2], &TIMES].concat(), 1));
    assert_eq!((run.rows[2].status, run.rows[2].cell.bytes), (Status::Failed, 1_000_000));
}

#[test]
fn a_failed_check_is_never_passed_over() {
    let wrong = |name: &str| {
        let run = Run::open(format!("../../tests/data/faults/{name}.log").as_ref()).unwrap();
        let wrong = run.rows.iter().filter(|row| row.status == Status::Wrong);
        (run.rows.len(), Vec::from_iter(wrong.map(|row| row.cell.bytes >> 20)), run.warnings.len())
    };
    assert_eq!(wrong("asterisk-a"), (14, vec![16], 0));
    assert_eq!(wrong("old-footer-a"), (8, vec![4, 4, 16, 16], 0));
    assert!(open(&RECENT.replace("0 OK", "2 FAILED")).missing[0].contains("its footer says FAILED"));
}

#[test]
fn a_row_under_no_header_is_missing_unless_it_is_a_copy() {
    let last_row = RECENT.lines().find(|line| line.contains("37.50")).unwrap();
    assert_eq!(open(&format!("{RECENT}best: {last_row}\n")).missing, [""; 0]);
    let run = open(&format!("{RECENT}{}\n", last_row.replace("40.00", "40.01")));
    assert!(run.missing[0].contains("line 19: this row is under no header"));
}

#[test]
fn a_row_with_a_damaged_start_gets_a_warning() {
    let with = |start: &str| open(&RECENT.replace("1000           250     float", start));
    for start in ["1,000 250 float", "1000 25O float", "1000250 float", "float", "1000 250 flaot"] {
        let run = with(start);
        assert_eq!(times(&run), TIMES[2..], "{start}");
        assert!(run.warnings.concat().contains("line 15: "), "{start}: {:?}", run.warnings);
    }
    for start in ["# 1000 250 float", "#1000 250 float"] {
        assert_eq!((times(&with(start)), with(start).warnings), (TIMES[2..].into(), vec![]), "{start}");
    }
}

#[test]
fn damage_never_panics_or_changes_a_large_time() {
    let mut random = fastrand::Rng::with_seed(1);
    let pieces =
        ["", " ", "\n", "#", "9", "-", "e", "é", "]<std", "[", ": Test ", " [0] NCCL INFO ", "\x1b["];
    for _ in 0..3000 {
        let mut text = RECENT.to_owned();
        let at = random.usize(..text.len() - 3);
        text.replace_range(at..at + random.usize(..3), pieces[random.usize(..pieces.len())]);
        let Ok(Some(log)) = super::read("job.out".as_ref(), &text) else { continue };
        for row in log.rows.iter().filter(|row| row.cell.bytes == 1_000_000) {
            let is_true =
                |time_us: f64| TIMES[2..].iter().any(|expected| (time_us / expected - 1.0).abs() < 0.025);
            assert!(row.timing.is_none_or(|timing| is_true(timing.median_us)), "{text}");
        }
    }
}

#[test]
#[ignore = "needs COLLBENCH_CORPUS"]
fn corpus_logs_give_their_own_average() {
    let corpus =
        std::path::PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set"));
    for (ranks, rows, average_gb_s) in [(4, 50, 45.2241), (8, 20, 40.2775)] {
        let run = Run::open(&corpus.join(format!("nccl-tests/all_reduce-{ranks}ranks-v2.19.6.txt"))).unwrap();
        assert_eq!((run.rows.len(), run.rows[0].cell.ranks, run.warnings.len()), (rows, ranks, 0));
        assert!(run.info.shared_gpu && run.info.versions["nccl"] == "2.32.7");
        let total: f64 = run.rows.iter().map(|row| row.bus_bandwidth().unwrap() / 1e9).sum();
        assert!((total / rows as f64 - average_gb_s).abs() < 0.001, "{total}");
    }
}

#[test]
fn a_test_that_died_before_its_banner_is_missing_between_good_ones() {
    let missing = |line: &str| {
        let run = open(&format!("{RECENT}{line}\n{RECENT}"));
        assert_eq!(times(&run), [TIMES, TIMES].concat(), "{line}");
        run.missing
    };
    for error in [
        "Segmentation fault (core dumped)",
        "Killed",
        "run.sh: line 4: 1234 Killed   ./all_reduce_perf -b 1M",
        "run.sh: line 4: mpirun: command not found",
        "ssh: connect to host b port 22: No route to host",
        "ORTE was unable to reliably start one or more daemons.",
        "srun: error: Unable to create step for job 12: Requested node configuration is not available",
        "./all_reduce_perf: error while loading shared libraries: libnccl.so.2: cannot open shared object file",
    ] {
        let expected = format!("line 19: the test failed before its first result: {error}");
        assert!(matches!(&missing(error)[..], [only] if only.ends_with(&expected)), "{:?}", missing(error));
    }
    for remark in [
        "srun: error: WARNING: ignoring --mpi",
        "run.sh: line 2: module: command not found",
        "run.sh: line 9: 77 Killed   nvidia-smi dmon",
        "node2:1:2 [0] NCCL INFO NET/Plugin: /opt/nccl_perf/libnccl-net.so: No such file or directory",
    ] {
        assert_eq!(missing(remark), [""; 0]);
    }
}

#[test]
fn an_announced_size_without_a_row_is_missing() {
    let missing = |most: &str, step: &str| {
        let sizes = format!("minBytes 1000 maxBytes {most} step: {step}");
        open(&RECENT.replace("minBytes 1024 maxBytes 1000000 step: 2(factor)", &sizes)).missing.concat()
    };
    assert_eq!([missing("9000000", "1000(factor)"), missing("1000020", "999020(bytes)")], [""; 2]);
    for (most, step, bytes) in [("1000000", "10(factor)", 10_000), ("2000000", "999000(bytes)", 1_999_000)] {
        let expected = format!(
            "announced a size of {}, and has no row for it",
            collbench_core::collective::size::format(bytes)
        );
        assert!(missing(most, step).ends_with(&expected), "{}", missing(most, step));
    }
}

#[test]
fn a_log_that_lacks_its_first_rows_says_which() {
    let run = open(&String::from_iter(
        RECENT.split_inclusive('\n').filter(|line| !line.contains("0.20") && !line.contains("0.15")),
    ));
    assert_eq!((times(&run), run.missing.len()), (TIMES[2..].into(), 0));
    let expected =
        "line 1: all_reduce_perf on 7a9e1, node2 announced sizes from 1 KiB, and its rows start at";
    assert!(matches!(&run.warnings[..], [only] if only.contains(expected)), "{:?}", run.warnings);
    assert_eq!((run.absent_sizes[0].bytes.clone(), run.left_out().count()), (1024..1_000_000, 1));
}
