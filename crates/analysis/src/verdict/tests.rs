use collbench_core::collective::{
    Algorithm, AlgorithmId, Backend, Collective, DataType, Placement, ReduceOp,
};
use collbench_run::samples::measured;
use collbench_run::{Cell, Engine, Location, RankDevice, Row, Run, Split, StoredTopology, Timing};

use super::traffic::Link;
use super::*;
use crate::nodes::floor::judge;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const H100: &str = "NVIDIA H100 80GB HBM3";

/// NCCL's own all-reduce on nodes of 8 GPUs, at each size and bus bandwidth.
fn run(gpu: &str, nodes: u32, rates: &[(u64, f64)]) -> Run {
    let hosts = Vec::from_iter((0..nodes).map(|node| format!("n{node}")));
    let row = |(number, &(bytes, gb_s)): (u32, &(u64, f64))| {
        let cell = Cell {
            number,
            engine: Engine::Nccl,
            backend: Backend::Cuda,
            collective: Collective::AllReduce,
            dtype: DataType::F32,
            op: Some(ReduceOp::Sum),
            ranks: 8 * nodes,
            nodes,
            bytes,
            ..Cell::default()
        };
        let time_us = bytes as f64 * cell.collective.bus_factor(cell.ranks) / gb_s / 1e3;
        Row {
            cell,
            timing: Some(Timing::without_samples(time_us)),
            location: Location { nodes: hosts.clone(), ..Location::default() },
            shared_gpu: false,
            virtual_nodes: false,
            used: Default::default(),
            ..measured(0, Vec::new()).row
        }
    };
    let mut run = Run::of_rows((0..).zip(rates).map(row).collect());
    let device = |(node, host): (u32, &String)| RankDevice {
        rank: 8 * node,
        node,
        host: host.clone(),
        name: gpu.into(),
        ordinal: Some(0),
        nic: None,
    };
    run.info.devices = (0..).zip(&hosts).map(device).collect();
    run
}

fn changed(mut run: Run, change: impl Fn(&mut Row)) -> Run {
    run.rows.iter_mut().for_each(change);
    run
}

fn assess<'a>(run: &'a Run, figures: &'a Figures) -> Assessment<'a> {
    Assessment::of(run, &Checkup::of(run), &[], figures)
}

/// The standing of the run's only test, the size that decided it, and its figure.
fn outcome(run: &Run, figures: &Figures) -> (Standing, u64, Option<f64>) {
    let Assessment { status, bandwidth, .. } = assess(run, figures);
    let [only] = &bandwidth[..] else { panic!("{} tests", bandwidth.len()) };
    assert_eq!(status == Status::Healthy, only.status == Standing::AsExpected);
    assert_eq!(status == Status::Unhealthy, only.status == Standing::Low);
    (only.status, only.bytes, only.expected_gb_s.map(f64::round))
}

fn table(text: &str) -> Figures {
    let mut figures = Figures::default();
    figures.add_table("own.csv".as_ref(), text).unwrap();
    figures
}

#[test]
fn a_gpus_name_keeps_what_tells_models_apart() {
    for (name, model) in [
        (H100, "H100"),
        ("NVIDIA A100-SXM4-80GB", "A100"),
        ("Tesla V100-SXM2-16GB", "V100"),
        ("AMD Instinct MI300X OAM", "MI300X"),
        ("AMD Instinct MI300X VF", "MI300X"),
        ("NVIDIA B300 SXM6 AC", "B300"),
        ("NVIDIA H100 PCIe", "H100 PCIE"),
        ("NVIDIA A100-PCIE-40GB", "A100 PCIE"),
        ("NVIDIA H200 NVL", "H200 NVL"),
        ("NVIDIA GH200 480GB", "GH200"),
        ("NVIDIA H100 80GB HBM3 MIG 3g.40gb", "H100 MIG 3G.40GB"),
    ] {
        assert_eq!(gpu_model(name), model);
    }
}

