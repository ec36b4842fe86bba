//! Made-up clusters with known faults, through the schedule that a sweep would follow.

mod sets;

use collbench_core::collective::{Collective, Placement, Transport};
use collbench_run::samples::measured;
use collbench_run::{Cell, DEFAULT_ROUNDS, Nodes, RankDevice, Row, RunInfo, Split, Status, Subcomm, Timing};

use super::floor::{Floor, judge};
use super::*;

const ALL_SPLITS: &str = "node rail pairs rail-pairs";

/// Each fault has the share of its speed that it leaves. 0 hangs.
#[derive(Clone, Copy)]
enum Fault {
    /// On all of a node's NICs.
    Uplink(u32, f64),
    /// Between a node's own GPUs, which rails never use.
    Inside(u32, f64),
    Nic(u32, u32, f64),
    /// In every group that has it.
    Gpu(u32, u32, f64),
    Link(u32, u32, f64),
}

struct Cluster {
    nodes: u32,
    gpus: u32,
    rounds: u32,
    /// Each group's and each row's time is off by up to this share.
    noise: f64,
    faults: Vec<Fault>,
}

impl Cluster {
    fn new(nodes: u32, gpus: u32, faults: &[Fault]) -> Self {
        Self { nodes, gpus, rounds: DEFAULT_ROUNDS, noise: 0.03, faults: faults.into() }
    }

    fn devices(&self) -> Vec<RankDevice> {
        let device = |rank| RankDevice {
            rank,
            node: rank / self.gpus,
            host: format!("gpu{}.example", rank / self.gpus),
            name: "H100".into(),
            ordinal: Some(rank % self.gpus),
            nic: Some(format!("mlx5_{}", rank % self.gpus)),
        };
        (0..self.nodes * self.gpus).map(device).collect()
    }

    /// The `nth` partner of a node.
    fn partner(&self, node: u32, nth: usize) -> u32 {
        let devices = self.devices();
        let teams = Nodes::of(&devices).divide(Split::Pairs, self.rounds).unwrap().remove(nth);
        let own = teams.iter().find(|team| team.ranks.contains(&(node * self.gpus))).unwrap();
        own.ranks.iter().map(|rank| rank / self.gpus).find(|&other| other != node).unwrap()
    }

    /// A ring moves at the pace of the worst thing that it uses.
    fn speed(&self, team: &Subcomm) -> f64 {
        let has = |node: u32| team.ranks.iter().any(|rank| rank / self.gpus == node);
        let (nodes, rail) = (team.location.nodes.len(), team.location.rail);
        let share = |fault: &Fault| match *fault {
            Fault::Uplink(node, share) if has(node) && nodes > 1 => share,
            Fault::Inside(node, share) if has(node) && rail.is_none() => share,
            Fault::Nic(node, nic, share) if has(node) && nodes > 1 && rail.is_none_or(|it| it == nic) => {
                share
            }
            Fault::Gpu(node, gpu, share) if team.ranks.contains(&(node * self.gpus + gpu)) => share,
            Fault::Link(one, other, share) if has(one) && has(other) && nodes == 2 => share,
            _ => 1.0,
        };
        self.faults.iter().map(share).fold(1.0, f64::min)
    }

    fn run(&self, splits: &str, seed: u64) -> Run {
        let (devices, mut rng, mut rows) = (self.devices(), fastrand::Rng::with_seed(seed), Vec::new());
        let mut jitter = || 1.0 + self.noise * (2.0 * rng.f64() - 1.0);
        let divide = |split: &str| Nodes::of(&devices).divide(split.parse().unwrap(), self.rounds).unwrap();
        for team in splits.split(' ').flat_map(divide).flatten() {
            let speed = self.speed(&team) * jitter();
            // At the small size healthy groups differ threefold, which must not count.
            let latency_us = 20.0 * jitter().powf(0.6 / self.noise.max(0.03));
            for (bytes, time_us) in [(1 << 10, latency_us), (1 << 30, 4000.0 / speed * jitter())] {
                rows.push(row(&team, bytes, Some(time_us).filter(|_| speed > 0.0), self.noise));
            }
        }
        let mut run = Run::of_rows(rows);
        run.info = RunInfo { devices, ..RunInfo::default() };
        run
    }

