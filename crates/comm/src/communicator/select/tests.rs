//! Selection on made-up hardware, and the engine's rings on a made-up host.

use std::time::Duration;

use Algorithm::{Direct, Ring, Tree};
use Collective::{AllGather, AllReduce, AllToAll, Broadcast};
use Protocol::{Ll, Ll128, Simple};
use collbench_core::settings::{self, Settings};
use collbench_core::threads::on_threads;
use collbench_topology::{Adapter, MadeUp, NetworkKind, Wiring};

use super::setup::Hardware;
use super::*;
use crate::job::Job;

const SHARED: Hardware = Hardware {
    own_gpu: None,
    sharing: 8,
    blocks: Some(16),
    is_in_job: false,
    has_ll128: true,
    network: NetworkKind::Sockets,
    without_p2p: &[],
};

/// Each rank's selector. Only rank 0 has the `settings`.
fn selectors<'a>(
    wiring: &Wiring,
    hardware: impl Fn(u32) -> Hardware<'a> + Sync,
    settings: &[(&str, &str)],
) -> Result<Vec<Selector>> {
    let make = |job: &Job| {
        let settings = Settings::of(if job.rank() == 0 { settings } else { &[] });
        Selector::on(job, hardware(job.rank()), wiring, &settings)
    };
    on_threads(&Job::local(wiring.ranks(), Duration::from_secs(60)), make).into_iter().collect()
}

/// The last rank's, of 8 that share a GPU.
fn shared(settings: &[(&str, &str)]) -> Selector {
    selectors(&Wiring::even(8, 1), |_| SHARED, settings).unwrap().pop().unwrap()
}

/// The last rank's, on copies of the made-up host. `ordinals` are each rank's GPU.
fn separate(made_up: &MadeUp, nodes: u32, ordinals: &[u32], settings: &[(&str, &str)]) -> Selector {
    let hardware = |rank: u32| Hardware {
        own_gpu: Some((&made_up.host, ordinals[rank as usize])),
        sharing: 1,
        blocks: Some(132),
        ..SHARED
    };
    selectors(&Wiring::even(ordinals.len() as u32, nodes), hardware, settings).unwrap().pop().unwrap()
}

fn totals(collective: Collective, bytes: u64) -> CallTotals {
    CallTotals { collective, bytes, calls: 1, in_place: false, zero_copy: true }
}

fn choice(selector: &Selector, collective: Collective, bytes: u64) -> (Algorithm, Protocol, u32) {
    let selection = selector.select(&[totals(collective, bytes)], &Options::default()).unwrap();
    (selection.algorithms[&collective], selection.protocol, selection.channels)
}

fn tuner_file(text: &str) -> (tempfile::NamedTempFile, String) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    let name = file.path().display().to_string();
    (file, name)
}

#[test]
fn a_tuner_comes_before_the_thresholds_and_those_before_the_model() {
    let (_file, name) = tuner_file(
        "allreduce,0,4096,nvls,simple,0,-1,-1\nallreduce,0,4096,ring,ll,1,2,-1\nallreduce,0,4096,tree,ll128,3,1,8\n\
         allreduce,4097,8192,ring,simple,64,-1,-1,2\nalltoall,0,-1,direct,ll128,0,-1,-1",
    );
    let selector = shared(&[(settings::TUNER_CONFIG_FILE, &name), (settings::LL_THRESHOLD, "65536")]);
    assert_eq!(choice(&selector, AllReduce, 4096), (Tree, Ll128, 3));
    assert_eq!(choice(&selector, AllReduce, 4097), (Ring, Ll, 2));
    assert_eq!(choice(&selector, AllReduce, 65537), (Ring, Simple, 16));
    assert_eq!(choice(&selector, AllToAll, 1 << 30), (Direct, Ll128, 16));
    assert_eq!(choice(&shared(&[]), AllReduce, 1 << 30), (Direct, Simple, 16));

    let pair =
        selector.select(&[CallTotals { calls: 2, ..totals(AllReduce, 8192) }], &Options::default()).unwrap();
    assert_eq!((pair.protocol, pair.channels, pair.notes), (Simple, 16, vec![format!("chosen by {name}:4")]));
    let narrow = selector.select(&[totals(AllGather, 8)], &Options::default()).unwrap();
    assert_eq!((narrow.protocol, narrow.threads), (Ll, Some(MIN_THREADS)));
    assert!(
        selector.outline.warnings[0]
            .ends_with(":1: the native engine passes over this rule: only NCCL has nvls")
    );
}

