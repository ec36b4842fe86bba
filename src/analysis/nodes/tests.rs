//! Made-up clusters with known faults, through the schedule that a sweep would follow.

use super::floor::{Floor, shortfalls};
use super::*;
use crate::collective::Transport;
use crate::run::samples::measured;
use crate::run::{Cell, RankDevice, Row, RunInfo, Split, Status, StoredDevice, Timing};
use crate::sweep::{DEFAULT_ROUNDS, Nodes, Team};

const ALL_SPLITS: &str = "node rail pairs rail-pairs";

/// Each fault has the share of its speed that it leaves. 0 hangs.
#[derive(Clone, Copy)]
enum Fault {
    /// On all of a node's NICs.
    Uplink(u32, f64),
    /// Between a node's own GPUs, which rails never use.
    Inside(u32, f64),
    Nic(u32, u32, f64),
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
    fn speed(&self, team: &Team) -> f64 {
        let has = |node: u32| team.ranks.iter().any(|rank| rank / self.gpus == node);
        let (nodes, rail) = (team.venue.nodes.len(), team.venue.rail);
        let share = |fault: &Fault| match *fault {
            Fault::Uplink(node, share) if has(node) && nodes > 1 => share,
            Fault::Inside(node, share) if has(node) && rail.is_none() => share,
            Fault::Nic(node, nic, share) if has(node) && nodes > 1 && rail.is_none_or(|it| it == nic) => {
                share
            }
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
            // The small size is all noise, and must not count.
            for (bytes, time_us) in
                [(1 << 10, 20.0 * jitter().powi(20)), (1 << 30, 4000.0 / speed * jitter())]
            {
                rows.push(row(&team, bytes, Some(time_us).filter(|_| speed > 0.0), self.noise));
            }
        }
        let stored = |RankDevice { rank, node, host, name, ordinal, nic }| StoredDevice {
            rank,
            node,
            host,
            name,
            ordinal,
            nic,
        };
        let mut run = Run::of_rows(rows);
        run.info = RunInfo { devices: devices.into_iter().map(stored).collect(), ..RunInfo::default() };
        run
    }

    /// Each finding's kind and name, in order of those.
    fn named(&self, splits: &str) -> Vec<String> {
        named(&self.run(splits, 1))
    }
}

fn row(team: &Team, bytes: u64, time_us: Option<f64>, noise: f64) -> Row {
    let mut row = measured(0, Vec::new()).row;
    let (ranks, nodes) = (team.ranks.len() as u32, team.venue.nodes.len() as u32);
    row.cell =
        Cell { split: team.split, group: team.group, engine: Engine::Nccl, ranks, nodes, bytes, ..row.cell };
    row.used.transport = None;
    let timing = |time_us: f64| Timing {
        low_us: time_us * (1.0 - noise / 2.0),
        high_us: time_us * (1.0 + noise / 2.0),
        ..Timing::without_samples(time_us)
    };
    let status = if time_us.is_some() { Status::Ok } else { Status::Timeout };
    Row { venue: team.venue.clone(), timing: time_us.map(timing), status, ..row }
}

fn named(run: &Run) -> Vec<String> {
    let name = |finding: &Finding| format!("{} {}", finding.kind, finding.name.replace(".example", ""));
    BTreeSet::from_iter(Checkup::of(run).findings.iter().map(name)).into_iter().collect()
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
    assert_eq!(checkup.bad_hosts().unwrap(), ["gpu17", "gpu300"]);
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
fn a_nic_is_named_only_where_the_rails_can_tell() {
    let cluster = |faults: &[Fault]| Cluster::new(32, 4, faults);
    let two_nics = cluster(&[Fault::Nic(3, 0, 0.5), Fault::Nic(9, 2, 0.5)]);
    assert_eq!(two_nics.named("node rail pairs"), ["node gpu3", "node gpu9"]);
    assert_eq!(two_nics.named("rail-pairs"), ["nic gpu3, mlx5_0", "nic gpu9, mlx5_2"]);
    assert_eq!(two_nics.named("rail"), ["group rail 0", "group rail 2"]);
    assert_eq!(cluster(&[Fault::Uplink(3, 0.5)]).named("node rail pairs"), ["node gpu3"]);
    assert_eq!(cluster(&[Fault::Uplink(3, 0.5)]).named("rail-pairs"), ["node gpu3"]);
    assert_eq!(cluster(&[Fault::Nic(3, 1, 0.0)]).named(ALL_SPLITS), ["nic gpu3, mlx5_1"]);

    let mut over_tcp = cluster(&[Fault::Nic(3, 1, 0.5)]).run("rail-pairs", 0);
    over_tcp.rows.iter_mut().for_each(|row| row.used.transport = Some(Transport::Tcp));
    assert_eq!(named(&over_tcp), ["nic gpu3, rail 1"]);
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
    assert!(Checkup::of(&run).bad_hosts().unwrap().is_empty());
    assert!(Checkup::of(&Cluster::new(2, 1, &[]).run("pairs", 0)).bad_hosts().is_err());
}

#[test]
fn a_lost_node_is_named_from_one_row_and_a_bad_setting_names_nobody() {
    let mut run = Cluster::new(8, 1, &[]).run("pairs", 0);
    let wrong = |row: &Row| Row {
        cell: Cell { protocol: None, ..row.cell.clone() },
        status: Status::Wrong,
        timing: None,
        ..row.clone()
    };
    run.rows.extend(Vec::from_iter(run.rows.iter().map(wrong)));
    assert_eq!(named(&run), [""; 0]);
    let last = run.rows.iter_mut().rfind(|row| row.timing.is_some()).unwrap();
    (last.status, last.timing, last.venue.lost) = (Status::Failed, None, last.venue.nodes[1..].into());
    let lost = format!("node {}", last.venue.lost[0].replace(".example", ""));
    assert_eq!(named(&run), [lost]);
}

#[test]
fn every_group_must_reach_its_splits_floor() {
    let run = Cluster { noise: 0.0, ..Cluster::new(4, 2, &[Fault::Inside(2, 0.5)]) }.run("node pairs", 0);
    let below = |floors: &str| {
        let floors = Vec::from_iter(floors.split(',').map(|text| text.parse().unwrap()));
        Vec::from_iter(shortfalls(&floors, &run.rows).iter().map(ToString::to_string))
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