    /// Each finding's kind and name, in order of those.
    fn named(&self, splits: &str) -> Vec<String> {
        named(&self.run(splits, 1))
    }
}

fn row(team: &Subcomm, bytes: u64, time_us: Option<f64>, noise: f64) -> Row {
    let mut row = measured(0, Vec::new()).row;
    let (ranks, nodes) = (team.ranks.len() as u32, team.location.nodes.len() as u32);
    row.cell =
        Cell { split: team.split, group: team.group, engine: Engine::Nccl, ranks, nodes, bytes, ..row.cell };
    (row.used.transport, row.virtual_nodes) = (None, false);
    let timing = |time_us: f64| Timing {
        low_us: time_us * (1.0 - noise / 2.0),
        high_us: time_us * (1.0 + noise / 2.0),
        ..Timing::without_samples(time_us)
    };
    let status = if time_us.is_some() { Status::Ok } else { Status::Timeout };
    Row { location: team.location.clone(), timing: time_us.map(timing), status, ..row }
}

fn named(run: &Run) -> Vec<String> {
    let name = |finding: &Finding| format!("{} {}", finding.kind, finding.name.replace(".example", ""));
    BTreeSet::from_iter(Checkup::of(run).findings.iter().map(name)).into_iter().collect()
}

/// The numbers of the bad hosts, and whether all others are cleared.
fn verdict(run: &Run) -> (Vec<u32>, bool) {
    let checkup = Checkup::of(run);
    let hosts = BTreeSet::from_iter(checkup.bad_hosts().iter().map(|host| host[3..].parse().unwrap()));
    (hosts.into_iter().collect(), checkup.has_judged_all())
}

fn has_node(row: &Row, node: u32) -> bool {
    row.location.nodes.contains(&format!("gpu{node}.example"))
}

fn slow_down(row: &mut Row, factor: f64) {
    let timing = row.timing.as_mut().unwrap();
    [&mut timing.low_us, &mut timing.median_us, &mut timing.high_us].into_iter().for_each(|it| *it *= factor);
}

#[test]
fn a_bad_node_nic_and_link_among_512_nodes_are_told_apart() {
    let mut cluster = Cluster::new(512, 8, &[]);
    assert_eq!(cluster.named(ALL_SPLITS), [""; 0]);
    let partner = cluster.partner(40, 1);
    cluster.faults = vec![Fault::Uplink(300, 0.4), Fault::Nic(17, 3, 0.52), Fault::Link(40, partner, 0.6)];
    let run = cluster.run(ALL_SPLITS, 2);
    let link = format!("link the link between gpu40 and gpu{partner}");
    assert_eq!(named(&run), [&link, "nic gpu17, mlx5_3", "node gpu300"]);

    let checkup = Checkup::of(&run);
    assert_eq!(checkup.bad_hosts(), ["gpu17", "gpu300"]);
    let ends = Vec::from_iter(checkup.findings.iter().map(|finding| (finding.rank, finding.peer)));
    assert_eq!(ends, [(Some(2400), None), (Some(139), None), (Some(320), Some(partner * 8))]);
    assert!(checkup.caveats[0].starts_with("768 of 130816 pairs ran"), "{:?}", checkup.caveats);
}

