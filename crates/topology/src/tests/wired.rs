//! Channel counts, and the rings and trees over all ranks.

use std::sync::Arc;

use collbench_core::settings::{MAX_CTAS, MAX_NCHANNELS, MAX_NRINGS, MIN_CTAS, MIN_NCHANNELS};

use super::super::channels::{Channels, Orders};
use super::super::collnet::CollNetPlace;
use super::super::count::{ChannelSource, Count, Growth, Limits};
use super::super::graph::GraphPattern;
use super::super::machine::Dialect;
use super::*;

fn count(searched: usize, dialect: Dialect, fast_rings: bool, settings: &[(&str, &str)]) -> Count {
    let limits = Limits::new(&Settings::of(settings), dialect, &mut Warnings::default()).unwrap();
    Count::new(searched, String::new(), Growth { fast_rings, ..Growth::default() }, &limits)
}

#[test]
fn the_count_names_the_setting_that_decided_it() {
    for (settings, why) in [
        (&[(MAX_NRINGS, "4"), (MAX_NCHANNELS, "16")][..], "cut to 16 by NCCL_MAX_NCHANNELS"),
        (&[(MAX_NCHANNELS, "16"), (MAX_CTAS, "8")], "cut to 8 by NCCL_MAX_CTAS"),
        (&[(MIN_NCHANNELS, "100")], "raised to 64 by NCCL_MIN_NCHANNELS"),
        (&[(MIN_CTAS, "32"), (MAX_CTAS, "28")], "raised to 28 by NCCL_MAX_CTAS"),
        (
            &[(MIN_CTAS, "6"), (MAX_NCHANNELS, "2")],
            "cut to 2 by NCCL_MAX_NCHANNELS, raised to 6 by NCCL_MIN_CTAS, which beats NCCL_MAX_NCHANNELS",
        ),
    ] {
        assert_eq!(count(12, Dialect::Nccl, false, settings).why, format!(", doubled to 24, {why}"));
    }
    let lengths = [4, 8].map(|searched| count(searched, Dialect::Nccl, true, &[]).sources.len());
    assert_eq!(lengths, [16, 16]);
    let lengths = [Dialect::Nccl, Dialect::Rccl]
        .map(|dialect| count(4, dialect, false, &[(MAX_NCHANNELS, "1")]).sources.len());
    assert_eq!(lengths, [1, 2]);
    assert_eq!(
        count(17, Dialect::Rccl, false, &[]).sources[16],
        ChannelSource { searched: 16, second_tree: true }
    );
}

#[test]
fn nodes_of_any_sizes_get_whole_rings_and_trees() {
    let machine = parse(SAMPLE).unwrap().0;
    for hosts in [&[1][..], &[8], &[1, 1, 1], &[4, 1, 3], &[1, 4, 2, 2, 4, 1], &[2; 33]] {
        let channels = cluster(&machine, hosts, &[]).wire().unwrap();
        let ranks = hosts.iter().sum::<usize>() as u32;
        for channel in 0..channels.count() {
            let mut ring = channels.ring(channel);
            assert!(ring.windows(2).all(|pair| channels.ring_neighbours(channel, pair[0])[1] == pair[1]));
            let mut reached =
                Vec::from_iter((0..ranks).filter(|&rank| channels.tree(channel, rank).up.is_none()));
            assert_eq!(reached.len(), 1, "{hosts:?}");
            for next in 0..ranks as usize {
                let (rank, down) = (reached[next], channels.tree(channel, reached[next]).down);
                assert!(
                    down.len() <= 3
                        && down.iter().all(|&child| channels.tree(channel, child).up == Some(rank))
                );
                reached.extend(down);
            }
            ring.sort_unstable();
            reached.sort_unstable();
            assert_eq!([ring, reached], [0, 1].map(|_| Vec::from_iter(0..ranks)), "{hosts:?}");
        }
    }
}

fn two_nodes(rings: Vec<Vec<usize>>, swaps_rings: bool) -> Result<Channels> {
    let sources = (0..rings.len()).map(|searched| ChannelSource { searched, second_tree: false }).collect();
    let orders = Arc::new(Orders::new(rings.clone(), rings, GraphPattern::Tree));
    Channels::new(Wiring::even(6, 2), vec![orders; 2], sources, swaps_rings)
}

#[test]
fn odd_nodes_swap_rings_to_stay_on_a_rail() {
    let channels = two_nodes(vec![vec![0, 1, 2], vec![2, 1, 0]], true).unwrap();
    assert_eq!([channels.ring(0), channels.ring(1)], [[0, 1, 2, 5, 4, 3], [2, 1, 0, 3, 4, 5]]);
}

#[test]
fn a_ring_that_misses_a_rank_is_refused() {
    let refusal = two_nodes(vec![vec![0, 1, 2], vec![0, 2]], false).err().unwrap().to_string();
    assert!(refusal.starts_with("ring 1: it does not pass through all 6 ranks"), "{refusal}");
}

#[test]
fn collnet_drops_repeated_heads_and_ranks_start_at_different_ones() {
    let mut node = cluster(&parse(SAMPLE).unwrap().0, &[4], &[]).first().clone();
    let channel = |gpus: [u32; 4]| super::super::graph::Channel { gpus: gpus.into(), nets: None };
    let channels = [[0, 1, 2, 3], [0, 2, 1, 3], [2, 0, 3, 1], [3, 2, 1, 0]].map(channel).into();
    node.collnet_direct = Some(TopoGraph { channels, ..node.ring.clone() });
    let (wiring, settings) = (Wiring::even(8, 2), Settings::default());
    let cluster = Cluster::of_nodes(vec![node; 2], &wiring, &settings, &mut Warnings::default()).unwrap();
    let channels = cluster.wire().unwrap();
    assert_eq!(channels.collnet_direct_heads(), [[0, 4], [2, 6], [3, 7]]);
    let place = channels.collnet_direct(6);
    assert_eq!(Vec::from_iter(place.other_heads()), [(2, 7), (0, 4)]);
    assert_eq!(
        place,
        CollNetPlace { heads: 3, head: Some(1), up: vec![4, 7], down: vec![4, 7, 5], shift: 2, depth: 2 }
    );
}
