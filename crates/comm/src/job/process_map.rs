//! Which process runs each rank of a group.

use std::sync::Arc;

use collbench_core::collective::limits::MAX_RANKS;
use serde::{Deserialize, Serialize};

/// The process of each rank.
pub type ProcessMap = Arc<[u32]>;

/// A process map as every rank sends it to the coordinator. A regular one takes a few bytes, however many ranks it has.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct PackedMap(Vec<Progression>);

/// Evenly spaced processes, each with the same number of consecutive ranks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Progression {
    first: u32,
    step: u32,
    processes: u32,
    ranks_each: u32,
}

impl PackedMap {
    pub fn of(process_map: &[u32]) -> Self {
        let mut packed: Vec<Progression> = Vec::new();
        for ranks in process_map.chunk_by(|a, b| a == b) {
            let (process, ranks_each) = (ranks[0], ranks.len() as u32);
            match packed.last_mut().filter(|last| last.ranks_each == ranks_each) {
                Some(last) if last.processes == 1 => {
                    (last.step, last.processes) = (process.wrapping_sub(last.first), 2)
                }
                Some(last) if last.process(last.processes) == process => last.processes += 1,
                _ => packed.push(Progression { first: process, step: 0, processes: 1, ranks_each }),
            }
        }
        Self(packed)
    }

    /// `None` if no job has such a group.
    pub fn unpack(&self) -> Option<ProcessMap> {
        let mut process_map = Vec::new();
        for progression in &self.0 {
            let ranks = u64::from(progression.processes) * u64::from(progression.ranks_each);
            if process_map.len() as u64 + ranks > MAX_RANKS.into() {
                return None;
            }
            process_map
                .extend((0..ranks as u32).map(|rank| progression.process(rank / progression.ranks_each)));
        }
        (!process_map.is_empty()).then(|| process_map.into())
    }
}

impl Progression {
    fn process(&self, position: u32) -> u32 {
        self.first.wrapping_add(position.wrapping_mul(self.step))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_map_comes_back_and_a_regular_one_is_short() {
        let mut rng = fastrand::Rng::with_seed(1);
        for length in 1..200 {
            let map = Vec::from_iter((0..length).map(|_| rng.u32(..4)));
            assert_eq!(PackedMap::of(&map).unpack().unwrap()[..], map);
        }
        let by_node = Vec::from_iter((0..MAX_RANKS).map(|rank| rank / 8));
        for map in [by_node, Vec::from_iter((3..MAX_RANKS).step_by(8))] {
            let packed = PackedMap::of(&map);
            assert_eq!((packed.0.len(), &packed.unpack().unwrap()[..]), (1, &map[..]));
        }
        assert_eq!(PackedMap::of(&vec![0; MAX_RANKS as usize + 1]).unpack(), None);
    }
}
