//! MSCCL files through the `collbench` command: checked, drawn, exported, and run.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use collbench::{
    Backend, Call, Choice, Communicator, Config, DataType, Device, MscclFile, Options, Protocol, ReduceOp,
};
use fastrand::Rng;
use serde_json::Value;

const ALL_PAIRS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/configs/allreduce-allpairs-4n.xml");
/// Slots of 2 KiB, so that small sizes take several passes.
const FIFO_BYTES: &str = "16384";

type Row = HashMap<String, String>;

/// Runs the command with `words`, split at spaces, and then `paths`.
fn collbench(words: &str, paths: &[&Path]) -> Output {
    let settings =
        ["NCCL_BUFFSIZE", "NCCL_LL_BUFFSIZE", "NCCL_LL128_BUFFSIZE"].map(|name| (name, FIFO_BYTES));
    let mut command =
        Command::new(std::env::var("COLLBENCH_BINARY").unwrap_or(env!("CARGO_BIN_EXE_collbench").into()));
    command.args(words.split_whitespace()).args(paths).envs(settings).output().unwrap()
}

fn text(bytes: &[u8]) -> &str {
    std::str::from_utf8(bytes).unwrap()
}

fn check(path: &Path) -> Vec<Value> {
    serde_json::from_slice(&collbench("msccl check --json", &[path]).stdout).unwrap()
}

fn rows(path: &Path) -> Vec<Row> {
    csv::Reader::from_path(path).unwrap().deserialize().map(Result::unwrap).collect()
}

/// Sweeps a file or a folder. Every row must be `ok`, which means that every element was exact.
fn sweep(path: &Path, flags: &str) -> Vec<Row> {
    sweep_on(Backend::Cpu, path, flags)
}

fn sweep_on(backend: Backend, path: &Path, flags: &str) -> Vec<Row> {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("run");
    let words =
        format!("sweep --backend {backend} --algorithms none --trace off --cell-time 1ms {flags} --out");
    let output = collbench(&words, &[&out, Path::new("--msccl"), path]);
    assert!(output.status.success(), "{path:?} {flags}: {}", text(&output.stderr));
    let rows = rows(&out.join("results.csv"));
    let info: serde_json::Value = serde_json::from_slice(&fs::read(out.join("run.json")).unwrap()).unwrap();
    assert_eq!(info["cells"], rows.len());
    for row in &rows {
        assert!(
            row["status"] == "ok" && row["algorithm_used"] == row["algorithm"],
            "{path:?} {flags}: {row:?}"
        );
    }
    rows
}

fn export(request: &str) -> String {
    let output = collbench(&format!("msccl export {request}"), &[]);
    assert!(output.status.success(), "{request}: {}", text(&output.stderr));
    text(&output.stdout).into()
}

