//! Fuzz targets for the files and settings that users hand us. What is accepted is then put to use.

use collbench_analysis::tune::Workload;
use collbench_analysis::verdict::{Assessment, Figures};
use collbench_analysis::{compare::compare, explain::explain, nodes, report};
use collbench_core::collective::{Algorithm, Collective, DataType, Protocol, size};
use collbench_core::settings::{self, NameFilter, Restriction, Settings, tuner};
use collbench_files::{read_conf_files, read_rules, read_text};
use collbench_run::{Matrix, Run};
use collbench_schedule::msccl::{self, CheckReport, Dialect, Export, MscclFile};
use collbench_testing::fuzz::{run, run_on_file};
use collbench_topology::{Cluster, ClusterSpec, Document, GraphFile, Machine, View, Warnings};

const TOPOLOGY: &[u8] = br#"<system version="1"><cpu numaid="0" arch="x86_64" vendor="GenuineIntel" familyid="6" modelid="85">
<pci busid="0000:01:00.0" class="0x060400" link_speed="16 GT/s" link_width="16">
<pci busid="0000:02:00.0" class="0x030200"><gpu dev="0" sm="80" rank="0" gdr="1">
<nvlink target="0000:03:00.0" count="2" tclass="0x030200"/></gpu></pci>
<pci busid="0000:03:00.0" class="0x030200"><gpu dev="1" sm="80" rank="1" gdr="1">
<nvlink target="0000:02:00.0" count="2" tclass="0x030200"/></gpu></pci>
<pci busid="0000:04:00.0" class="0x020700"><nic><net name="ib0" dev="0" speed="200000" port="1" guid="0x1" gdr="1"/></nic></pci>
</pci></cpu><cpu numaid="1"/></system>"#;

const GRAPH: &[u8] =
    br#"<graphs version="1"><graph id="0" pattern="4" crossnic="0" nchannels="1" speedintra="20"
speedinter="20" latencyinter="0" typeintra="NVL" typeinter="PIX" samechannels="1">
<channel><net dev="0"/><gpu dev="0"/><gpu dev="1"/><net dev="0"/></channel></graph></graphs>"#;

const LOG: &[u8] = b"# Collective test starting: all_reduce_perf
# nThread 1 nGpus 1 minBytes 1024 maxBytes 4096 step: 4(factor) warmup iters: 1 iters: 20 agg iters: 1 validation: 1 graph: 0
#  Rank  0 Group  0 Pid  10 on a device  0 [0000:01:00] GPU
#  Rank  1 Group  0 Pid  11 on b device  0 [0000:01:00] GPU
a:10:10 [0] NCCL INFO NCCL_ALGO set by environment to Ring
#  size  count  type  redop  root  time  algbw  busbw  #wrong  time  algbw  busbw  #wrong
#  (B)  (elements)  (us)  (GB/s)  (GB/s)  (us)  (GB/s)  (GB/s)
1024  256  float  sum  -1  10.24  0.10  0.10  0  10.24  0.10  0.10  0
4096  1024  float  sum  -1  20.48  0.20  0.20  0  20.48  0.20  0.20  N/A
# Out of bounds values : 0 OK
";

/// Searches and wires two nodes.
fn wire(machine: &Machine, graph_file: Option<&GraphFile>, settings: &Settings) {
    let gpus_per_host = vec![machine.gpus.len(); 2];
    let job = ClusterSpec { machine, gpus_per_host, settings, graph_file, multiplier: None };
    if !machine.gpus.is_empty() {
        _ = Cluster::new(job, &mut Warnings::default()).and_then(|cluster| cluster.wire());
    }
}

fn small_machine() -> Machine {
    let document = Document::parse("host.xml", str::from_utf8(TOPOLOGY).unwrap()).unwrap();
    collbench_topology::load(&document, &mut Warnings::default()).unwrap()
}

fn analyse(path: &std::path::Path) {
    if let Ok(run) = Run::open(path) {
        _ = explain(&run, None);
        _ = compare(&run, Some(&run), &Default::default()).map(|comparison| comparison.summary());
        let (checkup, mut figures) = (nodes::Checkup::of(&run), Figures::default());
        _ = (checkup.headline(), figures.add_run(&run));
        _ = Assessment::of(&run, &checkup, &[], &figures);
        _ = crate::advice::for_report(&[run]);
    }
}