#[test]
fn a_figure_holds_from_its_own_size_up() {
    let machine = Machine { gpu: Some("H100".into()), ranks: 8, nodes: 1, fabric: None };
    let figures = Figures::default();
    let expected = |bytes| figures.expected(&machine, Collective::AllReduce, bytes).map(|it| it.busbw_gb_s);
    assert_eq!(
        [MIB, 64 * MIB, 4 * GIB, 8 * GIB, 64 * GIB].map(expected),
        [None, Some(361.78), Some(466.35), Some(484.0), Some(484.0)]
    );
}

#[test]
fn the_largest_size_that_a_figure_settles_is_judged() {
    use Standing::{AsExpected, Low, OtherSizes};
    for (gpu, rates, expected) in [
        (H100, &[(MIB, 1.0), (8 * GIB, 461.0)][..], (AsExpected, 8 * GIB, Some(484.0))),
        (H100, &[(MIB, 1.0), (8 * GIB, 459.0)], (Low, 8 * GIB, Some(484.0))),
        (H100, &[(MIB, 1.0), (32 * MIB, 300.0)], (OtherSizes, 32 * MIB, None)),
        (H100, &[(64 * MIB, 370.0), (128 * MIB, 380.0)], (AsExpected, 64 * MIB, Some(362.0))),
        (H100, &[(64 * MIB, 370.0), (128 * MIB, 330.0)], (Low, 128 * MIB, Some(362.0))),
        (H100, &[(GIB, 400.0), (8 * GIB, 480.0)], (AsExpected, 8 * GIB, Some(484.0))),
        (H100, &[(GIB, 300.0), (8 * GIB, 480.0)], (Low, GIB, Some(466.0))),
        ("NVIDIA H200", &[(4 * GIB, 420.0)], (OtherSizes, 4 * GIB, None)),
        ("NVIDIA B200", &[(GIB, 700.0)], (OtherSizes, GIB, None)),
        ("NVIDIA B200", &[(4 * GIB, 820.0)], (AsExpected, 4 * GIB, Some(846.0))),
        ("NVIDIA B200", &[(512 * MIB, 400.0)], (Low, 512 * MIB, Some(846.0))),
        ("NVIDIA B200", &[(256 * MIB, 400.0)], (OtherSizes, 256 * MIB, None)),
        ("NVIDIA B200", &[(GIB, 400.0), (8 * GIB, 840.0)], (Low, GIB, Some(846.0))),
        // A pass threshold has no tolerance.
        ("Tesla V100-SXM2-32GB", &[(8 * GIB, 109.0)], (Low, 8 * GIB, Some(110.0))),
    ] {
        assert_eq!(outcome(&run(gpu, 1, rates), &Figures::default()), expected, "{gpu} {rates:?}");
    }
}

#[test]
fn a_machine_that_is_unknown_or_unlike_matches_nothing() {
    let slow = |gpu, nodes| run(gpu, nodes, &[(8 * GIB, 100.0)]);
    let mut mixed = slow(H100, 1);
    mixed.info.devices.push(RankDevice { name: "NVIDIA H200".into(), ..mixed.info.devices[0].clone() });
    let runs = [
        slow("", 1),
        slow("NVIDIA H100 PCIe", 1),
        slow(H100, 2),
        mixed,
        changed(slow(H100, 1), |row| row.location.nodes.clear()),
        changed(slow(H100, 1), |row| row.shared_gpu = true),
        changed(slow(H100, 1), |row| row.virtual_nodes = true),
        changed(slow(H100, 1), |row| row.cell.backend = Backend::Cpu),
        changed(slow(H100, 1), |row| row.cell.engine = Engine::Native),
        changed(slow(H100, 1), |row| row.cell.ranks = 7),
        changed(slow(H100, 1), |row| row.location.nodes = vec!["another".into()]),
    ];
    for (at, run) in runs.iter().enumerate() {
        assert_eq!(outcome(run, &Figures::default()), (Standing::NoFigure, 8 * GIB, None), "{at}");
    }
}