#[test]
fn check_tells_valid_faulty_and_unreadable_files_apart() {
    let folder = tempfile::tempdir().unwrap();
    let (valid, racy) = (Path::new(ALL_PAIRS), folder.path().join("racy.xml"));
    fs::write(&racy, fs::read_to_string(valid).unwrap().replacen(r#"depid="2""#, r#"depid="1""#, 1)).unwrap();
    let absent = folder.path().join("absent.xml");
    for (paths, code, words) in [
        (&[valid][..], 0, "valid: allreduce, 4 ranks"),
        (&[valid, &racy], 1, "racy.xml:11: race: "),
        (&[&absent, valid], 2, "valid: allreduce"),
    ] {
        let output = collbench("msccl check", paths);
        assert_eq!(output.status.code(), Some(code));
        assert!(text(&output.stdout).contains(words), "{}", text(&output.stdout));
        assert_eq!(text(&output.stderr).contains("absent.xml"), code == 2);
    }
    let error: serde_json::Value =
        serde_json::from_slice(&collbench("msccl check --json", &[&absent]).stdout).unwrap();
    assert!(error["error"].as_str().unwrap().contains("absent.xml"));
    let report = &check(&racy)[0];
    let fault = &report["faults"][0];
    assert_eq!((&report["valid"], &fault["kind"]), (&false.into(), &"race".into()));
    assert_eq!(["line", "gpu", "block", "step"].map(|key| fault[key].as_u64()), [11, 0, 0, 4].map(Some));

    let drawn = collbench("msccl show", &[&racy]);
    assert!(drawn.status.code() == Some(1) && text(&drawn.stdout).starts_with("<svg"));
    let swept =
        collbench("sweep --backend cpu --out", &[&folder.path().join("run"), Path::new("--msccl"), &racy]);
    assert!(swept.status.code() == Some(2) && text(&swept.stderr).contains("racy.xml:11: race: "));
}

#[test]
fn export_refuses_what_the_format_cannot_hold() {
    let output = collbench("msccl export --collective allreduce --algorithm collnet-chain --ranks 4", &[]);
    assert_eq!((output.status.code(), text(&output.stdout)), (Some(2), ""));
    assert!(text(&output.stderr).contains("switch"));
}

#[test]
fn the_shipped_file_is_exact_for_every_operation_and_for_ragged_counts() {
    let flags =
        "--sizes 4,16,28,70004 --dtypes i32,f32 --ops all --placements in,out --channels 3 --virtual-nodes 2";
    let rows = sweep(Path::new(ALL_PAIRS), flags);
    assert_eq!(rows.len(), 4 * 2 * 6 * 2 * 3);
    for row in rows {
        assert_eq!(row["note"].contains("does not divide"), row["bytes"] != "16", "{row:?}");
        assert_eq!(row["channels_used"], if row["bytes"] == "70004" { "3" } else { "1" });
    }
}

#[test]
fn every_export_checks_and_runs() {
    let folder = tempfile::tempdir().unwrap();
    let algorithms = [
        ("ring", "allreduce allgather reducescatter broadcast reduce"),
        ("tree", "allreduce"),
        ("pat", "allgather reducescatter"),
        ("direct", "allreduce allgather reducescatter alltoall gather scatter"),
    ];
    let mut names = BTreeSet::new();
    for (algorithm, collective) in
        algorithms.iter().flat_map(|(name, all)| all.split(' ').map(move |each| (name, each)))
    {
        let request = format!(
            "--collective {collective} --algorithm {algorithm} --ranks 6 --nodes 3 --channels 2 --root 4"
        );
        fs::write(folder.path().join(format!("{algorithm}-{collective}.xml")), export(&request)).unwrap();
        names.insert(format!("msccl:{algorithm}-{collective}"));
    }
    assert!(
        check(folder.path()).iter().all(|report| report["valid"] == true && report["warnings"][0].is_null())
    );
    let rows = sweep(folder.path(), "--sizes 196,150000 --placements in,out --channels 4 --shuffle 1");
    assert_eq!(rows.len(), names.len() * 2 * 2 * 3);
    assert_eq!(rows.iter().map(|row| row["algorithm"].clone()).collect::<BTreeSet<_>>(), names);
}

/// Where the value of an attribute first stands in a text.
fn value_range(text: &str, name: &str) -> std::ops::Range<usize> {
    let start = text.find(&format!(" {name}=\"")).unwrap() + name.len() + 3;
    start..start + text[start..].find('"').unwrap()
}

/// Changes a step's dependency, an operand, or its turn in its block.
fn mutate(lines: &mut [String], random: &mut Rng) {
    let at = random
        .choice((0..lines.len()).filter(|&at| lines[at].contains("<step")).collect::<Vec<_>>())
        .unwrap();
    let set = |line: &mut String, name: &str, value: &str| line.replace_range(value_range(line, name), value);
    let side = if random.bool() { "src" } else { "dst" };
    match random.u8(..5) {
        0 => set(&mut lines[at], "depid", "-1"),
        1 => ["depid", "deps"].iter().for_each(|name| set(&mut lines[at], name, &random.u8(..4).to_string())),
        2 => set(&mut lines[at], &format!("{side}off"), &random.u8(..3).to_string()),
        3 => set(&mut lines[at], &format!("{side}buf"), ["i", "o", "s"][random.usize(..3)]),
        _ if lines[at + 1].contains("<step") => {
            let numbers = [at, at + 1].map(|at| lines[at][value_range(&lines[at], "s")].to_owned());
            lines.swap(at, at + 1);
            numbers.iter().zip(at..).for_each(|(number, at)| set(&mut lines[at], "s", number));
        }
        _ => {}
    }
}

#[test]
fn mutants_that_pass_the_check_run_exactly_in_shuffled_orders() {
    let exported = ["ring", "tree", "direct"].map(|algorithm| {
        export(&format!("--collective allreduce --algorithm {algorithm} --ranks 4 --nodes 4"))
    });
    let originals = [&exported[..], &[fs::read_to_string(ALL_PAIRS).unwrap()]].concat();
    let (folder, mut random) = (tempfile::tempdir().unwrap(), Rng::with_seed(3));
    for (number, original) in originals.iter().cycle().take(240).enumerate() {
        // Without a stated result, a mutant that computes something else is valid, and must compute just that.
        let collective = if number % 8 < 4 { "\"allreduce\"" } else { "\"custom\"" };
        let original = original.replace("\"allreduce\"", collective).replace("hasdep=\"0\"", "hasdep=\"1\"");
        let mut lines: Vec<String> = original.lines().map(String::from).collect();
        while lines.iter().eq(original.lines()) || random.bool() {
            mutate(&mut lines, &mut random);
        }
        fs::write(folder.path().join(format!("{number}.xml")), lines.join("\n")).unwrap();
    }
    let (valid, faulty): (Vec<_>, Vec<_>) =
        check(folder.path()).into_iter().partition(|report| report["valid"] == true);
    assert_eq!([valid.len(), faulty.len()], [63, 177]);
    faulty.iter().for_each(|report| fs::remove_file(report["file"].as_str().unwrap()).unwrap());
    for (seed, protocol) in ["ll", "ll128", "simple"].iter().enumerate() {
        let flags = format!(
            "--sizes 12004 --dtypes i32 --placements in,out --channels 1 --protocols {protocol} --shuffle {seed}"
        );
        assert_eq!(sweep(folder.path(), &flags).len(), 2 * valid.len());
    }
}

/// Each valid file of the corpus, with its verdict and its `nchunksperloop`.
fn corpus() -> Vec<(PathBuf, Row, u64)> {
    let folder = PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS")).join("msccl");
    let files = rows(&folder.join("verdicts.csv")).into_iter().map(|verdict| {
        let path = folder.join(&verdict["file"]);
        let xml = fs::read_to_string(&path).unwrap();
        let chunks = xml[value_range(&xml, "nchunksperloop")].parse().unwrap();
        (path, verdict, chunks)
    });
    let files: Vec<_> = files.collect();
    assert_eq!(files.len(), 34);
    files
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_files_run_exactly_under_every_protocol() {
    for (path, verdict, chunks) in corpus() {
        // Four elements a chunk; a count that may not divide; and more than one pass of four slices.
        let sizes = [
            chunks * 16,
            chunks * 16 * 7 + 16 * verdict["ranks"].parse::<u64>().unwrap() + 4,
            chunks * 18_000,
        ];
        let placements = verdict["placement"].replace('+', ",");
        let flags =
            format!("--sizes {},{},{} --placements {placements} --channels 1", sizes[0], sizes[1], sizes[2]);
        assert_eq!(sweep(&path, &flags).len(), 3 * 3 * placements.split(',').count(), "{path:?}");
        let channels = check(&path)[0]["channels"].as_u64().unwrap() * 2;
        let rows = sweep(
            &path,
            &format!("--sizes {} --channels {channels} --protocols ll --shuffle 5", chunks * 4400),
        );
        assert_eq!(rows[0]["channels_used"], channels.to_string(), "{path:?}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn corpus_files_run_exactly_with_one_element_in_each_chunk() {
    run_with_one_element_in_each_chunk(&Device::cpu(), u32::MAX);
}

#[test]
#[ignore = "needs a GPU and the corpus in COLLBENCH_CORPUS"]
fn corpus_files_run_exactly_with_one_element_in_each_chunk_on_the_gpu() {
    run_with_one_element_in_each_chunk(&Device::cuda(0).unwrap(), 16);
}

/// A sweep keeps each block a multiple of 16 bytes, so this goes through the library.
fn run_with_one_element_in_each_chunk(device: &Device, most_ranks: u32) {
    for (path, verdict, chunks) in corpus() {
        let file = MscclFile::load(&path).unwrap();
        if file.ranks() > most_ranks {
            continue;
        }
        if verdict["collective"] == "custom" {
            sweep_on(device.backend(), &path, &format!("--sizes {} --dtypes i32 --channels 1", chunks * 4));
            continue;
        }
        let root = check(&path)[0]["root"].as_u64().unwrap_or(0) as u32;
        let (collective, in_place) = (&verdict["collective"], verdict["placement"].starts_with("in"));
        let case = OneElementCase { file: &file, collective, in_place, root, chunks };
        let devices = vec![device.clone(); file.ranks() as usize];
        std::thread::scope(|scope| {
            for communicator in Communicator::local(&devices, &Config::default()).unwrap() {
                scope.spawn(move || case.run(communicator));
            }
        });
    }
}

#[derive(Clone, Copy)]
struct OneElementCase<'a> {
    file: &'a MscclFile,
    collective: &'a str,
    in_place: bool,
    root: u32,
    chunks: u64,
}

impl OneElementCase<'_> {
    fn run(&self, mut communicator: Communicator) {
        let Self { chunks, root, .. } = *self;
        let (rank, ranks) = (u64::from(communicator.rank()), u64::from(communicator.ranks()));
        let (block, own) = (chunks / ranks, chunks / ranks * rank);
        let [(input_start, inputs), (output_start, outputs)] = match self.collective {
            "allgather" => [(own, block), (0, chunks)],
            "reducescatter" => [(0, chunks), (own, block)],
            _ => [(0, chunks); 2],
        };
        let device = communicator.device().clone();
        let (first, mut stream) = (device.alloc(chunks * 8).unwrap(), device.stream().unwrap());
        let second = if self.in_place { first.clone() } else { device.alloc(chunks * 8).unwrap() };
        let input = first.slice(input_start * 8, inputs * 8).unwrap();
        let output = second.slice(output_start * 8, outputs * 8).unwrap();
        let (dtype, op) = (DataType::U64, ReduceOp::Sum);
        let call = match self.collective {
            "allreduce" => Call::all_reduce(&input, &output, chunks, dtype, op),
            "allgather" => Call::all_gather(&input, &output, block, dtype),
            "reducescatter" => Call::reduce_scatter(&input, &output, block, dtype, op),
            "alltoall" => Call::all_to_all(&input, &output, block, dtype),
            "broadcast" => Call::broadcast(Some(&input), &output, chunks, dtype, root),
            "reduce" => Call::reduce(&input, Some(&output), chunks, dtype, op, root),
            other => panic!("{other}"),
        };
        for (&protocol, salt) in Protocol::ALL.iter().zip(0..) {
            let value =
                |rank: u64, index: u64| Rng::with_seed(salt << 48 | rank << 32 | index).u64(..1 << 40);
            let sum = |index| (0..ranks).map(|rank| value(rank, index)).sum();
            let expected = (0..outputs).map(|index| match self.collective {
                "allgather" => value(index / block, index % block),
                "alltoall" => value(index / block, own + index % block),
                "broadcast" => value(root.into(), index),
                _ => sum(output_start + index),
            });
            let values = (0..inputs).flat_map(|index| value(rank, index).to_ne_bytes());
            stream.write(&input, &values.collect::<Vec<_>>()).unwrap();
            let mut options = Options::default();
            (options.algorithm, options.protocol) = (Choice::Msccl(self.file.clone()), Some(protocol));
            let prepared = communicator.prepare(std::slice::from_ref(&call), &options).unwrap();
            prepared.launch(&mut stream).unwrap();
            let found = stream.read(&output).unwrap();
            if self.collective != "reduce" || rank == u64::from(root) {
                let expected: Vec<u8> = expected.flat_map(u64::to_ne_bytes).collect();
                assert_eq!(found, expected, "{}, {protocol}, rank {rank}", self.file.name());
            }
        }
    }
}
