//! The greedy run. It starts with FIFOs of one message and deepens them only when every lane is stuck, so
//! it finds an order of the steps, the least depth that completes, and any deadlock.

use super::{Fault, FaultKind, Faults, Program, Rules, StepId};

/// A message names this many steps of a cycle.
const NAMED_WAITS: usize = 12;
const NO_LANE: u32 = u32::MAX;

/// A run that completed.
pub struct Completion {
    pub order: Vec<StepId>,
    pub depth: u32,
    /// Set if the rules' FIFOs are too shallow.
    pub jam: Option<Fault>,
}

/// Runs a matched program, each step's pieces in one message. Reports a deadlock if it cannot complete.
pub fn run(program: &Program, rules: Rules, faults: &mut Faults) -> Option<Completion> {
    let mut run = Run::new(program, u32::MAX);
    let mut jam = None;
    while !run.advance() {
        if run.depth == rules.fifo_depth {
            let cause = format!("FIFOs of {} messages jam at every size", run.depth);
            jam = Some(run.cycle(FaultKind::FifoDeadlock, &cause, rules));
        }
        if !run.deepen() {
            faults.push(run.cycle(FaultKind::Deadlock, "steps wait in a cycle", rules));
            return None;
        }
    }
    Some(Completion { order: run.order, depth: run.depth, jam })
}

/// The least FIFO depth at which a verified program completes if a message carries `message_pieces` at most.
pub fn least_depth(program: &Program, message_pieces: u32) -> u32 {
    let mut run = Run::new(program, message_pieces);
    while !run.advance() && run.deepen() {}
    run.depth
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Wait {
    Step(StepId),
    Message { connection: u32 },
    Slot { connection: u32 },
}

#[derive(Clone, Copy)]
struct Cursor {
    step: StepId,
    /// The messages of this step that are done.
    messages: u32,
    wait: Option<Wait>,
    /// The next lane that waits for the same step.
    next_waiter: u32,
}

struct Run<'a> {
    program: &'a Program,
    message_pieces: u32,
    depth: u32,
    cursors: Vec<Cursor>,
    /// For each connection, the messages sent and not received.
    in_flight: Vec<u32>,
    /// For each step, the first lane that waits for it.
    first_waiter: Vec<u32>,
    ready: Vec<usize>,
    /// Lanes that have met a full FIFO since the last deepening.
    stalled: Vec<usize>,
    order: Vec<StepId>,
}

impl<'a> Run<'a> {
    fn new(program: &'a Program, message_pieces: u32) -> Self {
        let start = |step| Cursor { step, messages: 0, wait: None, next_waiter: NO_LANE };
        Self {
            program,
            message_pieces,
            depth: 1,
            cursors: program.lanes.iter().map(|lane| start(lane.steps.start)).collect(),
            in_flight: vec![0; program.connections.len()],
            first_waiter: vec![NO_LANE; program.step_count() as usize],
            ready: (0..program.lanes.len()).rev().collect(),
            stalled: Vec::new(),
            order: Vec::with_capacity(program.step_count() as usize),
        }
    }

    /// Runs until nothing can move. Returns whether every step has ended.
    fn advance(&mut self) -> bool {
        while let Some(lane) = self.ready.pop() {
            while self.cursors[lane].step < self.program.lanes[lane].steps.end {
                match self.obstacle(self.cursors[lane].step) {
                    Some(wait) => {
                        self.park(lane, wait);
                        break;
                    }
                    None => self.take_turn(lane),
                }
            }
        }
        self.order.len() == self.first_waiter.len()
    }

    /// Gives every FIFO one more slot, unless no lane waits for one.
    fn deepen(&mut self) -> bool {
        for lane in std::mem::take(&mut self.stalled) {
            if let Some(wait @ Wait::Slot { .. }) = self.cursors[lane].wait {
                self.wake(lane, wait);
            }
        }
        self.depth += u32::from(!self.ready.is_empty());
        !self.ready.is_empty()
    }