#[test]
fn several_nodes_match_only_on_a_known_fabric() {
    let pair = run(H100, 2, &[(8 * GIB, 470.0)]);
    assert!(assess(&pair, &Figures::default()).notes[0].contains("`--fabric efa`"));
    assert_eq!(outcome(&pair, &Figures::new(Some("EFA"))), (Standing::AsExpected, 8 * GIB, Some(479.0)));
    assert_eq!(outcome(&pair, &Figures::new(Some("roce"))).0, Standing::NoFigure);
    assert_eq!(outcome(&run(H100, 4, &[(8 * GIB, 300.0)]), &Figures::new(Some("efa"))).0, Standing::NoFigure);

    let rack = changed(run("NVIDIA GB300", 2, &[(8 * GIB, 900.0)]), |row| {
        (row.cell.ranks, row.used.nccl_nodes) = (8, Some(1));
    });
    assert_eq!(outcome(&rack, &Figures::default()), (Standing::AsExpected, 8 * GIB, Some(830.0)));
}

#[test]
fn without_a_figure_the_topologys_ceiling_is_given() {
    let mut run = run("NVIDIA L40S", 1, &[(GIB, 20.0)]);
    run.info.topologies.push(StoredTopology {
        engine: Engine::Nccl,
        split: Split::None,
        channels: None,
        why: None,
        ceiling_gb_s: Some(24.0),
        warnings: Vec::new(),
        fabric: None,
    });
    let lines = bandwidth_lines(&assess(&run, &Figures::default()).bandwidth);
    assert_eq!(lines[0][6], "no matching figure; the topology's ceiling is 24");

    let log = changed(self::run("A100-SXM4-40GB", 1, &[(GIB, 200.0)]), |row| {
        row.cell.collective = Collective::Reduce
    });
    let lines = bandwidth_lines(&assess(&log, &Figures::default()).bandwidth);
    assert_eq!(lines[0][6], "no matching figure; a GPU's NVLinks carry 300");
}

#[test]
fn nvls_is_blamed_only_near_the_figure_without_it() {
    let figures = Figures::default();
    let cause = |run: &Run| assess(run, &figures).bandwidth[0].cause.map(String::from);
    for (gpu, gb_s) in [(H100, 365.0), ("NVIDIA H200", 355.0), ("NVIDIA B200", 680.0)] {
        assert_eq!(cause(&run(gpu, 1, &[(8 * GIB, gb_s)])).as_deref(), Some("NVLS is off"), "{gpu}");
    }
    assert_eq!(cause(&run(H100, 1, &[(8 * GIB, 300.0)])), None);
    assert_eq!(cause(&run(H100, 1, &[(256 * MIB, 380.0)])), None);
    assert_eq!(cause(&changed(run(H100, 1, &[(8 * GIB, 365.0)]), |row| row.cell.dtype = DataType::I8)), None);
    let nvls = Some(AlgorithmId::BuiltIn(Algorithm::Nvls));
    assert_eq!(
        cause(&changed(run(H100, 1, &[(8 * GIB, 365.0)]), |row| row.used.algorithm = nvls.clone())),
        None
    );
}

#[test]
fn nvls_is_not_blamed_where_other_collectives_are_low_too() {
    for (allgather_gb_s, is_blamed) in [(365.0, true), (275.0, false)] {
        let mut node = run(H100, 1, &[(8 * GIB, 365.0)]);
        // With the same time, an all-gather has half of an all-reduce's bus bandwidth.
        let gather = changed(run(H100, 1, &[(8 * GIB, 2.0 * allgather_gb_s)]), |row| {
            (row.cell.collective, row.cell.op) = (Collective::AllGather, None);
        });
        node.rows.extend(gather.rows);
        let figures = Figures::default();
        let Assessment { headline, notes, .. } = assess(&node, &figures);
        let below = judge(&["expected".parse().unwrap()], &node, &figures);
        for text in [headline, notes.concat(), String::from_iter(below.iter().map(ToString::to_string))] {
            assert_eq!(text.contains("NVLS is off"), is_blamed, "{text}");
        }
    }
}