#[test]
fn what_the_caller_gives_stands() {
    let (_file, name) = tuner_file("allreduce,0,-1,tree,ll128,8,-1,-1");
    let selector = shared(&[(settings::TUNER_CONFIG_FILE, &name), (settings::ALGO, "^ring")]);
    let select = |algorithm, protocol, channels| {
        let options = Options { algorithm, protocol, channels, ..Options::default() };
        let selection = selector.select(&[totals(AllReduce, 1 << 30)], &options).unwrap();
        (selection.algorithms[&AllReduce], selection.protocol, selection.channels, selection.notes.len())
    };
    assert_eq!(select(Choice::BuiltIn(Ring), None, None), (Ring, Simple, 16, 0));
    assert_eq!(select(Choice::BuiltIn(Tree), None, Some(12)), (Tree, Ll128, 12, 1));
    assert_eq!(select(Choice::BuiltIn(Tree), Some(Ll128), Some(12)), (Tree, Ll128, 12, 0));
    assert_eq!(select(Choice::Auto(Vec::new()), None, Some(4)), (Tree, Ll128, 4, 1));
}

#[test]
fn restrictions_hold_for_each_collective_and_for_groups() {
    let selector =
        shared(&[(settings::ALGO, "^direct;allreduce:tree"), (settings::PROTO, "^LL;allgather:LL,LL128")]);
    assert!(matches!(choice(&selector, AllReduce, 8), (Tree, Ll128, _)));
    assert!(matches!(choice(&selector, AllGather, 8), (algorithm, Ll, _) if algorithm != Direct));
    assert!(matches!(choice(&selector, AllToAll, 8), (Direct, Ll, _)));
    let group =
        selector.select(&[totals(AllGather, 8), totals(AllReduce, 1 << 30)], &Options::default()).unwrap();
    assert_eq!((group.protocol, group.algorithms[&AllReduce]), (Ll128, Tree));

    let refusal = shared(&[(settings::ALGO, "Tree")]).select(&[totals(Broadcast, 8)], &Options::default());
    assert!(matches!(refusal, Err(Error::Unsupported(cause)) if cause.contains("no way to run broadcast")));
    let unsafe_ll128 = selectors(
        &Wiring::even(2, 1),
        |_| Hardware { has_ll128: false, ..SHARED },
        &[(settings::PROTO, "^LL")],
    );
    assert_eq!(choice(&unsafe_ll128.unwrap()[1], Broadcast, 8).1, Simple);
}

#[test]
fn a_bad_setting_stops_every_rank() {
    for (name, value, cause) in [
        (settings::ALGO, "rign", "NCCL_ALGO: unknown name `rign`"),
        (settings::LL_THRESHOLD, "1M", "NCCL_LL_THRESHOLD: \"1M\" is not a whole number"),
        (settings::TUNER_CONFIG_FILE, "absent.conf", "NCCL_TUNER_CONFIG_FILE: absent.conf: No such file"),
        (settings::TOPO_FILE, "absent.xml", "NCCL_TOPO_FILE: absent.xml: No such file"),
    ] {
        let refusal = selectors(&Wiring::even(4, 2), |_| SHARED, &[(name, value)]).err().unwrap().to_string();
        assert!(refusal.starts_with(cause), "{refusal}");
    }
}

#[test]
fn ranks_on_separate_gpus_get_the_searched_channels_and_their_ceiling() {
    let made_up = MadeUp::new(9);
    let selector = separate(&made_up, 1, &[0, 1, 2, 3], &[(settings::MAX_NCHANNELS, "16")]);
    let Outline { why, ceiling_gb_s, .. } = &selector.outline;
    assert_eq!(
        (why.as_str(), *ceiling_gb_s),
        ("searched 12, doubled to 24, cut to 16 by NCCL_MAX_NCHANNELS", Some(360.0))
    );
    let forced = Options { channels: Some(32), ..Options::default() };
    assert_eq!([&Options::default(), &forced].map(|options| selector.channels(options).count()), [16, 24]);
    assert_eq!(choice(&selector, AllReduce, 8), (Direct, Ll, 1));
    assert_eq!(choice(&selector, AllReduce, 1 << 30), (Direct, Simple, 16));
}

#[test]
fn confined_ranks_get_the_search_and_the_ceiling_of_the_links_that_they_have() {
    let mut made_up = MadeUp::new(9);
    made_up.host.gpus.iter_mut().for_each(|gpu| gpu.report.index = 0);
    let outline = |without_p2p| {
        let hardware =
            |rank| Hardware { own_gpu: Some((&made_up.host, rank)), sharing: 1, without_p2p, ..SHARED };
        let Outline { ceiling_gb_s, warnings, .. } =
            selectors(&Wiring::even(2, 1), hardware, &[]).unwrap().remove(1).outline;
        (ceiling_gb_s, warnings.len())
    };
    assert_eq!([outline(&[]), outline(&[(1, 0)])], [(Some(360.0), 0), (Some(20.0), 0)]);
}

#[test]
fn rings_keep_to_each_socket_whatever_the_order_of_the_ranks() {
    // Ranks 0 and 2 are on one switch, and 1 and 3 on the other.
    let selector = separate(&MadeUp::new(0), 1, &[0, 2, 1, 3], &[]);
    let channels = selector.channels(&Options::default());
    for channel in 0..channels.count() {
        let ring = channels.ring(channel);
        assert_eq!((0..4).filter(|&at| ring[at] % 2 != ring[(at + 1) % 4] % 2).count(), 2, "{ring:?}");
    }
    // All pairs would crowd the link between the sockets.
    let choices = [8, 1 << 30].map(|bytes| choice(&selector, AllGather, bytes));
    assert_eq!(choices, [(Direct, Ll, 1), (Ring, Simple, 4)]);
}

