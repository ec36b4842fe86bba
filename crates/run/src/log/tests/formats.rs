//! JSON, tables as vendors publish them, and processes that formed no job.

use super::*;

/// As nccl-tests writes it for two processes with two GPUs each.
const DOCUMENT: &str = r#"{"version":3,"start_time":"2026-01-02 03:04:05","args":["./build/all_reduce_perf","-g","2"],
"env":["HOME=/home/a","API_TOKEN=x","NCCL_ALGO=Tree"],"nccl_version":23007,"config":{"nthreads":1,"ngpus":2,
"minimum_bytes":1000,"maximum_bytes":9000000000,"step_factor":1000,"aggregated_iterations":2,"graph":5,"devices":[
{"rank":0,"group":0,"pid":1,"hostname":"a","device":0,"device_hex":"0000:18:00","device_info":"NVIDIA H200"},
{"rank":2,"group":0,"pid":1,"hostname":"b","device":0,"device_hex":"0000:18:00","device_info":"NVIDIA H200"}]},"results":[
{"size":1000,"count":250,"type":"float","redop":"sum","root":"    -1",
"out_of_place":{"time":10.000000,"alg_bw":0.100000,"bus_bw":0.150000,"nwrong":0.000000},
"in_place":{"time":20.000000,"alg_bw":0.050000,"bus_bw":0.075000,"nwrong":null},"actual_iterations":20,"experiment_name":""},
{"size":1000000,"count":250000,"type":"float","redop":"sum","root":"    -1",
"out_of_place":{"time":40.000000,"alg_bw":25.000000,"bus_bw":37.500000,"nwrong":0.000000},
"in_place":{"time":50.000000,"alg_bw":20.000000,"bus_bw":30.000000,"nwrong":0.0},"actual_iterations":20,"experiment_name":""}],
"out_of_bounds":{"count":0,"okay":"true"},"errors":[""],"end_time":"2026-01-02 03:04:06"}"#;

/// A table with no `# Rank` lines, of one row that takes 10 ms.
fn table(program: &str, options: &str, count: u64, factor: f64) -> String {
    let half = format!("10000.0 107.37 {:.2} 0", 107.374_182_4 * factor);
    format!(
        "{options}# size count type redop root time algbw busbw #wrong time algbw busbw #wrong\n\
         1073741824 {count} float sum -1 {half} {half}\n\
         # Out of bounds values : 0 OK\n# Collective test concluded: {program}\n"
    )
}

#[test]
fn each_format_gives_its_cells() {
    for (name, shape, cells, bytes, time_us, warning) in [
        ("perf-json-a.json", "native cpu 2 1", 8, 64 << 10, 3.31595, ""),
        ("rccl-json-a.json", "nccl cuda 8 1", 10, 256 << 20, 1614.626455139929, "names no host"),
        ("no-ranks-a.log", "nccl cuda 16 1", 12, 4 << 30, 21754.0, "16 ranks. The nodes are unknown"),
        ("some-ranks-a.log", "nccl cuda 8 2", 8, 1 << 30, 2368.87, "lists only 4 of its 8 ranks"),
        ("late-rank-a.log", "nccl cuda 2 2", 8, 64 << 20, 28566.0, ""),
        ("no-hash-a.log", "nccl cuda 4 1", 14, 1 << 20, 37.49, ""),
    ] {
        let run = Run::open(format!("../../tests/data/faults/{name}").as_ref()).unwrap();
        let row =
            run.rows.iter().find(|it| (it.cell.bytes, it.cell.placement) == (bytes, Placement::Out)).unwrap();
        let crate::Cell { engine, backend, collective, ranks, nodes, .. } = row.cell;
        assert_eq!(
            (format!("{engine} {backend} {ranks} {nodes}"), collective),
            (shape.into(), Collective::AllReduce)
        );
        assert_eq!((times(&run).len(), run.rows.len(), run.left_out().count()), (cells, cells, 0), "{name}");
        assert!((row.timing.unwrap().median_us / time_us - 1.0).abs() < 1e-12, "{name}");
        assert_eq!(run.warnings.len(), usize::from(!warning.is_empty()), "{:?}", run.warnings);
        assert!(run.warnings.concat().contains(warning), "{:?}", run.warnings);
    }
}

#[test]
fn nccl_tests_json_lists_one_rank_of_each_process() {
    let run = open(DOCUMENT);
    assert_eq!((times(&run), &run.warnings), (TIMES.into(), &vec![]));
    let Row { cell, location, shared_gpu, .. } = &run.rows[0];
    assert_eq!((cell.ranks, cell.nodes, location.nodes.concat(), *shared_gpu), (4, 2, "ab".into(), false));
    assert_eq!((cell.algorithm.to_string(), cell.launch, cell.aggregate), ("tree".into(), Launch::Graph, 2));
    assert_eq!((cell.nccl_version.as_deref(), run.info.settings.len()), (Some("2.30.7"), 1));
    assert_eq!([run.rows[0].wrong, run.rows[1].wrong], [Some(0), None]);
    let wrong = open(&DOCUMENT.replace("\"nwrong\":0.0}", "\"nwrong\":7.0}"));
    assert_eq!((wrong.rows[3].status, wrong.rows[3].wrong), (Status::Wrong, Some(7)));
    assert!(refusal(&DOCUMENT.replace("\"time\"", "\"cpu_time\"")).contains("-C 1"));
}

