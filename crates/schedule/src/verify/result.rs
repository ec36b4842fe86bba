//! Compares the outputs of the symbolic run with what the collective requires, and infers the root.

use std::collections::HashSet;
use std::ops::Range;

use collbench_core::collective::Collective;
use itertools::Itertools;

use super::values::{Stage, input_at};
use super::{CellMap, Fault, FaultKind, Faults, Rules, Values};
use crate::BufferKind::{Input, Output};

/// A message lists this many terms.
const NAMED_TERMS: usize = 6;

/// The reduction of one input cell over some ranks.
struct Required {
    ranks: Range<u32>,
    index: u32,
}

/// Reports every wrong output cell. Returns the root, if the collective has one.
pub fn check(memory: &CellMap, values: &Values, rules: Rules, faults: &mut Faults) -> Option<u32> {
    let mut checker = ResultChecker { memory, values, proven: HashSet::new() };
    let root = memory.collective.has_root().then(|| rules.root.unwrap_or_else(|| checker.likeliest_root()));
    for rank in 0..memory.ranks {
        for index in 0..memory.len(rank, Output) {
            let Some(required) = required(memory, root.unwrap_or(0), rank, index) else { break };
            let cell = memory.cell(rank, Output, index);
            let right = checker.holds(cell, &required);
            // Dividing by one rank changes nothing.
            let averaged = match values.at(cell).stage {
                Stage::Divided => true,
                stage => stage == Stage::Scaled && memory.ranks == 1,
            };
            if right && (averaged || !rules.scaling || !memory.collective.reduces()) {
                continue;
            }
            faults.add(FaultKind::WrongResult, || {
                let cause = match right {
                    true => "is not scaled once on each rank and then divided once".into(),
                    false => checker.difference(cell, &required),
                };
                let writer = values.writer(cell);
                let origin = writer.map_or("no step writes it".into(), |step| {
                    format!("{} writes it last", (rules.step_name)(step))
                });
                let message = format!("o[{index}] of gpu {rank} {cause}; {origin}");
                Fault { rank: Some(rank), ..Fault::new(FaultKind::WrongResult, writer.as_slice(), message) }
            });
        }
    }
    root
}

/// What a cell of a rank's output must hold, if anything.
fn required(memory: &CellMap, root: u32, rank: u32, index: u32) -> Option<Required> {
    let (block, within) = (index / memory.block_cells, index % memory.block_cells);
    let own = rank * memory.block_cells + within;
    let all = |index| Some(Required { ranks: 0..memory.ranks, index });
    let one = |rank: u32, index| Some(Required { ranks: rank..rank + 1, index });
    match memory.collective {
        Collective::Reduce | Collective::Gather if rank != root => None,
        Collective::AllReduce | Collective::Reduce => all(index),
        Collective::ReduceScatter => all(own),
        Collective::AllGather | Collective::Gather => one(block, within),
        Collective::AllToAll | Collective::AllToAllV => one(block, own),
        Collective::Broadcast => one(root, index),
        Collective::Scatter => one(root, own),
        Collective::SendRecv => one((rank + memory.ranks - 1) % memory.ranks, index),
        Collective::Custom => None,
    }
}

struct ResultChecker<'a> {
    memory: &'a CellMap,
    values: &'a Values,
    /// The (node, input index) of sums over all ranks. Most outputs are copies of a few of them.
    proven: HashSet<(u32, u32)>,
}

impl ResultChecker<'_> {
    fn holds(&mut self, cell: u32, required: &Required) -> bool {
        let (value, index) = (self.values.at(cell), required.index);
        if value.terms as usize != required.ranks.len() {
            return false;
        }
        if value.terms == 1 {
            return value.node == self.memory.cell(required.ranks.start, Input, index);
        }
        if self.proven.contains(&(value.node, index)) {
            return true;
        }
        let terms = self.values.terms(self.memory, cell).into_iter();
        terms.eq(required.ranks.clone().map(|rank| (rank, index))) && self.proven.insert((value.node, index))
    }

    /// The root under which the fewest cells are wrong, so that a faulty file gets its real faults.
    fn likeliest_root(&mut self) -> u32 {
        let memory = self.memory;
        // (right cells, terms in all cells): the second decides if no rank has anything right.
        let mut scores = vec![(0u64, 0u64); memory.ranks as usize];
        for rank in 0..memory.ranks {
            for index in 0..memory.len(rank, Output) {
                let cell = memory.cell(rank, Output, index);
                let value = self.values.at(cell);
                let root = match memory.collective {
                    Collective::Reduce | Collective::Gather => Some(rank),
                    _ => {
                        (value.terms == 1).then(|| input_at(memory, value.node)).flatten().map(|term| term.0)
                    }
                };
                if let Some(root) = root {
                    let right = required(memory, root, rank, index).is_some_and(|it| self.holds(cell, &it));
                    let score = &mut scores[root as usize];
                    *score = (score.0 + u64::from(right), score.1 + u64::from(value.terms));
                }
            }
        }
        (0..memory.ranks).rev().max_by_key(|&rank| scores[rank as usize]).unwrap_or(0)
    }

    fn difference(&self, cell: u32, required: &Required) -> String {
        let term = |(rank, index): (u32, u32)| format!("i[{index}] of gpu {rank}");
        let mut held = self.values.multiset(self.memory, cell);
        if held.is_empty() {
            let wanted = match required.ranks.len() {
                1 => term((required.ranks.start, required.index)),
                _ => format!("the sum of every i[{}]", required.index),
            };
            return format!("holds no defined value instead of {wanted}");
        }
        let mut missing = Vec::new();
        for wanted in required.ranks.clone().map(|rank| (rank, required.index)) {
            match held.get_mut(&wanted) {
                Some(times) => *times -= 1,
                None => missing.push(term(wanted)),
            }
        }
        let extra = held.into_iter().filter(|&(_, times)| times > 0).map(|(each, times)| match times {
            1 => term(each),
            _ => format!("{times} times {}", term(each)),
        });
        let parts = [("lacks", missing), ("has a surplus of", extra.collect())];
        let parts = parts.iter().filter(|(_, terms)| !terms.is_empty());
        parts.map(|(verb, terms)| format!("{verb} {}", list(terms))).join(", and ")
    }
}

fn list(terms: &[String]) -> String {
    match terms.split_at_checked(NAMED_TERMS) {
        Some((named, rest)) if !rest.is_empty() => format!("{} and {} more", named.join(", "), rest.len()),
        _ => terms.join(", "),
    }
}