#[test]
fn nodes_rails_and_pairs_alone_tell_them_apart_too() {
    let mut cluster = Cluster { noise: 0.0, ..Cluster::new(512, 8, &[]) };
    let partner = cluster.partner(40, 2);
    cluster.faults = vec![Fault::Inside(300, 0.4), Fault::Nic(17, 3, 0.52), Fault::Link(40, partner, 0.6)];
    let run = cluster.run("node rail pairs", 0);
    let lines =
        Vec::from_iter(Checkup::of(&run).findings.iter().map(|it| it.to_string().replace(".example", "")));
    let link = format!(
        "the link between gpu40 and gpu{partner}: 60% of the median, though each of them is normal with other partners"
    );
    let node =
        "gpu300: 40% of the median, slow with each of 3 partners; 40% of the median among its own ranks";
    assert_eq!(lines, [node, "gpu17, mlx5_3: 52% of the median, slow with each of 3 partners", &link]);
}

#[test]
fn a_nic_is_named_only_where_the_rails_tell_which_and_its_gpu_is_cleared() {
    let cluster = |faults: &[Fault]| Cluster::new(32, 4, faults);
    let two_nics = cluster(&[Fault::Nic(3, 0, 0.5), Fault::Nic(9, 2, 0.5)]);
    assert_eq!(two_nics.named("node rail pairs"), ["node gpu3", "node gpu9"]);
    assert_eq!(two_nics.named("node rail-pairs"), ["nic gpu3, mlx5_0", "nic gpu9, mlx5_2"]);
    assert_eq!(two_nics.named("rail-pairs"), ["node gpu3", "node gpu9"]);
    assert_eq!(two_nics.named("rail"), ["group rail 0", "group rail 2"]);
    assert_eq!(cluster(&[Fault::Uplink(3, 0.5)]).named("node rail pairs"), ["node gpu3"]);
    assert_eq!(cluster(&[Fault::Uplink(3, 0.5)]).named("rail-pairs"), ["node gpu3"]);
    assert_eq!(cluster(&[Fault::Nic(3, 1, 0.0)]).named(ALL_SPLITS), ["nic gpu3, mlx5_1"]);

    let mut over_tcp = cluster(&[Fault::Nic(3, 1, 0.5)]).run("node rail-pairs", 0);
    over_tcp.rows.iter_mut().for_each(|row| row.used.transport = Some(Transport::Tcp));
    assert_eq!(named(&over_tcp), ["node gpu3"]);
}

#[test]
fn a_slow_gpu_is_never_taken_for_its_nic() {
    for splits in [ALL_SPLITS, "rail-pairs", "rail pairs", "node rail pairs", "pairs rail-pairs"] {
        let run = Cluster::new(16, 4, &[Fault::Gpu(3, 1, 0.5)]).run(splits, 0);
        let found =
            Vec::from_iter(Checkup::of(&run).findings.into_iter().map(|it| (it.kind, it.name, it.nic)));
        assert_eq!(found, [(Kind::Node, "gpu3.example".into(), None)], "{splits}");
    }
    // The node's own group is slow too, but too unsteady to be named for that.
    let mut run = Cluster::new(16, 4, &[Fault::Gpu(3, 1, 0.5)]).run("node rail-pairs", 0);
    let own = run.rows.iter_mut().filter(|row| (row.cell.split, row.cell.group) == (Split::Node, 3));
    own.flat_map(|row| &mut row.timing).for_each(|timing| timing.low_us /= 2.0);
    let found = Vec::from_iter(Checkup::of(&run).findings.into_iter().map(|it| (it.kind, it.rank)));
    assert_eq!(found, [(Kind::Node, Some(13))]);
}

#[test]
fn any_two_bad_nodes_of_a_small_cluster_are_named_and_no_other() {
    for nodes in [6, 8, 9, 12] {
        for (one, other) in (0..nodes).flat_map(|high| (0..high).map(move |low| (low, high))) {
            let found =
                Cluster::new(nodes, 1, &[Fault::Uplink(one, 0.75), Fault::Uplink(other, 0.3)]).named("pairs");
            let expected = BTreeSet::from([one, other].map(|node| format!("node gpu{node}")));
            assert_eq!(BTreeSet::from_iter(found), expected, "of {nodes}");
        }
    }
}