#[test]
fn over_a_fabric_each_ring_leaves_and_enters_by_the_card_beside_its_gpu() {
    let (made_up, wiring) = (MadeUp::new(9), Wiring::even(8, 2));
    let adapters = ["mlx5_0", "mlx5_1"].map(|name| Adapter { name: name.into(), bus_id: None, mbit_s: None });
    let hardware = |rank: u32| Hardware {
        own_gpu: Some((&made_up.host, rank % 4)),
        sharing: 1,
        network: NetworkKind::Adapters(&adapters),
        ..SHARED
    };
    let selectors = selectors(&wiring, hardware, &[]).unwrap();
    let (channels, mut used) = (&selectors[0].unbounded, std::collections::BTreeSet::new());
    for channel in 0..channels.count() {
        let ring = channels.ring(channel);
        for (rank, direction) in [(ring[3], 0), (ring[4], 1)] {
            let name = &selectors[rank as usize].nics.as_ref().unwrap()[direction][channel];
            assert_eq!(*name, adapters[rank as usize % 4 / 2].name, "channel {channel} of {ring:?}");
            used.insert(name);
        }
    }
    assert_eq!(used.len(), 2);
}

#[test]
fn nodes_are_joined_by_their_sockets_and_not_by_their_rdma_ports() {
    let selector = separate(&MadeUp::new(9), 3, &[0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2], &[]);
    assert_eq!(selector.outline.ceiling_gb_s, Some(3.0));
    assert!(matches!(choice(&selector, AllReduce, 8), (Tree, Ll, 1)));
    assert!(matches!(choice(&selector, AllReduce, 1 << 30), (Ring, Simple, 2)));
}

#[test]
fn a_job_s_pairs_leave_room_for_each_other_on_a_shared_gpu() {
    let channels = |is_in_job| {
        let hardware = Hardware { sharing: 2, blocks: Some(66), is_in_job, ..SHARED };
        choice(&selectors(&Wiring::even(2, 1), |_| hardware, &[]).unwrap()[0], AllReduce, 1 << 30).2
    };
    assert_eq!([true, false].map(channels), [16, 64]);
}

#[test]
fn two_nodes_on_one_gpu_take_the_tree_on_few_channels() {
    let selector = selectors(&Wiring::even(8, 2), |_| SHARED, &[]).unwrap().remove(0);
    assert_eq!(choice(&selector, AllReduce, 1 << 30), (Tree, Simple, 4));
    assert_eq!(choice(&selector, AllReduce, 1 << 20), (Tree, Simple, 1));
    // All pairs save a crossing, which pays only while they are few.
    assert_eq!(choice(&selector, AllReduce, 2 << 10), (Tree, Simple, 1));
    let few = selectors(&Wiring::even(4, 2), |_| SHARED, &[]).unwrap().remove(0);
    assert_eq!(choice(&few, AllReduce, 2 << 10), (Direct, Simple, 1));
}

/// The model was not fitted to these rank counts or sizes.
#[test]
fn choices_on_a_shared_gpu_are_near_the_best_published_cells() {
    for ranks in [4, 6, 16] {
        let hardware = Hardware { sharing: ranks, blocks: Some(132 / ranks), ..SHARED };
        let selector = selectors(&Wiring::even(ranks, 1), |_| hardware, &[]).unwrap().remove(0);
        let path = format!(
            "{}/../../results/reference/h200-auto-{ranks}-ranks/results.csv",
            env!("CARGO_MANIFEST_DIR")
        );
        let mut times_us: BTreeMap<(Collective, u64), BTreeMap<_, f64>> = BTreeMap::new();
        for row in csv::Reader::from_path(path).unwrap().deserialize::<BTreeMap<String, String>>() {
            let row = row.unwrap();
            if row["status"] == "ok" && row["algorithm"] != "auto" {
                let call = (row["collective"].parse().unwrap(), row["bytes"].parse().unwrap());
                let way = (
                    row["algorithm"].parse().unwrap(),
                    row["protocol"].parse().unwrap(),
                    row["channels"].parse().unwrap(),
                );
                times_us.entry(call).or_default().insert(way, row["time_us"].parse().unwrap());
            }
        }
        let loss = |(&(collective, bytes), times_us): (_, &BTreeMap<_, f64>)| {
            times_us[&choice(&selector, collective, bytes)]
                / times_us.values().copied().fold(f64::MAX, f64::min)
        };
        let mean = times_us.iter().map(loss).sum::<f64>() / times_us.len() as f64;
        assert!(times_us.len() >= 18 && mean < 1.05, "{ranks} ranks: {mean}");
    }
}
