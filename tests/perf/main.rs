//! `collbench perf` as scripts written for nccl-tests run it. Tests with `gpu` in their name need one.

#[path = "../peers/address.rs"]
mod address;
mod parsers;
#[path = "../peers/stand_in.rs"]
mod stand_in;

use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use address::free_address;
use serde_json::Value;
use stand_in::stand_in_nccl;

struct Perf {
    code: i32,
    stdout: String,
    stderr: String,
}

fn binary() -> PathBuf {
    // On a machine with a GPU and no Rust, the binary is not where it was built.
    std::env::var_os("COLLBENCH_BINARY").map_or(env!("CARGO_BIN_EXE_collbench").into(), PathBuf::from)
}

fn start(program: &Path, arguments: &str, environment: &[(&str, &str)]) -> Child {
    let mut command = Command::new(program);
    command.args(arguments.split_whitespace()).envs(environment.iter().copied());
    command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

fn finish(child: Child) -> Perf {
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Perf { code: output.status.code().unwrap(), stdout, stderr }
}

fn perf(arguments: &str, environment: &[(&str, &str)]) -> Perf {
    finish(start(&binary(), &format!("perf {arguments}"), environment))
}

fn engines() -> [String; 2] {
    ["--backend cpu".into(), format!("--nccl-lib {}", stand_in_nccl(23207))]
}

impl Perf {
    /// Some fields of each row, joined by spaces, once the test has passed.
    fn fields(&self, which: &[usize]) -> Vec<String> {
        assert_eq!(self.code, 0, "{}{}", self.stdout, self.stderr);
        let pick = |row: Vec<&str>| Vec::from_iter(which.iter().map(|&field| row[field])).join(" ");
        parsers::rows(self.stdout.lines()).into_iter().map(pick).collect()
    }
}

/// Every parser finds the same figures in the test of 4 ranks from 8 bytes to 512 KiB. Gives CloudAI's ranks.
fn assert_all_parsers_agree(run: &Perf) -> usize {
    assert_eq!(run.code, 0, "{}{}", run.stdout, run.stderr);
    let superbench = parsers::superbench(&run.stdout);
    assert_eq!(Vec::from_iter(superbench.iter().map(|(size, _)| *size)), [8, 128, 2048, 32768, 524_288]);
    let (bytes, [time_us, algbw, busbw]) = superbench[4];
    assert!(
        (algbw - bytes as f64 / time_us / 1e3).abs() <= 0.006 + algbw / 1e3
            && (busbw - 1.5 * algbw).abs() < 0.02
    );

    let (scanned, whole_mean) = parsers::health_scanner(&run.stdout);
    assert_eq!(scanned, Vec::from_iter(superbench.iter().map(|(_, [time_us, _, busbw])| [*time_us, *busbw])));
    let (table, ranks) = parsers::cloud_ai(&run.stdout).unwrap();
    let printed = table.iter().flat_map(|row| [row[7], row[11]]).map(|busbw| busbw.parse::<f64>().unwrap());
    let mean = parsers::node_health(&run.stdout).unwrap();
    assert!(
        (printed.sum::<f64>() / 10.0 - mean).abs() < 0.006 && mean as u64 == whole_mean,
        "{}",
        run.stdout
    );
    ranks
}

#[test]
fn four_parsers_read_both_engines() {
    for (engine, named) in
        engines().iter().zip(["running the native engine on the CPU", "running NCCL 2.32.7"])
    {
        let run =
            perf(&format!("allreduce -b 8 -e 512K -f 16 -g 4 -c 1 -n 5 -w 1 -G 0 -d float {engine}"), &[]);
        // CloudAI counts only NVIDIA's devices.
        assert_eq!((assert_all_parsers_agree(&run), run.stdout.matches("#  Rank ").count()), (0, 4));
        assert!(run.stderr.contains(named), "{}", run.stderr);
    }
}

#[test]
#[ignore = "needs the corpus"]
fn the_parsers_and_the_layout_fit_a_corpus_log() {
    let corpus = PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS is not set"));
    let log = std::fs::read_to_string(corpus.join("nccl-tests/all_reduce-4ranks-v2.19.6.txt")).unwrap();
    assert_eq!(parsers::superbench(&log).len(), 25);
    assert_eq!((parsers::cloud_ai(&log).unwrap().1, parsers::health_scanner(&log).1), (4, 45));
    assert!(parsers::node_health(&log).is_some_and(|mean| mean > 45.0));

    let ours = perf("allreduce -b 8 -e 128 -f 2 -g 4 --backend cpu", &[]).stdout;
    let field_ends = |text: &str| -> Vec<Vec<usize>> {
        let table = text.lines().skip_while(|line| !line.contains("out-of-place")).take(8);
        let ends = |line: &str| {
            line.split_whitespace()
                .map(|word| word.as_ptr().addr() - line.as_ptr().addr() + word.len())
                .collect()
        };
        table.map(ends).collect()
    };
    assert_eq!(field_ends(&ours), field_ends(&log));
}

#[test]
fn every_collective_has_its_counts_and_checks() {
    for engine in engines() {
        for (collective, expected) in [
            ("all_reduce", "1000 250 sum -1 0 0"),
            ("broadcast", "1000 250 none 2 0 0"),
            ("reduce", "1000 250 sum 2 0 0"),
            ("all_gather", "960 80 none -1 0 0"),
            ("gather", "960 80 none 2 0 0"),
            ("reduce_scatter", "960 80 sum -1 0 0"),
            ("scatter", "960 80 none 2 0 0"),
            ("alltoall", "960 80 none -1 0 N/A"),
            ("alltoallv", "960 80 none -1 0 N/A"),
            ("sendrecv", "1000 250 sum -1 0 N/A"),
        ] {
            let run = perf(&format!("{collective} -b 1000 -e 1000 -t 3 -r 2 -n 2 {engine}"), &[]);
            assert_eq!(run.fields(&[0, 1, 3, 4, 8, 12]), [expected], "{collective} {engine}");
        }
    }
}

#[test]
fn sizes_roots_and_cycles_follow_nccl_tests() {
    let rows = |flags: &str, fields: &[usize]| {
        perf(&format!("{flags} -n 1 --backend cpu"), &[]).fields(fields).join(",")
    };
    assert_eq!(rows("allgather -g 4 -b 0 -e 0x80 -i 64", &[0, 1]), "0 0,64 4,128 8");
    assert_eq!(
        rows("allreduce -g 2 --minbytes 1.5k --maxbytes=6KB -f 02 -N 2 -c 0", &[0, 8]),
        ["1536 N/A,3072 N/A,6144 N/A"; 2].join(",")
    );
    assert_eq!(rows("broadcast -g 2 -b 8 -e 8 -r -1 -d bfloat16", &[1, 2, 4]), "4 bfloat16 0,4 bfloat16 1");
    assert_eq!(rows("reduce -g 2 -b 8 -e 8 -o all -u 1 -m 3", &[3]), "sum,prod,max,min,avg,mulsum");
    for modes in ["-z 1 -a 0", "-z 2 -a 2", "-z 3 -a 3 -p 1", "-G 2 -C 1 -T 60"] {
        assert_eq!(rows(&format!("allreduce -g 2 -b 8 -e 8 {modes}"), &[8, 12]), "0 0");
    }
}

#[test]
fn a_link_named_for_the_collective_writes_json_without_secrets() {
    let folder = tempfile::tempdir().unwrap();
    let (link, file) = (folder.path().join("all_gather_perf_mpi"), folder.path().join("out.json"));
    std::os::unix::fs::symlink(binary(), &link).unwrap();
    std::fs::write(&file, "earlier").unwrap();
    let flags = format!("-b 1K -e 2K -f 2 -g 2 -n 4 -I 1 -K 1 -S 1 --backend cpu -J {}", file.display());
    let run = finish(start(&link, &flags, &[("NCCL_DEBUG", "WARN"), ("API_TOKEN", "hunter2")]));
    assert_eq!(run.fields(&[0, 8, 16]), ["1024 0 0", "2048 0 0"]);
    assert_eq!(parsers::rows(run.stdout.lines())[0].len(), 13 + 8 + 2);

    assert_eq!(std::fs::read_to_string(&file).unwrap(), "earlier");
    let text = std::fs::read_to_string(folder.path().join("out.json.0")).unwrap();
    let json: Value = serde_json::from_str(&text).unwrap();
    assert!(!text.contains("hunter2") && json["env"].as_array().unwrap().contains(&"NCCL_DEBUG=WARN".into()));
    let last = &json["results"][1];
    assert_eq!([&json["version"], &last["count"], &json["config"]["devices"][1]["rank"]], [3, 256, 1]);
    assert_eq!(
        [&last["root"], &json["out_of_bounds"]["okay"], &json["average_bus_bandwidth"]["okay"]],
        ["    -1", "true", "unchecked"]
    );
    let iterations = &last["in_place_per_iter"];
    assert_eq!([&json["config"]["per_iter_skip"], &iterations["skipped_iterations"]], [1, 1]);
    assert!(iterations.get("per_process_max_times_us").is_none());
    let counted = iterations["times_us"].as_array().unwrap()[1..].iter().map(|time| time.as_f64().unwrap());
    assert_eq!(Some(counted.fold(0.0, f64::max)), iterations["max_us"].as_f64());
    let figure = |name: &str| last["out_of_place"][name].as_f64().unwrap();
    assert!((figure("time") * figure("alg_bw") / 2.048 - 1.0).abs() < 1e-3, "{last}");
    let moment = |name: &str| humantime::parse_rfc3339_weak(json[name].as_str().unwrap()).unwrap();
    assert!(moment("start_time") <= moment("end_time"));
}

#[test]
fn faults_give_nccl_tests_exit_codes() {
    let flags = format!("allreduce -b 1K -e 4K -f 2 -g 2 -n 2 {}", engines()[1]);
    let with_fault = |fault| perf(&flags, &[("STAND_IN_FAULT", fault), ("STAND_IN_FAULT_BYTES", "2048")]);
    let wrong = with_fault("wrong");
    assert_eq!((wrong.code, parsers::node_health(&wrong.stdout)), (7, None));
    assert!(wrong.stdout.contains("# Out of bounds values : 2 FAILED"), "{}", wrong.stdout);
    let failed = with_fault("error");
    assert!(
        failed.code == 3
            && failed.stdout.contains("Test NCCL failure")
            && failed.stderr.contains("lost its network")
    );
    assert!(parsers::cloud_ai(&failed.stdout).is_none());

    for (floor, code, verdict) in [("1e9", 7, " FAILED"), ("0", 0, " OK")] {
        let run = perf(&flags, &[("NCCL_TESTS_MIN_BW", floor)]);
        let footer = run.stdout.lines().find(|line| line.contains("bandwidth")).unwrap();
        assert!(run.code == code && footer.ends_with(verdict), "{footer}");
    }
}

#[test]
fn what_cannot_be_honoured_is_an_error() {
    for (flags, code, message) in [
        ("allreduce -d flaot", 6, "Did you mean `float`?"),
        ("allreduce -o summ", 6, "Did you mean `sum`?"),
        ("allreduce --frobnicate 1", 6, "--frobnicate"),
        ("allreduce -n 0", 6, "from 1 to"),
        ("reduce -g 2 -r 2", 6, "2 is outside 0 to 1"),
        ("allredcue", 6, "Did you mean `allreduce`?"),
        ("hypercube", 5, "not implemented"),
        ("allreduce -D 1", 5, "-D"),
        ("allreduce -y 1", 5, "-y"),
        ("allreduce -R 2", 5, "without NCCL"),
        ("allreduce -b 2M -e 1M", 255, "above"),
        ("allreduce -b 0 -f 2", 255, "never grow"),
        ("allreduce -b lots", 255, "-b: `lots`"),
        ("allreduce -G 1 -I 1", 255, "-G"),
        ("allreduce -J out.txt", 255, ".json"),
    ] {
        let run = perf(&format!("{flags} --backend cpu"), &[]);
        assert!(
            run.code == code && run.stderr.contains(message) && run.stdout.is_empty(),
            "{flags}: {} {}",
            run.code,
            run.stderr
        );
    }
    let run = perf("allreduce --backend cpu", &[("NCCL_TESTS_SPLIT", "MOD 0")]);
    assert!(run.code == 6 && run.stderr.contains("NCCL_TESTS_SPLIT"), "{}", run.stderr);
}

#[test]
fn processes_split_into_groups() {
    for engine in engines() {
        let address = free_address();
        let flags = format!("perf allgather -b 1K -e 1K -n 2 -g 2 {engine} --rendezvous {address} --world 4");
        let join = |process| {
            start(&binary(), &format!("{flags} --rank {process}"), &[("NCCL_TESTS_SPLIT", "MOD 2")])
        };
        let runs: Vec<Perf> = Vec::from_iter((0..4).map(join)).into_iter().map(finish).collect();
        // A group has 4 of the 8 ranks.
        assert_eq!(runs[0].fields(&[1, 8]), ["64 0"]);
        let groups: String =
            runs[0].stdout.split("Group").skip(1).filter_map(|rest| rest.split_whitespace().next()).collect();
        assert_eq!(groups, "00110011");
        assert!(runs[1..].iter().all(|run| run.code == 0 && run.stdout.is_empty()), "{}", runs[1].stderr);
    }
}

#[test]
fn each_process_has_its_iterations_in_the_json() {
    let flags = "perf allreduce -b 1K -e 1K -n 3 -g 2 -I 1 --backend cpu --json --world 2 --rendezvous";
    let address = free_address();
    let join = |process| start(&binary(), &format!("{flags} {address} --rank {process}"), &[]);
    let [first, _] = [0, 1].map(join).map(finish);
    let json: Value = serde_json::from_str(&first.stdout).expect(&first.stderr);
    let iterations = &json["results"][0]["in_place_per_iter"];
    let times: [[f64; 3]; 2] =
        serde_json::from_value(iterations["per_process_max_times_us"].clone()).unwrap();
    assert_eq!(iterations["times_us"], serde_json::json!([0, 1, 2].map(|at| times[0][at].max(times[1][at]))));
}

#[test]
fn its_output_opens_as_a_run() {
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("log.txt");
    for (engine, name) in engines().iter().zip(["native", "nccl"]) {
        std::fs::write(&log, perf(&format!("allreduce -b 64K -e 128K -f 2 -g 2 -n 2 {engine}"), &[]).stdout)
            .unwrap();
        let tuned = finish(start(&binary(), &format!("compare --json {0} {0}", log.display()), &[]));
        assert!(tuned.code == 0 && !tuned.stderr.contains("warning"), "{name}: {}", tuned.stderr);
    }
}

#[test]
#[ignore = "needs a GPU and NCCL"]
fn both_engines_on_a_gpu() {
    let nccl = format!("--nccl-lib {}", std::env::var("COLLBENCH_NCCL").expect("COLLBENCH_NCCL is not set"));
    let sharing =
        [("NCCL_MULTI_RANK_GPU_ENABLE", "1"), ("NCCL_SOCKET_IFNAME", "lo"), ("NCCL_RUNTIME_CONNECT", "0")];
    for engine in ["--engine native", &nccl, &format!("{nccl} -G 2 -R 2")] {
        let run = perf(&format!("allreduce -b 8 -e 512K -f 16 -g 4 -T 20 {engine}"), &sharing);
        assert_eq!(assert_all_parsers_agree(&run), 4);
    }
    assert_eq!(
        perf(&format!("alltoall -b 1M -e 1M -g 2 -I 1 -T 20 {nccl}"), &sharing).fields(&[8, 16]),
        ["0 N/A"]
    );
    assert_eq!(perf("allreduce -g 1024", &[]).code, 5);
}