#[test]
fn a_good_placement_hides_no_collapsed_one() {
    let placed =
        |gb_s, placement| changed(run(H100, 1, &[(8 * GIB, gb_s)]), |row| row.cell.placement = placement);
    let mut node = placed(480.0, Placement::ALL[0]);
    node.rows.extend(placed(200.0, Placement::ALL[1]).rows);
    let mut figures = Figures::default();
    assert_eq!(outcome(&node, &figures).0, Standing::Low);
    figures.add_run(&node).unwrap();
    assert_eq!(outcome(&node, &figures).0, Standing::AsExpected);
}

#[test]
fn one_rank_reaches_no_figure() {
    let alone = changed(run(H100, 1, &[(8 * GIB, 480.0)]), |row| row.cell.ranks = 1);
    let below = judge(&["expected".parse().unwrap()], &alone, &Figures::default());
    assert_eq!(below[0].to_string(), "no figure holds for allreduce on 1 x H100 on 1 node");
}

#[test]
fn a_slow_setting_or_operation_is_no_fault_of_the_machine() {
    let changes: [fn(&mut Row); 4] = [
        |row| row.cell.channels = Some(1),
        |row| row.cell.algorithm = AlgorithmId::BuiltIn(Algorithm::Tree),
        |row| row.cell.op = Some(ReduceOp::Prod),
        |row| row.cell.bytes += 4,
    ];
    for change in changes {
        let mut run = changed(run(H100, 1, &[(8 * GIB, 100.0)]), change);
        assert_eq!(outcome(&run, &Figures::default()).0, Standing::OtherSettings);
        run.rows.extend(self::run(H100, 1, &[(8 * GIB, 480.0)]).rows);
        assert_eq!(outcome(&run, &Figures::default()).0, Standing::AsExpected);
    }
}

#[test]
fn a_good_repeat_type_or_forced_setting_hides_no_slow_one() {
    let changes: [fn(&mut Row); 3] =
        [|_| {}, |row| row.cell.dtype = DataType::Bf16, |row| row.cell.channels = Some(32)];
    for change in changes {
        let mut run = changed(run(H100, 1, &[(8 * GIB, 480.0)]), change);
        run.rows.extend(self::run(H100, 1, &[(8 * GIB, 300.0)]).rows);
        assert_eq!(outcome(&run, &Figures::default()).0, Standing::Low);
    }
}

#[test]
fn a_users_table_comes_before_the_published_figures() {
    let node = run(H100, 1, &[(8 * GIB, 365.0)]);
    let figures = table("gpu;gpus_per_node;nodes;collective;busbw_gb_s\nnvidia h100;8;1;all_reduce;370,4\n");
    assert_eq!(outcome(&node, &figures), (Standing::AsExpected, 8 * GIB, Some(370.0)));
    assert_eq!(assess(&node, &figures).bandwidth[0].source, Some("own.csv"));

    let small = table("gpus_per_node,nodes,collective,size_bytes,busbw_gb_s\n8,1,allreduce,64M,200\n");
    let up_to = |bytes| outcome(&run(H100, 1, &[(64 * MIB, 200.0), (bytes, 300.0)]), &small);
    assert_eq!(up_to(128 * MIB), (Standing::AsExpected, 64 * MIB, Some(200.0)));
    assert_eq!(up_to(8 * GIB), (Standing::Low, 8 * GIB, Some(484.0)));

    let other = table("gpu,gpus_per_node,nodes,collective,busbw_gb_s\nA100,8,1,allreduce,230\n");
    assert_eq!(outcome(&node, &other), (Standing::Low, 8 * GIB, Some(484.0)));
    assert!(assess(&node, &other).notes.iter().any(|note| note.starts_with("Nothing in own.csv")));

    for row in ["8,1,allreduce,0", "8,1,allreduce,nan", "0,1,allreduce,9", "65536,65536,allreduce,9", ""] {
        let text = format!("gpus_per_node,nodes,collective,busbw_gb_s\n{row}\n");
        assert!(Figures::default().add_table("own.csv".as_ref(), &text).is_err(), "{row}");
    }
    let misspelt = "gpus_per_node,nodes,collective,busbw_gb_s,size\n8,1,allreduce,40,1M\n";
    let refusal = Figures::default().add_table("own.csv".as_ref(), misspelt).unwrap_err();
    assert!(refusal.to_string().contains("unknown column `size`"), "{refusal}");
}