#[test]
fn a_rack_behind_a_bad_switch_is_named_whole() {
    let rack = Vec::from_iter((64..96).map(|node| Fault::Uplink(node, 0.5)));
    let expected = Vec::from_iter((64..96).map(|node| format!("node gpu{node}")));
    assert_eq!(Cluster::new(512, 1, &rack).named("pairs"), expected);
}

#[test]
fn noise_names_nobody() {
    for (seed, noise) in (0..60).zip([0.01, 0.03, 0.1].into_iter().cycle()) {
        let run = Cluster { noise, ..Cluster::new(8, 2, &[]) }.run(ALL_SPLITS, seed);
        assert_eq!(named(&run), [""; 0], "with a noise of {noise}");
    }
}

#[test]
fn one_unsteady_pair_is_no_bad_link() {
    let cluster = Cluster::new(8, 1, &[]);
    let mut run = Cluster::new(8, 1, &[Fault::Link(0, cluster.partner(0, 0), 0.5)]).run("pairs", 0);
    assert_eq!(named(&run).len(), 1);
    for timing in run.rows.iter_mut().flat_map(|row| &mut row.timing).filter(|it| it.median_us > 6000.0) {
        timing.high_us *= 2.0;
    }
    assert_eq!(named(&run), [""; 0]);
}

#[test]
fn too_few_rounds_leave_a_pair_undecided() {
    let cluster = Cluster { rounds: 1, ..Cluster::new(8, 1, &[Fault::Uplink(0, 0.5)]) };
    let run = cluster.run("pairs", 0);
    assert_eq!(named(&run), [format!("pair gpu0 and gpu{}", cluster.partner(0, 0))]);
    assert_eq!(verdict(&run), (vec![], false));
    assert!(!Checkup::of(&Cluster::new(2, 1, &[]).run("pairs", 0)).has_evidence());
}

#[test]
fn a_lost_node_is_named_from_one_row_and_a_bad_setting_names_no_host() {
    let mut run = Cluster::new(8, 1, &[]).run("pairs", 0);
    let wrong = |row: &Row| Row {
        cell: Cell { protocol: None, ..row.cell.clone() },
        status: Status::Wrong,
        timing: None,
        ..row.clone()
    };
    run.rows.extend(Vec::from_iter(run.rows.iter().map(wrong)));
    assert_eq!((named(&run), verdict(&run)), (vec!["shared every node".into()], (vec![], false)));
    let last = run.rows.iter_mut().rfind(|row| row.timing.is_some()).unwrap();
    (last.status, last.timing, last.location.lost) = (Status::Failed, None, last.location.nodes[1..].into());
    let lost = format!("node {}", last.location.lost[0].replace(".example", ""));
    assert_eq!(named(&run), [&lost, "shared every node"]);
}

#[test]
fn every_group_must_reach_its_splits_floor() {
    let run = Cluster { noise: 0.0, ..Cluster::new(4, 2, &[Fault::Inside(2, 0.5)]) }.run("node pairs", 0);
    let below = |floors: &str| {
        let floors = Vec::from_iter(floors.split(',').map(|text| text.parse().unwrap()));
        Vec::from_iter(judge(&floors, &run, &Default::default()).iter().map(ToString::to_string))
    };
    // Healthy nodes reach 268 GB/s, and healthy pairs 403.
    assert_eq!(below("130"), [""; 0]);
    assert_eq!(
        below("200"),
        ["nccl allreduce, split node, group 2 (gpu2.example): at most 134.218 GB/s, below 200"]
    );
    assert_eq!((below("400,node=100").len(), below("pairs=404").len()), (3, 6));
    assert_eq!(below("rail=1"), ["no cell ran under --split rail, so nothing reached 1 GB/s"]);
    assert!(["0", "nan", "fast", "piars=1", "node="].iter().all(|text| text.parse::<Floor>().is_err()));
}

const COLLECTIVES: [Collective; 3] = [Collective::AllReduce, Collective::AllGather, Collective::AllToAll];
const SIZES: [u64; 5] = [1 << 10, 1 << 20, 1 << 28, 1 << 29, 1 << 30];