#[test]
fn fuzz_msccl() {
    let export = |collective, algorithm, ranks| {
        let (protocol, dialect) = (Protocol::Ll, Dialect::Rccl);
        Export {
            collective,
            algorithm,
            ranks,
            nodes: 1,
            channels: 1,
            protocol,
            root: 0,
            placement: None,
            dialect,
        }
    };
    let [ring, direct] = [
        export(Collective::AllReduce, Algorithm::Ring, 3),
        export(Collective::ReduceScatter, Algorithm::Direct, 2),
    ]
    .map(|export| export.write().unwrap().0);
    let config = br#"<msccl_algos><load path="input" minbytes="1" maxbytes="9" proto="LL"/></msccl_algos>"#;
    run_on_file(&[ring.as_bytes(), direct.as_bytes(), config], |path| {
        let reports = CheckReport::all(path).unwrap_or_default();
        if !reports.is_empty() && reports.iter().all(|report| report.valid) {
            _ = MscclFile::load_all(path);
        }
        _ = msccl::draw(path, &[]);
    });
}

#[test]
fn fuzz_topology() {
    let settings = Settings::default();
    run_on_file(&[TOPOLOGY], |path| {
        if let Ok(machine) =
            Document::read(path).and_then(|file| collbench_topology::load(&file, &mut Warnings::default()))
        {
            _ = View::new(&machine, &settings)
                .map(|view| (view.to_string(), collbench_topology::draw(&view)));
            wire(&machine, None, &settings);
        }
    });
}

#[test]
fn fuzz_graph() {
    let machine = small_machine();
    run_on_file(&[GRAPH], |path| {
        if let Ok(file) = GraphFile::read(path, &mut Warnings::default()) {
            wire(&machine, Some(&file), &Settings::default());
        }
    });
}

#[test]
fn fuzz_results() {
    let stored = include_str!("../../tests/data/format-1/results.csv").split_inclusive('\n').take(3);
    let saved = "Title\r\ntime_us;Bytes;ranks;collective;channels\r\n1,5;1.024;8;AllReduce;auto\r\n1,2;1024;8;allreduce;2";
    run_on_file(&[String::from_iter(stored).as_bytes(), saved.as_bytes()], analyse);
}

/// The columns that `--split` and `--overlap` add. These rows also go into a report.
#[test]
fn fuzz_groups() {
    let split = b"cell,collective,ranks,nodes,bytes,status,time_us,split,group,round,rail,hosts,lost_hosts
0,allreduce,4,2,1024,ok,10,pairs,0,0,,a b,
1,allreduce,4,2,1024,ok,90,pairs,1,0,,c d,
2,allreduce,4,2,1024,ok,11,pairs,2,1,,a c,
3,allreduce,4,2,1024,failed,,pairs,3,1,,b d,d
4,allreduce,2,2,1024,ok,12,rail-pairs,0,0,1,a b,
5,allreduce,2,1,1024,ok,5,node,0,,,a,
";
    let overlap =
        b"collective,ranks,bytes,channels,time_us,overlap,both_samples,both_us,both_low_us,both_high_us,\
both_min_us,both_max_us,product_alone_us,product_beside_us,collective_alone_us,collective_beside_us
allreduce,2,1024,auto,5,gemm:8x8x8,6,9,8,10,8,10,3,4,5,7
allreduce,2,1024,2,4,gemm:8x8x8,6,7,6,8,6,8,3,4,4,6
";
    run_on_file(&[split, overlap], |path| {
        analyse(path);
        let Ok(run) = Run::open(path) else { return };
        _ = nodes::Checkup::of(&run).bad_hosts();
        nodes::floor::judge(
            &["pairs=1", "expected"].map(|it| it.parse().unwrap()),
            &run,
            &Default::default(),
        );
        report::Page::new(&[run], &[], &Default::default(), crate::advice::for_report)
            .unwrap()
            .write(&mut std::io::sink())
            .unwrap();
    });
}

#[test]
fn fuzz_figures() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("run.log"), LOG).unwrap();
    let run = Run::open(&folder.path().join("run.log")).unwrap();
    let table = b"gpu,gpus_per_node,nodes,fabric,collective,size_bytes,busbw_gb_s,kind,cause
GPU,1,2,,all_reduce,1K,0.1,measured,
GPU,1,2,roce,allreduce,4096,9,pass-threshold,
,1,2,,allreduce,,0.2,,a cable is out
";
    run_on_file(&[table], |path| {
        let mut figures = Figures::new(Some("roce"));
        if collbench_files::read_data(path).and_then(|text| figures.add_table(path, &text)).is_ok() {
            _ = Assessment::of(&run, &nodes::Checkup::of(&run), &[], &figures);
        }
    });
}

#[test]
fn fuzz_log() {
    let narrow = str::from_utf8(LOG).unwrap().replacen("busbw  #wrong", "busbw", 1);
    let published = include_bytes!("../../tests/data/faults/no-ranks-a.log");
    run_on_file(&[LOG, narrow.as_bytes(), published], analyse);
}

