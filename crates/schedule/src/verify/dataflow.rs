//! Which moves a move's value was computed from. A read has happened once its value is used, fence or not.

use std::collections::HashSet;

use super::{Operand, Program, StepId};
use crate::BufferKind;

pub struct Dataflow {
    /// For each move, the moves that produced its sources.
    producers: Vec<Vec<u32>>,
}

impl Dataflow {
    pub fn of(program: &Program, order: &[StepId]) -> Self {
        let cells = program.memory.cells();
        let slot = |operand: &Operand| match *operand {
            Operand::Cell(cell) | Operand::ScaledCell(cell) => cell as usize,
            Operand::Piece { port, index } => cells + program.piece(port, index),
        };
        let mut writers = vec![None; cells + program.piece_count()];
        // Input that has been read proves that its rank's call has started.
        for (&(start, _), rank) in program.calls.iter().zip(0..program.memory.ranks) {
            let first = program.memory.cell(rank, BufferKind::Input, 0) as usize;
            writers[first..first + program.memory.len(rank, BufferKind::Input) as usize].fill(Some(start));
        }
        let mut producers = vec![Vec::new(); program.move_count()];
        for number in order.iter().flat_map(|&step| program.moves(step)) {
            producers[number] =
                program.sources(number).iter().filter_map(|source| writers[slot(source)]).collect();
            program.destinations(number).iter().for_each(|each| writers[slot(each)] = Some(number as u32));
        }
        Self { producers }
    }

    /// Whether the result of move `earlier` went into that of move `later`.
    pub fn feeds(&self, earlier: u32, later: u32) -> bool {
        let (mut pending, mut seen) = (vec![later], HashSet::new());
        while let Some(number) = pending.pop() {
            let producers = &self.producers[number as usize];
            if producers.contains(&earlier) {
                return true;
            }
            pending.extend(producers.iter().filter(|&&producer| seen.insert(producer)));
        }
        false
    }
}