/// A healthy run of several collectives, sizes and both placements, in any order, with intervals or without.
fn wide_run(rng: &mut fastrand::Rng, nodes: u32, splits: &str) -> Run {
    let (noise, has_intervals) = ([0.005, 0.02, 0.05][rng.usize(..3)], rng.bool());
    let mut run = Cluster { noise, ..Cluster::new(nodes, 2, &[]) }.run(splits, rng.u64(..));
    for group in std::mem::take(&mut run.rows).into_iter().filter(|row| row.cell.bytes == 1 << 30) {
        for (collective, bytes) in COLLECTIVES.into_iter().flat_map(|it| SIZES.map(|bytes| (it, bytes))) {
            for placement in [Placement::Out, Placement::In] {
                let cell = Cell { collective, bytes, placement, ..group.cell.clone() };
                let mut row = Row { cell, ..group.clone() };
                let jitter = if bytes < 1 << 28 { 0.5 } else { noise } * (2.0 * rng.f64() - 1.0);
                slow_down(&mut row, (0.005 + bytes as f64 / 1e9) * jitter.exp());
                row.timing = row
                    .timing
                    .map(|it| if has_intervals { it } else { Timing::without_samples(it.median_us) });
                run.rows.push(row);
            }
        }
    }
    rng.shuffle(&mut run.rows);
    run
}

#[test]
fn healthy_clusters_are_cleared_and_a_node_that_is_slow_anywhere_is_named() {
    for seed in 0..150 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (nodes, splits) = (rng.u32(4..=12), ["node", "pairs", "node pairs"][rng.usize(..3)]);
        let mut run = wide_run(&mut rng, nodes, splits);
        assert_eq!((named(&run), verdict(&run)), (vec![], (vec![], true)), "seed {seed}");

        let (node, collective, bytes) =
            (rng.u32(..nodes), COLLECTIVES[rng.usize(..3)], SIZES[rng.usize(..5)]);
        let (only_collective, only_bytes, factor) = match seed % 3 {
            0 => (None, Some(bytes), 30.0),
            1 => (Some(collective), Some(bytes.max(1 << 28)), 3.0),
            _ => (Some(collective), None, 2.0),
        };
        let is_hit = |row: &&mut Row| {
            has_node(row, node)
                && only_collective.is_none_or(|it| it == row.cell.collective)
                && only_bytes.is_none_or(|it| it == row.cell.bytes)
        };
        run.rows.iter_mut().filter(is_hit).for_each(|row| slow_down(row, factor));
        assert_eq!(named(&run), [format!("node gpu{node}")], "seed {seed}");
    }
}

#[test]
fn however_many_nodes_are_slow_no_good_one_is_named_and_no_bad_one_cleared() {
    for seed in 0..300 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (nodes, share) = (rng.u32(4..=24), [0.1, 0.4, 0.65][rng.usize(..3)]);
        let count = rng.usize(1..nodes as usize);
        let bad = BTreeSet::from_iter(rng.choose_multiple(0..nodes, count));
        let faults = Vec::from_iter(bad.iter().map(|&node| Fault::Gpu(node, 0, share)));
        let splits = ["node", "pairs", "node pairs"][rng.usize(..3)];
        let run = Cluster { noise: 0.01, ..Cluster::new(nodes, 2, &faults) }.run(splits, seed);
        let (found, is_complete) = verdict(&run);
        assert!(found.iter().all(|node| bad.contains(node)), "seed {seed}: {found:?} of {bad:?}");
        // If every pair has a bad node, all are alike, and only a floor can tell.
        if !run.rows.iter().all(|row| bad.iter().any(|&node| has_node(row, node))) {
            assert!(!is_complete || found.len() == bad.len(), "seed {seed}: {found:?} of {bad:?}");
        }
        if splits != "pairs" && 4 * count <= 3 * nodes as usize && count + 2 <= nodes as usize {
            assert_eq!(found.len(), count, "seed {seed}");
        }
    }
}

