//! The symbolic run. A value is a multiset of input cells, kept as a tree of sums that values share.

use std::collections::BTreeMap;

use collbench_core::collective::Placement;

use super::{CellMap, FaultKind, Faults, Operand, Program, Rules, StepId};
use crate::BufferKind;

/// What every cell holds at the end.
pub struct Values {
    cells: Vec<Value>,
    /// The two parts of each sum. A node below the number of cells is that input cell, and the sums follow.
    sums: Vec<(u32, u32)>,
    /// The step that wrote each cell last.
    writers: Vec<Option<StepId>>,
    /// One entry for each move.
    pub facts: Vec<MoveFacts>,
}

/// What a move turned out to do, from which the marks for scaling and division follow.
#[derive(Clone, Copy, Debug, Default)]
pub struct MoveFacts {
    /// Whether each of the first two sources is input that nothing has overwritten.
    pub untouched: [bool; 2],
    /// It forms a sum of as many terms as there are ranks.
    pub completes: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Value {
    pub node: u32,
    /// The size of the multiset, saturating. It is 0 for what was never initialised, or depends on that.
    pub terms: u32,
    pub stage: Stage,
}

/// How far a value is on the way to an average.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    Plain,
    /// Every term was scaled once, by its own rank.
    Scaled,
    /// It was then divided once.
    Divided,
    Spoiled,
}

const UNDEFINED: Value = Value { node: u32::MAX, terms: 0, stage: Stage::Plain };

impl Values {
    /// Runs the steps in `order`, and reports reads of nothing and writes to the input.
    pub(super) fn of(program: &Program, order: &[StepId], rules: Rules, faults: &mut Faults) -> Self {
        let memory = &program.memory;
        let mut values = Self::initial(program);
        let mut pieces = vec![UNDEFINED; program.piece_count()];
        for &step in order {
            let (mut unwritten, mut clobbered) = (None, None);
            for number in program.moves(step) {
                let mut result = None;
                for (position, &source) in program.sources(number).iter().enumerate() {
                    let value = match source {
                        Operand::Cell(cell) => values.cells[cell as usize],
                        Operand::ScaledCell(cell) => values.scaled(memory, cell),
                        Operand::Piece { port, index } => pieces[program.piece(port, index)],
                    };
                    if let Some(cell) = source.cell().filter(|&cell| values.writer(cell).is_none()) {
                        if value.terms == 0 {
                            unwritten.get_or_insert(cell);
                        } else if let Some(untouched) = values.facts[number].untouched.get_mut(position) {
                            *untouched = true;
                        }
                    }
                    result = Some(result.map_or(value, |sum| values.add(sum, value)));
                }
                let mut result = result.unwrap_or(UNDEFINED);
                values.facts[number].completes =
                    program.sources(number).len() > 1 && result.terms == memory.ranks;
                if program.move_at(number).divide {
                    result.stage =
                        if result.stage == Stage::Scaled { Stage::Divided } else { Stage::Spoiled };
                }
                for &destination in program.destinations(number) {
                    match destination {
                        Operand::Piece { port, index } => pieces[program.piece(port, index)] = result,
                        Operand::Cell(cell) | Operand::ScaledCell(cell) => {
                            if memory.placement == Placement::Out && input_at(memory, cell).is_some() {
                                clobbered.get_or_insert(cell);
                            }
                            values.cells[cell as usize] = result;
                            values.writers[cell as usize] = Some(step);
                        }
                    }
                }
            }
            if let Some(cell) = unwritten {
                faults.report(FaultKind::UninitRead, &[step], || {
                    let (step, cell) = ((rules.step_name)(step), memory.name(cell));
                    format!("{step} reads {cell}, which nothing has written")
                });
            }
            if let Some(cell) = clobbered {
                faults.report(FaultKind::InputClobbered, &[step], || {
                    format!("{} overwrites the input at {}", (rules.step_name)(step), memory.name(cell))
                });
            }
        }
        values
    }

    fn initial(program: &Program) -> Self {
        let memory = &program.memory;
        let mut cells = vec![UNDEFINED; memory.cells()];
        for rank in 0..memory.ranks {
            let first = memory.cell(rank, BufferKind::Input, 0);
            for node in first..first + memory.len(rank, BufferKind::Input) {
                cells[node as usize] = Value { node, terms: 1, stage: Stage::Plain };
            }
        }
        let facts = vec![MoveFacts::default(); program.move_count()];
        Self { writers: vec![None; cells.len()], cells, sums: Vec::new(), facts }
    }

    fn scaled(&self, memory: &CellMap, cell: u32) -> Value {
        let value = self.cells[cell as usize];
        let own = value.terms == 1 && memory.rank_of(value.node) == memory.rank_of(cell);
        Value {
            stage: if own && value.stage == Stage::Plain { Stage::Scaled } else { Stage::Spoiled },
            ..value
        }
    }

    fn add(&mut self, left: Value, right: Value) -> Value {
        if left.terms == 0 || right.terms == 0 {
            return UNDEFINED;
        }
        let node = (self.cells.len() + self.sums.len()) as u32;
        self.sums.push((left.node, right.node));
        let stage = if left.stage == right.stage && left.stage != Stage::Divided {
            left.stage
        } else {
            Stage::Spoiled
        };
        Value { node, terms: left.terms.saturating_add(right.terms), stage }
    }

    pub(super) fn at(&self, cell: u32) -> Value {
        self.cells[cell as usize]
    }

    pub(super) fn writer(&self, cell: u32) -> Option<StepId> {
        self.writers[cell as usize]
    }

    /// The size of a cell's multiset, saturating. It is 0 if the cell holds nothing defined.
    pub fn term_count(&self, cell: u32) -> u32 {
        self.at(cell).terms
    }

    /// The (rank, input index) of every term of a cell, repeats included, in order. Takes time in
    /// proportion to [`Self::term_count`].
    pub fn terms(&self, memory: &CellMap, cell: u32) -> Vec<(u32, u32)> {
        let value = self.at(cell);
        let mut nodes = if value.terms == 0 { Vec::new() } else { vec![value.node] };
        let mut terms = Vec::with_capacity(value.terms as usize);
        while let Some(node) = nodes.pop() {
            match self.parts(node) {
                Some(parts) => nodes.extend(parts),
                None => terms.extend(input_at(memory, node)),
            }
        }
        terms.sort_unstable();
        terms
    }

    /// How often each (rank, input index) occurs in a cell, saturating. Safe for sums that double.
    pub(super) fn multiset(&self, memory: &CellMap, cell: u32) -> BTreeMap<(u32, u32), u64> {
        let value = self.at(cell);
        let mut nodes = BTreeMap::from_iter((value.terms > 0).then_some((value.node, 1u64)));
        let mut terms = BTreeMap::new();
        // A sum comes after its parts, so the last node's count is final.
        while let Some((node, times)) = nodes.pop_last() {
            match self.parts(node) {
                Some(parts) => {
                    for part in parts {
                        let count = nodes.entry(part).or_default();
                        *count = count.saturating_add(times);
                    }
                }
                None => terms.extend(input_at(memory, node).map(|term| (term, times))),
            }
        }
        terms
    }

    fn parts(&self, node: u32) -> Option<[u32; 2]> {
        Some(self.sums[(node as usize).checked_sub(self.cells.len())?].into())
    }
}

/// The (rank, input index) of a cell, if it is part of an input.
pub(super) fn input_at(memory: &CellMap, cell: u32) -> Option<(u32, u32)> {
    let rank = memory.rank_of(cell);
    Some((rank, memory.index_in(rank, BufferKind::Input, cell)?))
}