#[test]
fn json_that_is_cut_anywhere_passes_no_gate() {
    let results = DOCUMENT.find("\"results\"").unwrap() + "\"results\"".len();
    for end in DOCUMENT.find("\"args\"").unwrap()..DOCUMENT.len() {
        match open_as("out.json", &DOCUMENT[..end]) {
            Ok(run) => {
                assert!(run.missing[0].contains("on a, b failed") || end < results, "{:?}", run.missing);
                assert!(!run.missing.is_empty() && TIMES.starts_with(&times(&run)), "{end}");
            }
            Err(error) => {
                assert!(end < results && error.to_string().contains("cut or damaged"), "{end}: {error}")
            }
        }
    }
}

#[test]
fn a_mistake_in_json_is_no_dead_test() {
    assert!(refusal(&DOCUMENT.replace("06\"}", "06\",}")).contains("damaged: trailing comma"));
}

#[test]
fn a_table_from_a_web_page_needs_no_hashes_and_its_prose_is_no_test() {
    let bare = RECENT.replace("\n#", "\n").replacen('#', "", 1).replace(' ', "\u{a0}");
    let page = bare + "Rank 0 reduces in-place here.\n";
    assert_eq!(spelled(&open(&page)), spelled(&open(RECENT)));
}

#[test]
fn rccl_tests_json_may_be_a_list_and_come_from_mpi() {
    let object = |in_place: u8, wrong: &str| {
        format!(
            r#"{{"numCycle":0, "name":"AllGather", "nodes":1, "ranks":4, "ranksPerNode":4, "gpusPerRank":2, "size":1048576,
            "type":"half", "redop":"none", "inPlace":{in_place}, "time":32.768, "algBw":32, "busBw":28, "wrong":"{wrong}"}}"#
        )
    };
    let run = open(&format!("[\n{},\n{}\n]\n", object(0, "N/A"), object(1, "3")));
    let cell = &run.rows[0].cell;
    assert_eq!((cell.collective, cell.ranks, cell.count), (Collective::AllGather, 8, 65_536));
    assert_eq!((cell.nccl_version.as_deref(), times(&run)), (Some("rccl"), vec![32.768]));
    assert_eq!((run.rows[1].cell.placement, run.rows[1].status), (Placement::In, Status::Wrong));
    assert!(run.warnings[0].ends_with("The nodes are unknown, and are counted as one"));
    let cut = open(&format!("{}\n{}", object(0, "0"), &object(1, "0")[..40]));
    assert!(cut.missing[0].contains("cut or damaged"), "{:?}", cut.missing);
}

#[test]
fn figures_give_the_ranks_only_if_one_count_fits() {
    let ranks = |text: &str| open_as("table.txt", text).map(|run| run.rows[0].cell.ranks).ok();
    let all_reduce =
        |ranks: f64, options| table("all_reduce_perf", options, 1 << 28, 2.0 * (ranks - 1.0) / ranks);
    for count in [2, 3, 8, 16, 72] {
        assert_eq!(ranks(&all_reduce(count.into(), "")), Some(count));
    }
    assert_eq!(
        [ranks(&all_reduce(200.0, "")), ranks(&all_reduce(200.0, "# nThread 1 nGpus 8\n"))],
        [None, Some(200)]
    );
    assert_eq!(ranks(&table("reduce_scatter_perf", "", 1 << 18, 1023.0 / 1024.0)), Some(1024));
    assert_eq!(ranks(&table("sendrecv_perf", "", 1 << 28, 1.0)), None);
}

#[test]
fn hosts_that_may_not_be_all_make_no_group() {
    let without_middle = RECENT.replace("#  Rank  1", "...").replace("#  Rank  2", "...");
    assert_eq!(open(&without_middle).rows[0].location.nodes, ["7a9e1", "node2"]);
    let run = open(&without_middle.replace("device  1", "device  0"));
    assert_eq!((run.rows[0].cell.ranks, run.rows[0].location.nodes.len()), (4, 0));
    assert!(
        run.warnings[0].contains("lists only 2 of its 4 ranks. Its nodes are unknown"),
        "{:?}",
        run.warnings
    );
}

#[test]
fn processes_that_each_ran_alone_are_told() {
    let alone = |host: &str| {
        let lines = RECENT.split_inclusive('\n').filter(|it| !it.contains("Rank") || it.contains("Rank  0"));
        let text = String::from_iter(lines).replace("7a9e1", host);
        ["0.15", "0.08", "37.50", "30.00"].iter().fold(text, |text, busbw| text.replace(busbw, "0.00"))
    };
    let texts = ["a", "a", "b"].map(alone);
    let lines = texts.each_ref().map(|text| Vec::from_iter(text.split_inclusive('\n')));
    let mixed = String::from_iter((0..lines[0].len()).flat_map(|at| lines.each_ref().map(|own| own[at])));
    for text in [texts.concat(), mixed] {
        let Run { warnings, missing, .. } = open(&text);
        assert!(matches!(&warnings[..], [it] if it.contains("3 processes each ran alone")), "{warnings:?}");
        assert_eq!(missing, warnings);
    }
    assert_eq!(open(&texts[0]).warnings, [""; 0]);
}
