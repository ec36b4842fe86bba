//! The verifier: proves that all ranks together finish, never race, and leave the collective's result.
//!
//! MSCCL files and schedules both become a [`Program`]. Without races every interleaving gives the same
//! values, and a step that is ready stays ready, so one greedy run decides each check.

mod built_in;
mod dataflow;
mod fault;
mod memory;
mod program;
mod progress;
mod races;
mod result;
mod schedules;
#[cfg(test)]
mod tests;
mod values;

pub use built_in::built_in;
pub use fault::{Fault, FaultKind, Faults, StepId};
pub use memory::CellMap;
pub use program::{Operand, Program, ProgramLane};
pub use progress::least_depth;
pub use races::{Conflict, Ordering};
pub use schedules::prove_schedules;
pub use values::Values;

/// What a program must achieve, and what it may rely on.
#[derive(Clone, Copy)]
pub struct Rules<'a> {
    pub ordering: Ordering,
    /// The messages that a connection holds.
    pub fifo_depth: u32,
    /// The root of a collective that has one. Without it, the result tells.
    pub root: Option<u32>,
    /// Whether the marks for scaling and division must be right too.
    pub scaling: bool,
    /// Names a step in a message.
    pub step_name: &'a dyn Fn(StepId) -> String,
}

/// What the run of a program showed. It holds only if no fault was added.
pub struct Proof {
    /// The least FIFO depth at which the program completes.
    pub fifo_depth: u32,
    pub root: Option<u32>,
    /// The conflicts between lanes that only messages put in order.
    pub ordered_by_messages: Vec<Conflict>,
    pub values: Values,
}

/// Adds a program's faults to `faults`. Checks that an earlier fault makes meaningless are left out.
pub fn verify(program: &mut Program, rules: Rules, faults: &mut Faults) -> Option<Proof> {
    if !program.match_messages(rules, faults) {
        return None;
    }
    let run = progress::run(program, rules, faults)?;
    let outcome = races::check(program, &run.order, rules, faults).map(|ordered_by_messages| {
        let values = Values::of(program, &run.order, rules, faults);
        let root = result::check(&program.memory, &values, rules, faults);
        Proof { fifo_depth: run.depth, root, ordered_by_messages, values }
    });
    if let Some(jam) = run.jam {
        faults.push(jam);
    }
    outcome
}
