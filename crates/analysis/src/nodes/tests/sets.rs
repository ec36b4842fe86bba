//! Clusters whose nodes are slow only across switches, and large clusters with much scatter.

use fastrand::Rng;

use super::*;

fn number(node: &str) -> u32 {
    node.trim_start_matches("gpu").trim_end_matches(".example").parse().unwrap()
}

/// One row for each group, with an interval of 2% either way. Its speed is off by a normal `scatter`.
fn scattered(
    cluster: &Cluster,
    splits: &str,
    scatter: f64,
    rng: &mut Rng,
    speed: impl Fn(&[u32]) -> f64,
) -> Run {
    let devices = cluster.devices();
    let divide = |split: &str| Nodes::of(&devices).divide(split.parse().unwrap(), cluster.rounds).unwrap();
    let rows = splits.split(' ').flat_map(divide).flatten().map(|team| {
        let normal = (-2.0 * (1.0 - rng.f64()).ln()).sqrt() * (std::f64::consts::TAU * rng.f64()).cos();
        let nodes = Vec::from_iter(team.location.nodes.iter().map(|node| number(node)));
        let speed = cluster.speed(&team) * speed(&nodes);
        row(&team, 1 << 30, (speed > 0.0).then(|| 4000.0 / speed * (scatter * normal).exp()), 0.04)
    });
    let mut run = Run::of_rows(rows.collect());
    run.info.devices = devices;
    run
}

/// Each node's set, with at least three nodes in each.
fn deal(rng: &mut Rng, nodes: u32, sets: u32) -> Vec<u32> {
    let mut set_of =
        Vec::from_iter((0..nodes).map(|node| if node < 3 * sets { node % sets } else { rng.u32(..sets) }));
    rng.shuffle(&mut set_of);
    set_of
}

/// The sets that were found, each by the numbers of its nodes.
fn found_sets(run: &Run) -> BTreeSet<BTreeSet<u32>> {
    let sets = Checkup::of(run).findings.into_iter().flat_map(|finding| finding.sets);
    sets.map(|set| set.iter().map(|node| number(node)).collect()).collect()
}

fn planted_sets(set_of: &[u32], keep: impl Fn(u32) -> bool) -> BTreeSet<BTreeSet<u32>> {
    let by_set = crate::grouped(set_of.iter().zip(0..).filter(|&(_, node)| keep(node)));
    by_set.into_values().map(BTreeSet::from_iter).collect()
}

#[test]
fn any_number_of_sets_is_found_among_missing_dead_and_lucky_pairs_and_beside_a_bad_node() {
    for seed in 0..120 {
        let mut rng = Rng::with_seed(seed);
        let sets = rng.u32(2..=6);
        let nodes = rng.u32(6 * sets..=8 * sets);
        let mut set_of = Vec::from_iter((0..nodes).map(|node| node % sets));
        rng.shuffle(&mut set_of);
        // A failure that more than three quarters of the groups share is another finding.
        let shares = &[0.3, 0.55, 0.0][..if sets > 3 { 2 } else { 3 }];
        let (share, bad) = (shares[rng.usize(..shares.len())], rng.bool().then(|| rng.u32(..nodes)));
        let faults = Vec::from_iter(bad.map(|node| Fault::Uplink(node, 0.4)));
        let cluster = Cluster { rounds: u32::MAX, ..Cluster::new(nodes, 1, &faults) };
        let speed =
            |pair: &[u32]| match Rng::with_seed(seed << 20 | u64::from(pair[0] << 10 | pair[1])).u32(..50) {
                _ if set_of[pair[0] as usize] == set_of[pair[1] as usize] => 1.0,
                0 => 1.0,
                1 => 0.0,
                _ => share,
            };
        let mut run = scattered(&cluster, "pairs", [0.005, 0.03][rng.usize(..2)], &mut rng, speed);
        run.rows.retain(|_| rng.f64() > 0.1);
        assert_eq!(found_sets(&run), planted_sets(&set_of, |node| Some(node) != bad), "seed {seed}");
        assert_eq!(verdict(&run).0, Vec::from_iter(bad), "seed {seed}");
    }
}

#[test]
fn the_smallest_sets_and_mild_ones_are_found_and_clear_their_nodes() {
    for (nodes, first, share) in [(4, 2, 0.5), (6, 3, 0.5), (17, 2, 0.5), (64, 4, 0.7), (17, 8, 0.87)] {
        let cluster = Cluster { rounds: u32::MAX, ..Cluster::new(nodes, 1, &[]) };
        let speed = |pair: &[u32]| if (pair[0] < first) == (pair[1] < first) { 1.0 } else { share };
        let mut run = scattered(&cluster, "pairs", 0.003, &mut Rng::with_seed(0), speed);
        // As in logs.
        run.rows.iter_mut().for_each(|row| row.location.round = None);
        let sets = BTreeSet::from([(0..first).collect(), (first..nodes).collect()]);
        assert_eq!(
            (found_sets(&run), named(&run).len(), verdict(&run)),
            (sets, 1, (vec![], true)),
            "{nodes}"
        );
    }
}

#[test]
fn after_three_rounds_two_sets_are_found_and_more_convict_no_node() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (nodes, sets) = ([32, 64, 256][rng.usize(..3)], 2 + seed as u32 % 3);
        let mut set_of = deal(&mut rng, nodes, sets);
        if rng.bool() {
            set_of.sort_unstable();
        }
        let speed =
            |pair: &[u32]| if set_of[pair[0] as usize] == set_of[pair[1] as usize] { 1.0 } else { 0.5 };
        let run = scattered(&Cluster::new(nodes, 1, &[]), "pairs", 0.01, &mut rng, speed);
        let (found, planted) = (found_sets(&run), planted_sets(&set_of, |_| true));
        assert!(found.iter().all(|set| planted.iter().any(|whole| set.is_subset(whole))), "seed {seed}");
        assert!(sets > 2 || nodes < 64 || found.len() == 2, "seed {seed}: {:?}", named(&run));
        assert!(verdict(&run).0.is_empty() && !named(&run).is_empty(), "seed {seed}: {:?}", named(&run));
    }
}

