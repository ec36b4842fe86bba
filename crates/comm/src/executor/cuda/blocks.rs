//! Puts lanes into thread blocks, so that all blocks of all ranks on a GPU are resident at once.
//!
//! A rank never launches more blocks than its share of the multiprocessors. Then a block always finds an empty
//! one, even when ranks are in different launches with blocks of different sizes. Counting by occupancy would
//! allow more, but one rank's small blocks could then spread out and leave no room for another's large ones.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::collective::Protocol;
use collbench_core::collective::limits::{MAX_THREADS, MIN_THREADS};
use collbench_core::{Error, Result};
use collbench_schedule::flat::{FlatLane, FlatProgram};

use crate::executor::LaunchConfig;

pub const WARP: u32 = 32;
/// A lane is a prefetch warp, a signal warp and at least one worker.
pub const HELPER_WARPS: u32 = 2;
const _: () = assert!(MIN_THREADS == (HELPER_WARPS + 1) * WARP);
pub const MAX_LANES_PER_BLOCK: u32 = MAX_THREADS / MIN_THREADS;
/// A worker warp is worth having for each of these in a lane's longest step.
const BYTES_PER_WORKER: u64 = 512;

pub struct Blocks {
    pub threads: u32,
    /// Each block's lanes.
    pub lanes: Vec<Vec<Placed>>,
}

pub struct Placed {
    /// The lane's index in the program.
    pub index: usize,
    pub workers: u32,
}

impl Blocks {
    /// After how many steps every block has heard from every other rank, if it ever has. The launch then ends whatever
    /// else takes the free multiprocessors.
    pub fn steps_until_peers_are_resident(&self, program: &FlatProgram) -> Option<usize> {
        // Only under Simple has a step always waited for its messages, and only a channel's lanes depend on each other.
        let is_known = program.wire.protocol == Protocol::Simple && !program.block_per_lane;
        let of_block = |block: &Vec<Placed>| {
            let ([only], true) = (&block[..], is_known) else { return None };
            let (mut heard, loops) = (BTreeSet::new(), &program.lanes[only.index].loops);
            let mut first_pass = loops.first()?.steps.iter();
            let last = first_pass.position(|step| {
                heard.extend(step.receives.iter().map(|it| it.peer).filter(|&peer| peer < program.ranks));
                heard.len() + 1 == program.ranks as usize
            });
            Some(last? + 1)
        };
        self.lanes.iter().map(of_block).collect::<Option<Vec<_>>>()?.into_iter().max()
    }
}

pub fn arrange(program: &FlatProgram, multiprocessors: u32, setup: LaunchConfig) -> Result<Blocks> {
    let groups = group(program, multiprocessors, setup.sharing_ranks)?;
    let warps = setup.threads.unwrap_or(MAX_THREADS) / WARP;
    let mut lanes = Vec::new();
    for group in groups {
        let needed = group.len() as u32 * MIN_THREADS;
        if needed > warps * WARP {
            return Err(Error::Unsupported(format!(
                "a block of {} lanes needs at least {needed} threads",
                group.len()
            )));
        }
        let wanted: Vec<u32> = group.iter().map(|&index| useful_workers(&program.lanes[index])).collect();
        let mut workers = vec![1; group.len()];
        // Each spare warp goes to the lane that has the least of what it could use.
        for _ in needed / WARP..warps {
            let open = (0..group.len()).filter(|&at| setup.threads.is_some() || workers[at] < wanted[at]);
            if let Some(neediest) = open.min_by_key(|&at| workers[at] * MAX_THREADS / wanted[at]) {
                workers[neediest] += 1;
            }
        }
        let placed = group.into_iter().zip(workers).map(|(index, workers)| Placed { index, workers });
        lanes.push(placed.collect());
    }
    let threads = |block: &Vec<Placed>| block.iter().map(|lane| (HELPER_WARPS + lane.workers) * WARP).sum();
    Ok(Blocks { threads: lanes.iter().map(threads).max().unwrap_or(0), lanes })
}

/// The lanes of each block.
fn group(program: &FlatProgram, multiprocessors: u32, sharing_ranks: u32) -> Result<Vec<Vec<usize>>> {
    let share = (multiprocessors / sharing_ranks) as usize;
    let mut groups: BTreeMap<usize, Vec<usize>> = BTreeMap::new();
    for (index, lane) in program.lanes.iter().enumerate() {
        groups
            .entry(if program.block_per_lane { index % share.max(1) } else { lane.channel as usize })
            .or_default()
            .push(index);
    }
    let blocks = groups.len().max(program.lanes.len().div_ceil(MAX_LANES_PER_BLOCK as usize));
    if blocks > share {
        return Err(Error::Unsupported(format!(
            "{sharing_ranks} ranks of {blocks} blocks each would not all be resident on {multiprocessors} multiprocessors"
        )));
    }
    Ok(groups.into_values().collect())
}