    /// A full FIFO comes last, so that a deeper one is sure to let the step run.
    fn obstacle(&self, step: StepId) -> Option<Wait> {
        let pending = |other: &&StepId| self.cursors[self.program.lane_of(**other)].step <= **other;
        let with_messages = |sends: bool, messages: u32| {
            let mut ports = self.program.ports(step).iter();
            let port = ports
                .find(|port| port.sends == sends && self.in_flight[port.connection as usize] == messages);
            port.map(|port| port.connection)
        };
        (self.program.waits(step).iter().find(pending).map(|&other| Wait::Step(other)))
            .or_else(|| with_messages(false, 0).map(|connection| Wait::Message { connection }))
            .or_else(|| with_messages(true, self.depth).map(|connection| Wait::Slot { connection }))
    }

    fn park(&mut self, lane: usize, wait: Wait) {
        self.cursors[lane].wait = Some(wait);
        match wait {
            Wait::Step(step) => {
                self.cursors[lane].next_waiter =
                    std::mem::replace(&mut self.first_waiter[step as usize], lane as u32);
            }
            Wait::Slot { .. } => self.stalled.push(lane),
            Wait::Message { .. } => {}
        }
    }

    fn wake(&mut self, lane: usize, cause: Wait) {
        if self.cursors[lane].wait == Some(cause) {
            self.cursors[lane].wait = None;
            self.ready.push(lane);
        }
    }

    /// Moves one message on each of the step's connections, and ends the step if that was the last.
    fn take_turn(&mut self, lane: usize) {
        let (program, step) = (self.program, self.cursors[lane].step);
        let mut messages = 1;
        for port in program.ports(step) {
            let (connection, peer) = (port.connection, program.lane_of(port.partner));
            messages = messages.max(port.pieces.div_ceil(self.message_pieces));
            if port.sends {
                self.in_flight[connection as usize] += 1;
                self.wake(peer, Wait::Message { connection });
            } else {
                self.in_flight[connection as usize] -= 1;
                self.wake(peer, Wait::Slot { connection });
            }
        }
        let cursor = &mut self.cursors[lane];
        cursor.messages += 1;
        if cursor.messages == messages {
            (cursor.step, cursor.messages) = (step + 1, 0);
            self.order.push(step);
            let mut waiter = self.first_waiter[step as usize];
            while waiter != NO_LANE {
                self.wake(waiter as usize, Wait::Step(step));
                waiter = self.cursors[waiter as usize].next_waiter;
            }
        }
    }

    /// Follows the waits of a stuck run until they close a cycle.
    fn cycle(&self, kind: FaultKind, cause: &str, rules: Rules) -> Fault {
        let mut path: Vec<(StepId, Wait)> = Vec::new();
        let mut seen_at = vec![None; self.cursors.len()];
        let mut lane = self.cursors.iter().position(|cursor| cursor.wait.is_some()).unwrap_or(0);
        while let (None, Some(wait)) = (seen_at[lane], self.cursors[lane].wait) {
            seen_at[lane] = Some(path.len());
            path.push((self.cursors[lane].step, wait));
            lane = match wait {
                Wait::Step(step) => self.program.lane_of(step),
                Wait::Message { connection } => self.program.ends(connection).0,
                Wait::Slot { connection } => self.program.ends(connection).1,
            };
        }
        let cycle = &path[seen_at[lane].unwrap_or(0)..];
        let describe = |&(step, wait): &(StepId, Wait)| {
            let route = |connection: u32| &self.program.connections[connection as usize];
            let what = match wait {
                Wait::Step(other) => (rules.step_name)(other),
                Wait::Message { connection } => format!("a message from gpu {}", route(connection).from),
                Wait::Slot { connection } => format!("room in the FIFO to gpu {}", route(connection).to),
            };
            format!("{} waits for {what}", (rules.step_name)(step))
        };
        let mut waits: Vec<String> = cycle.iter().take(NAMED_WAITS).map(describe).collect();
        if cycle.len() > NAMED_WAITS {
            waits.push(format!("and {} more", cycle.len() - NAMED_WAITS));
        }
        let steps: Vec<StepId> = cycle.iter().map(|&(step, _)| step).collect();
        Fault::new(kind, steps, format!("{cause}: {}", waits.join("; ")))
    }
}