#[test]
fn fuzz_log_json() {
    let nccl = include_bytes!("../../tests/data/faults/perf-json-a.json");
    run_on_file(&[nccl, include_bytes!("../../tests/data/faults/rccl-json-a.json")], analyse);
}

#[test]
fn fuzz_nccl_debug_and_inspector() {
    let log = "a:1:2 [0] NCCL INFO comm 0x1 rank 0 nRanks 2 nNodes 2\n\
        a:1:2 [0] NCCL INFO comm 0x1 rank 0 nranks 2 cudaDev 0 commId 0x7 - Init COMPLETE é:2:2 [0] NCCL INFO NCCL_ALGO set by environment to Ring\n\
        a:1:2 [0] NCCL INFO Channel 00/0 : 1[0] -> 0[0] [receive] via NET/IB/0\n\
        a:1:2 [0] NCCL INFO AllGather: opCount 1 count 256 datatype 7 op 0 root 0 comm 0x1 [nranks=2] stream 0x2\n\
        a:1:2 [0] NCCL INFO Send: opCount 1 count 256 datatype 7 op 0 root 1 comm 0x1 [nranks=2] stream 0x2\n\
        [2027-01-02 09:06:27] a:1:2 [0] x.cc:1 (f) NCCL WARN Cuda failure\n";
    let inspector = r#"{"header":{"id":"0x7","rank":0,"n_ranks":2,"nnodes":1},"metadata":{"hostname":"a","pid":1},"coll_perf":{"coll":"AllGather","coll_sn":7,"coll_msg_size_bytes":64,"coll_exec_time_us":12}}"#;
    run_on_file(&[log.as_bytes(), inspector.as_bytes()], |path| {
        if let Ok(records) = collbench_records::read(&[path.into()]) {
            collbench_job::Diagnosis::of(&records, &Figures::default());
            _ = collbench_job::workload("job", &records);
        }
    });
}

#[test]
fn fuzz_small_tables() {
    let seeds: [&[u8]; 3] = [
        b"collective,ranks,bytes,calls,nodes,dtype,stride\nallreduce,8,1.5M,100,2,bf16,1\n",
        b"collective,min_bytes,max_bytes,algorithm,protocol,channels,nNodes,nRanks\nallreduce,0,-1,ring,ll,4,2,16,1,0\n",
        b"Sizes\n0;1.024\n8;1K\n",
    ];
    run_on_file(&seeds, |path| {
        _ = read_text(path).and_then(|text| Workload::parse(path, text));
        if let Ok(file) = read_rules(path) {
            assert_eq!(tuner::parse("again", &tuner::write(&file.rules)).unwrap().rules, file.rules);
        }
        if let Some(matrix) = Matrix::read(path).ok().filter(|matrix| matrix.check(2).is_ok()) {
            matrix.own_size().map(|bytes| matrix.counts(2, bytes, DataType::F32));
        }
    });
}

#[test]
fn fuzz_settings() {
    let seed =
        b"NCCL_ALGO=ring,tree;allreduce:^tree\nNCCL_PROTO=^LL128\nNCCL_MIN_NCHANNELS=0x4\nNCCL_MAX_CTAS=8
NCCL_CROSS_NIC=1\nNCCL_P2P_LEVEL=PIX\nNCCL_NET_GDR_LEVEL=2\nNCCL_IB_HCA=^=mlx5_0:1\nNCCL_COLLNET_ENABLE=1\n";
    let machine = small_machine();
    run_on_file(&[seed], |path| {
        let mut given = Settings::of(&[(settings::CONF_FILE, path.to_str().unwrap())]);
        _ = read_conf_files(&mut given);
        _ = Restriction::read(&given, Collective::AllReduce);
        given.iter().for_each(|(_, setting)| _ = NameFilter::parse(&setting.value).admits("mlx5_0", Some(1)));
        wire(&machine, None, &given);
    });
}

#[test]
fn fuzz_sizes_and_urls() {
    run(
        &[
            b"1.5K..64M:x4",
            b"1M..8 MiB:+1M",
            b"https://me:secret@host/a?b#c",
            b"'key=a b' \"auth\": `ghp_1234`",
        ],
        |bytes| {
            let text = String::from_utf8_lossy(bytes);
            assert!(size::parse_range(&text).unwrap_or_default().is_sorted());
            let redacted = collbench_run::redact_url(&format!("http://me:{text}\u{1}@host"));
            assert!(!redacted.contains('\u{1}'));
            let shown = collbench_run::redact_setting("NCCL_X", &text);
            assert_eq!(
                collbench_run::redact_setting("NCCL_X", &shown),
                shown,
                "a stored run would not resume"
            );
            _ = (collbench_run::redact_text(&text), collbench_run::redact_command(&[text.to_string()]));
        },
    );
}