#[test]
fn sets_on_one_rail_name_it() {
    let cluster = Cluster { rounds: u32::MAX, ..Cluster::new(8, 4, &[]) };
    let mut run = scattered(&cluster, "rail-pairs", 0.0, &mut Rng::with_seed(0), |_| 1.0);
    let is_across = |row: &Row| (0..4).filter(|&node| has_node(row, node)).count() == 1;
    run.rows
        .iter_mut()
        .filter(|row| row.location.rail == Some(2) && is_across(row))
        .for_each(|row| slow_down(row, 2.0));
    let checkup = Checkup::of(&run);
    let start = "2 sets of nodes, of 4 each: 50% of the median on rail 2, only between the sets: in 16 of their 16 pairs";
    assert!(
        matches!(&checkup.findings[..], [only] if only.to_string().starts_with(start)),
        "{:?}",
        checkup.findings
    );
    assert_eq!((checkup.slowest_pairs.len(), checkup.slowest_pairs[0].rail), (10, Some(2)));
}

#[test]
fn bad_links_at_random_make_no_sets_and_convict_no_node() {
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let (nodes, rounds) = [(16, u32::MAX), (40, u32::MAX), (128, 3), (512, 3)][rng.usize(..4)];
        let share = [0.03, 0.1, 0.3][rng.usize(..3)];
        let cluster = Cluster { rounds, ..Cluster::new(nodes, 1, &[]) };
        let mut run = scattered(&cluster, "pairs", 0.01, &mut rng, |_| 1.0);
        run.rows.iter_mut().filter(|_| rng.f64() < share).for_each(|row| slow_down(row, 2.0));
        assert_eq!((found_sets(&run).len(), verdict(&run).0), (0, vec![]), "seed {seed}");
        assert!(share < 0.3 || named(&run).iter().any(|it| it.starts_with("shared ")), "seed {seed}");
    }
}

#[test]
fn false_alarms_do_not_grow_with_the_cluster() {
    for (nodes, splits) in [(8, "pairs"), (64, "node pairs"), (512, "node pairs"), (2048, "node pairs")] {
        let cluster = Cluster::new(nodes, 2, &[]);
        let is_cleared = |&seed: &u64| {
            let run = scattered(&cluster, splits, 0.08, &mut Rng::with_seed(seed), |_| 1.0);
            let checkup = Checkup::of(&run);
            assert_eq!(checkup.bad_hosts(), [""; 0], "seed {seed} of {nodes} nodes");
            checkup.findings.is_empty() && checkup.has_judged_all()
        };
        let cleared = (0..40).filter(is_cleared).count();
        assert!(cleared >= 39, "{cleared} of {nodes} nodes");
    }
}

#[test]
fn faults_still_show_among_2048_nodes_with_much_scatter() {
    let mut false_alarms = 0;
    for seed in 0..10 {
        let mut rng = Rng::with_seed(seed);
        let bad = [0, 700, 1400].map(|first| first + rng.u32(..600));
        let faults = [Fault::Uplink(bad[0], 0.65), Fault::Inside(bad[1], 0.55), Fault::Uplink(bad[2], 0.0)];
        let run = scattered(&Cluster::new(2048, 2, &faults), "node pairs", 0.08, &mut rng, |_| 1.0);
        let found = verdict(&run).0;
        assert!(bad.iter().all(|node| found.contains(node)), "seed {seed}: {found:?} of {bad:?}");
        false_alarms += found.len() - bad.len();
    }
    // One healthy node of these 20,480 draws 66% of the median by itself, which is over five deviations.
    assert!(false_alarms <= 1, "{false_alarms}");
    let cluster = Cluster::new(2048, 2, &[Fault::Uplink(9, 0.85)]);
    assert_eq!(named(&scattered(&cluster, "pairs", 0.01, &mut Rng::with_seed(0), |_| 1.0)), ["node gpu9"]);
}

#[test]
fn repeats_that_differ_everywhere_are_noise() {
    let with_spread = |factor: f64| {
        let mut run = Cluster { noise: 0.0, ..Cluster::new(8, 2, &[Fault::Inside(3, 0.8)]) }.run("node", 0);
        let mut again = run.rows.clone();
        again.iter_mut().for_each(|row| slow_down(row, factor));
        run.rows.extend(again);
        named(&run)
    };
    assert_eq!([with_spread(1.01), with_spread(1.2)], [vec!["node gpu3"], vec![]]);
}

#[test]
fn only_nodes_with_the_same_gpus_are_compared() {
    let faults = [4, 5, 6, 7, 8].map(|node| Fault::Inside(node, if node == 5 { 0.25 } else { 0.5 }));
    let mut run = Cluster::new(9, 2, &faults).run("node", 0);
    run.info.devices[8..].iter_mut().for_each(|it| it.name = if it.node < 8 { "A100" } else { "L40" }.into());
    let checkup = Checkup::of(&run);
    assert_eq!(checkup.bad_hosts(), ["gpu5"]);
    assert_eq!(checkup.not_judged, ["gpu8.example under `--split node`: no time that a like group has too"]);
    assert!(checkup.caveats[0].ends_with("A100 on 4 hosts, H100 on 4 hosts, L40 on gpu8.example."));
}