fn useful_workers(lane: &FlatLane) -> u32 {
    let longest = lane
        .loops
        .iter()
        .flat_map(|each| &each.steps)
        .map(|step| step.bytes.div_ceil(BYTES_PER_WORKER).max(step.moves.into()));
    longest.max().unwrap_or(0).clamp(1, u64::from(MAX_THREADS / WARP)) as u32
}

#[cfg(test)]
mod tests {
    use super::*;
    use collbench_schedule::flat::{FlatLoop, FlatStep, Numbered, Wire};

    fn program(lanes: impl IntoIterator<Item = (u32, Vec<FlatStep>)>, ranks: u32) -> FlatProgram {
        let lane = |(channel, steps)| FlatLane {
            channel,
            ports: Vec::new(),
            loops: vec![FlatLoop { passes: 1, items: Vec::new(), steps }],
        };
        let wire = Wire { protocol: Protocol::Simple, slot_bytes: 0, flag_mask: 0 };
        let lanes = lanes.into_iter().map(lane).collect();
        FlatProgram { lanes, wire, ranks, reductions: Vec::new(), block_per_lane: false }
    }

    fn shared(threads: Option<u32>) -> LaunchConfig {
        LaunchConfig { traced: false, threads, sharing_ranks: 8, is_relocatable: false }
    }

    fn arranged(lanes: &[(u32, u64)], block_per_lane: bool, threads: Option<u32>) -> Result<Blocks> {
        let lane = |&(channel, bytes)| (channel, vec![FlatStep { bytes, moves: 1, ..FlatStep::default() }]);
        arrange(&FlatProgram { block_per_lane, ..program(lanes.iter().map(lane), 8) }, 132, shared(threads))
    }

    #[test]
    fn peers_are_resident_only_once_every_block_has_heard_from_all() {
        let steps = |lanes: &[(u32, &[&[u32]])]| {
            let message = |&peer: &u32| Numbered { port: 0, peer, first: 0, per_pass: 0 };
            let step = |peers: &&[u32]| FlatStep {
                receives: peers.iter().map(message).collect(),
                ..FlatStep::default()
            };
            let program =
                program(lanes.iter().map(|(channel, steps)| (*channel, steps.iter().map(step).collect())), 3);
            arrange(&program, 132, shared(None)).unwrap().steps_until_peers_are_resident(&program)
        };
        assert_eq!(steps(&[(0, &[&[], &[1, 2], &[1, 2]])]), Some(2));
        assert_eq!(steps(&[(0, &[&[1, 2]]), (1, &[&[1], &[1], &[2]])]), Some(3));
        // A ring, CollNet's switch, and a block of two lanes.
        assert_eq!(steps(&[(0, &[&[1, 2]]), (1, &[&[2], &[2]])]), None);
        assert_eq!(steps(&[(0, &[&[1, 3]])]), None);
        assert_eq!(steps(&[(0, &[&[1, 2]]), (0, &[&[1, 2]])]), None);
    }

    #[test]
    fn blocks_that_would_not_be_resident_are_refused() {
        let channels = |count| Vec::from_iter((0..count).map(|channel| (channel, 1 << 20)));
        assert_eq!(arranged(&channels(16), false, None).unwrap().lanes.len(), 16);
        assert!(
            matches!(arranged(&channels(17), false, None), Err(Error::Unsupported(why)) if why.contains("resident"))
        );
        assert_eq!(arranged(&channels(96), true, None).unwrap().lanes.len(), 16);
        assert!(arranged(&channels(97), true, None).is_err());
    }

    #[test]
    fn threads_follow_the_size_unless_they_are_set() {
        assert_eq!(arranged(&[(0, 128)], false, None).unwrap().threads, MIN_THREADS);
        assert_eq!(arranged(&[(0, 1 << 20), (0, 1 << 20)], false, None).unwrap().threads, MAX_THREADS);
        assert_eq!(arranged(&[(0, 128)], false, Some(256)).unwrap().threads, 256);
        assert!(arranged(&[(0, 128), (0, 128)], false, Some(128)).is_err());
    }
}