#[test]
fn slow_rounds_convict_nobody_and_do_not_hide_a_slow_node() {
    for (nodes, rounds) in
        [4, 7, 8, 32].into_iter().flat_map(|it| [(it, &[0][..]), (it, &[2]), (it, &[0, 1])])
    {
        let mut run = Cluster::new(nodes, 1, &[]).run("pairs", 0);
        let is_hit = |row: &&mut Row| rounds.contains(&row.location.round.unwrap());
        run.rows.iter_mut().filter(is_hit).for_each(|row| slow_down(row, 2.0));
        let mut expected =
            Vec::from_iter(rounds.iter().map(|round| format!("round round {round} of --split pairs")));
        let found = Vec::from_iter(named(&run).into_iter().filter(|it| !it.starts_with("pair ")));
        assert_eq!((found, verdict(&run)), (expected.clone(), (vec![], false)), "of {nodes}");
        if nodes >= 8 && rounds.len() == 1 {
            run.rows.iter_mut().filter(|row| has_node(row, 1)).for_each(|row| slow_down(row, 2.0));
            expected.insert(0, "node gpu1".into());
            assert_eq!(named(&run), expected, "of {nodes}");
        }
    }
}

#[test]
fn a_node_that_lacks_gpus_is_judged_by_its_bus_bandwidth() {
    for (splits, lost) in ["node", "pairs"].into_iter().flat_map(|it| [(it, 1), (it, 4)]) {
        let mut run = Cluster::new(6, 8, &[]).run(splits, 0);
        for row in run.rows.iter_mut().filter(|row| has_node(row, 2)) {
            let whole = row.cell.collective.bus_factor(row.cell.ranks);
            row.cell.ranks -= lost;
            row.cell.bytes -= row.cell.bytes % (16 * u64::from(row.cell.ranks));
            slow_down(row, row.cell.collective.bus_factor(row.cell.ranks) / whole);
        }
        // Its own test shows the GPU that it lacks, so it is not cleared either.
        assert_eq!(verdict(&run), (vec![], (splits, lost) != ("node", 1)), "{splits} {lost}");
        run.rows.iter_mut().filter(|row| has_node(row, 2)).for_each(|row| slow_down(row, 1.5));
        assert_eq!(verdict(&run), (vec![2], true), "{splits}");
    }
}

#[test]
fn a_node_that_was_not_measured_like_the_others_is_not_cleared() {
    let gaps = |change: &dyn Fn(&mut Vec<Row>)| {
        let mut run = wide_run(&mut fastrand::Rng::with_seed(0), 6, "node pairs");
        change(&mut run.rows);
        assert_eq!(verdict(&run), (vec![], false));
        Checkup::of(&run).not_judged.join("\n")
    };
    let alone = |row: &Row| row.cell.split == Split::Node && row.cell.group == 4;
    assert_eq!(
        gaps(&|rows| rows.retain(|row| !alone(row) || row.cell.collective != Collective::AllToAll)),
        "gpu4.example under `--split node`: no time in alltoall at 256 MiB"
    );
    assert_eq!(
        gaps(&|rows| rows.retain(|row| alone(row) || !has_node(row, 4))),
        "gpu4.example under `--split pairs`: never in a group"
    );
    let unsteady = gaps(&|rows| {
        for row in rows.iter_mut().filter(|row| alone(row)) {
            let time_us = row.timing.unwrap().median_us;
            row.timing = Some(Timing {
                low_us: time_us,
                high_us: 9.0 * time_us,
                ..Timing::without_samples(3.0 * time_us)
            });
        }
    });
    assert!(unsteady.starts_with("gpu4.example under `--split node`: far slower"), "{unsteady}");
    let noisy = gaps(&|rows| {
        for timing in
            rows.iter_mut().filter(|row| row.cell.split == Split::Pairs).flat_map(|row| &mut row.timing)
        {
            (timing.low_us, timing.high_us) = (timing.median_us / 2.0, timing.median_us * 2.0);
        }
    });
    assert!(noisy.starts_with("every node under `--split pairs`: the times are so unsteady"), "{noisy}");
}