#[test]
fn a_known_good_run_holds_at_its_own_sizes() {
    let mut figures = Figures::default();
    figures.add_run(&run(H100, 2, &[(MIB, 20.0), (128 * MIB, 200.0), (256 * MIB, 180.0)])).unwrap();
    for (gpu, rates, expected) in [
        (H100, &[(256 * MIB, 175.0)][..], (Standing::AsExpected, 256 * MIB, Some(180.0))),
        ("", &[(256 * MIB, 160.0)], (Standing::Low, 256 * MIB, Some(180.0))),
        (H100, &[(8 * GIB, 190.0)], (Standing::OtherSizes, 8 * GIB, None)),
        ("NVIDIA H200", &[(256 * MIB, 160.0)], (Standing::NoFigure, 256 * MIB, None)),
    ] {
        assert_eq!(outcome(&run(gpu, 2, rates), &figures), expected, "{gpu} {rates:?}");
    }
}

#[test]
fn real_bytes_are_given_where_bus_bandwidth_overstates_them() {
    let traffic = |run: Run| {
        let traffic = assess(&run, &Figures::default()).bandwidth.remove(0).traffic?;
        Some((traffic.link, traffic.bytes, traffic.gb_s.round()))
    };
    assert_eq!(traffic(run(H100, 1, &[(8 * GIB, 480.0)])), Some((Link::Gpu, 9 * GIB, 309.0)));
    assert_eq!(traffic(run(H100, 1, &[(8 * GIB, 365.0)])), None);
    let pair = || run(H100, 2, &[(8 * GIB, 480.0)]);
    assert_eq!(traffic(pair()), Some((Link::Node, 8 * GIB, 256.0)));
    let ring = Some(AlgorithmId::BuiltIn(Algorithm::Ring));
    assert_eq!(traffic(changed(pair(), |row| row.used.algorithm = ring.clone())), None);
    let exchange = changed(pair(), |row| row.cell.collective = Collective::AllToAll);
    assert_eq!(traffic(exchange), Some((Link::Nic, 4 * GIB, 128.0)));
}

#[test]
fn floors_hold_at_one_size_or_come_from_the_figures() {
    let below = |gpu, floors: &str| {
        let floors = Vec::from_iter(floors.split(',').map(|text| text.parse().unwrap()));
        let all = judge(&floors, &run(gpu, 1, &[(MIB, 40.0), (8 * GIB, 365.0)]), &Figures::default());
        Vec::from_iter(all.iter().map(|it| it.to_string().replace("nccl allreduce, 8 ranks (n0), ", "")))
    };
    assert_eq!(below(H100, "300,39@1M"), [""; 0]);
    assert_eq!(below(H100, "300,41@1M"), ["at 1 MiB: at most 40.000 GB/s, below 41"]);
    assert_eq!(below(H100, "1@2M"), ["at 2 MiB: no cell has a time, so nothing reached 1 GB/s"]);
    for floor in ["expected", "expected-if-known", "expected@8G"] {
        assert_eq!(
            below(H100, floor),
            ["at 8 GiB: at most 365.000 GB/s, below 459.800, where 484.00 is expected. Probably NVLS is off"]
        );
    }
    assert_eq!(below("NVIDIA L40S", "expected"), ["no figure holds for allreduce on 8 x L40S on 1 node"]);
    assert_eq!(below("NVIDIA L40S", "expected-if-known"), [""; 0]);
    assert_eq!(below(H100, "expected-if-known@2M"), ["allreduce has no time at 2 MiB on n0"]);
}