#[test]
fn more_collectives_at_one_size_are_no_more_chances_of_a_false_alarm() {
    for seed in 0..100 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut run = Cluster { noise: 0.0, ..Cluster::new(8, 2, &[]) }.run("node", 0);
        for group in std::mem::take(&mut run.rows).into_iter().filter(|row| row.cell.bytes == 1 << 30) {
            for &collective in Collective::ALL {
                let mut row = Row { cell: Cell { collective, ..group.cell.clone() }, ..group.clone() };
                slow_down(&mut row, 0.88 + 0.24 * rng.f64());
                run.rows.push(row);
            }
        }
        assert_eq!(verdict(&run), (vec![], true), "seed {seed}");
    }
}

/// Eight nodes by themselves, from 8 B to 8 GiB in both placements. `factor` multiplies the times of node 3.
fn curves(algorithm: &str, factor: impl Fn(&Cell) -> f64) -> Vec<Row> {
    let (mut rows, mut rng) = (Vec::new(), fastrand::Rng::with_seed(4));
    for group in Cluster::new(8, 2, &[]).run("node", 0).rows.iter().filter(|row| row.cell.bytes == 1 << 30) {
        for (power, placement) in (3..34).flat_map(|power| [(power, Placement::Out), (power, Placement::In)])
        {
            let (bytes, algorithm) = (1 << power, algorithm.into());
            let cell = Cell {
                bytes,
                placement,
                algorithm,
                protocol: None,
                channels: None,
                threads: None,
                ..group.cell.clone()
            };
            let own = if has_node(group, 3) { factor(&cell) } else { 1.0 };
            let time_us = (20.0 + bytes as f64 / 4e5) * own * (0.98 + 0.04 * rng.f64());
            rows.push(Row { cell, timing: Some(Timing::without_samples(time_us)), ..group.clone() });
        }
    }
    rows
}

#[test]
fn a_fast_repeat_or_setting_clears_no_slow_node() {
    for (algorithms, factors, bad) in [
        (["auto", "auto"], [1.0, 1.0], &[][..]),
        (["auto", "auto"], [1.0, 10.0], &[3]),
        (["auto", "auto"], [2.0, 1.0], &[3]),
        (["auto", "ring"], [1.0, 1.0], &[]),
        (["auto", "ring"], [1.6, 1.0], &[3]),
        (["auto", "tree"], [1.0, 10.0], &[3]),
    ] {
        let rows = [0, 1].map(|at| curves(algorithms[at], |_| factors[at])).concat();
        assert_eq!(verdict(&Run::of_rows(rows)), (bad.into(), true), "{algorithms:?} {factors:?}");
    }
}

#[test]
fn a_node_that_is_slow_below_the_largest_sizes_is_named_and_a_late_call_is_not() {
    for (powers, is_in_both, factor, bad) in [
        (3..=30, true, 3.5, &[3][..]),
        (20..=22, true, 1.7, &[3]),
        (26..=26, true, 2.5, &[3]),
        (28..=28, false, 10.0, &[3]),
        (28..=28, false, 2.0, &[]),
        (12..=12, false, 10.0, &[]),
        (21..=22, true, 1.7, &[]),
        (3..=19, true, 3.0, &[3]),
        (8..=11, true, 2.3, &[3]),
        (8..=10, true, 2.3, &[]),
        (8..=11, false, 10.0, &[3]),
    ] {
        let is_hit = |cell: &Cell| {
            powers.contains(&cell.bytes.ilog2()) && (is_in_both || cell.placement == Placement::Out)
        };
        let run = Run::of_rows(curves("auto", |cell| if is_hit(cell) { factor } else { 1.0 }));
        assert_eq!(verdict(&run), (bad.into(), true), "{powers:?} {factor}");
    }
}

#[test]
fn slow_sizes_count_although_they_are_no_neighbours() {
    let rows = curves("auto", |cell| if [4, 8, 12, 16].contains(&cell.bytes.ilog2()) { 3.0 } else { 1.0 });
    assert_eq!(verdict(&Run::of_rows(rows)), (vec![3], true));
}

#[test]
fn no_late_call_explains_a_median_that_is_far_too_slow_in_one_placement() {
    let mut rows =
        curves("auto", |cell| if (cell.bytes, cell.placement) == (4096, Placement::In) { 10.0 } else { 1.0 });
    for timing in rows.iter_mut().flat_map(|row| &mut row.timing) {
        (timing.samples, timing.low_us, timing.high_us) =
            (6, 0.99 * timing.median_us, 1.01 * timing.median_us);
    }
    assert_eq!(verdict(&Run::of_rows(rows)), (vec![3], true));
}

#[test]
fn a_slow_round_beside_a_bad_node_convicts_no_other_node_or_link() {
    for (nodes, round) in (4..10).flat_map(|nodes| (0..3).map(move |round| (nodes, round))) {
        for bad in 0..nodes {
            let mut run = Cluster::new(nodes, 1, &[]).run("pairs", 0);
            let is_hit = |row: &&mut Row| row.location.round == Some(round) || has_node(row, bad);
            run.rows.iter_mut().filter(is_hit).for_each(|row| slow_down(row, 2.0));
            let ((found, is_complete), names) = (verdict(&run), named(&run));
            let is_right = found == [bad] || found.is_empty() && !is_complete;
            assert!(
                is_right && !names.concat().contains("link"),
                "{bad} of {nodes}, round {round}: {names:?}"
            );
        }
    }
}

#[test]
fn a_floor_holds_for_each_test_and_its_largest_size_but_not_for_each_setting() {
    let below = |rows: Vec<Row>| {
        let all = judge(&["300".parse().unwrap()], &Run::of_rows(rows), &Default::default());
        let line = |it: &floor::Shortfall| {
            it.to_string().replace("nccl allreduce, split node, group 3 (gpu3.example), ", "")
        };
        Vec::from_iter(all.iter().map(|it| line(it).split(": at most").next().unwrap().to_owned()))
    };
    let healthy = || curves("auto", |_| 1.0);
    let with_half = |factor: f64, most_bytes: u64| {
        let mut half = curves("auto", |_| factor);
        half.retain(|row| row.cell.bytes <= most_bytes);
        half.iter_mut().for_each(|row| row.cell.dtype = collbench_core::collective::DataType::F16);
        [healthy(), half].concat()
    };
    for rows in
        [[healthy(), curves("tree", |_| 9.0)].concat(), with_half(1.2, u64::MAX), with_half(1.0, 1024)]
    {
        assert_eq!(below(rows), [""; 0]);
    }
    assert_eq!(below(with_half(1.5, u64::MAX)), ["f16"]);
    let in_place_from = |bytes| {
        curves("auto", |it| if it.placement == Placement::In && it.bytes >= bytes { 3.0 } else { 1.0 })
    };
    assert_eq!([0, 1 << 32].map(in_place_from).map(below), [["in place, at 8 GiB"]; 2]);

    let mut short = healthy();
    short.retain(|row| !has_node(row, 2) || row.cell.bytes < 1 << 33);
    assert_eq!(below(short), ["gpu2.example under `--split node`: no time in allreduce at 8 GiB"]);
}

#[test]
fn a_node_that_is_a_little_slow_with_every_partner_is_never_cleared() {
    let mut run = Cluster { noise: 0.0, rounds: 2, ..Cluster::new(8, 1, &[]) }.run("pairs", 0);
    let is_hit = |row: &&mut Row| row.location.round == Some(0) || has_node(row, 1);
    run.rows.iter_mut().filter(is_hit).for_each(|row| slow_down(row, 1.14));
    assert_eq!(verdict(&run), (vec![], false));
}
