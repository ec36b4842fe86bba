//! The steps of all ranks in flat tables, and the pairing of their sends and receives.

use std::collections::HashMap;
use std::ops::Range;

use collbench_core::event::Direction;

use super::{CellMap, FaultKind, Faults, Rules, StepId};

/// Built by adding a lane, then a step of it, then what the step does.
pub struct Program {
    pub memory: CellMap,
    pub lanes: Vec<ProgramLane>,
    pub(super) connections: Vec<Connection>,
    /// For each rank, the empty moves that stand for the (start, end) of its call. Another rank may touch
    /// its buffers only between the two. Empty if ranks keep to their own buffers.
    pub(super) calls: Vec<(u32, u32)>,
    steps: Vec<ProgramStep>,
    waits: Vec<StepId>,
    ports: Vec<MessageEnd>,
    moves: Vec<ProgramMove>,
    operands: Vec<Operand>,
    pieces: u32,
    connection_numbers: HashMap<(u32, u32, u32), u32>,
}

pub struct ProgramLane {
    pub rank: u32,
    pub channel: u32,
    pub role: u32,
    pub steps: Range<StepId>,
}

/// Its parts of the tables end where those of the next step start.
#[derive(Clone, Copy)]
struct ProgramStep {
    lane: u32,
    first_wait: u32,
    first_port: u32,
    first_move: u32,
}

/// One end of one message.
#[derive(Clone, Copy)]
pub struct MessageEnd {
    pub(super) sends: bool,
    pub(super) connection: u32,
    pub(super) step: StepId,
    /// A message without pieces is a signal.
    pub pieces: u32,
    /// The step at the other end, once messages are matched.
    pub(super) partner: StepId,
    /// The number of the first piece among those of all messages.
    first_piece: u32,
}

pub(super) struct Connection {
    pub from: u32,
    pub to: u32,
    pub channel: u32,
    /// The ports at each end, in order.
    sends: Vec<u32>,
    receives: Vec<u32>,
}

#[derive(Clone, Copy)]
pub(super) struct ProgramMove {
    pub step: StepId,
    pub divide: bool,
    first_source: u32,
    first_destination: u32,
    end: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Operand {
    Cell(u32),
    /// A source to which the scalar of the cell's rank applies.
    ScaledCell(u32),
    Piece {
        port: u32,
        index: u32,
    },
}

impl Program {
    /// The most moves of one cell each, which keeps a check within a few gibibytes.
    pub const MAX_MOVES: u64 = 1 << 25;

    pub fn new(memory: CellMap) -> Self {
        Self {
            memory,
            lanes: Vec::new(),
            connections: Vec::new(),
            calls: Vec::new(),
            steps: Vec::new(),
            waits: Vec::new(),
            ports: Vec::new(),
            moves: Vec::new(),
            operands: Vec::new(),
            pieces: 0,
            connection_numbers: HashMap::new(),
        }
    }

    pub fn add_lane(&mut self, rank: u32, channel: u32, role: u32) {
        let first = self.step_count();
        self.lanes.push(ProgramLane { rank, channel, role, steps: first..first });
    }

    /// Adds a step that waits for the end of others, which may be added later.
    pub fn add_step(&mut self, waits: impl IntoIterator<Item = StepId>) {
        let lane = self.lanes.len() - 1;
        self.lanes[lane].steps.end += 1;
        self.steps.push(ProgramStep {
            lane: lane as u32,
            first_wait: self.waits.len() as u32,
            first_port: self.ports.len() as u32,
            first_move: self.moves.len() as u32,
        });
        self.waits.extend(waits);
    }

    /// Lets the last step send or receive a message, and returns the port for its pieces.
    pub fn add_port(&mut self, direction: Direction, peer: u32, pieces: u32) -> u32 {
        let sends = direction == Direction::Send;
        let ProgramLane { rank, channel, .. } = self.lanes[self.lanes.len() - 1];
        let (from, to) = if sends { (rank, peer) } else { (peer, rank) };
        let connection = *self.connection_numbers.entry((from, to, channel)).or_insert_with(|| {
            self.connections.push(Connection { from, to, channel, sends: Vec::new(), receives: Vec::new() });
            self.connections.len() as u32 - 1
        });
        let (port, step) = (self.ports.len() as u32, self.step_count() - 1);
        self.ports.push(MessageEnd {
            sends,
            connection,
            step,
            pieces,
            partner: step,
            first_piece: self.pieces,
        });
        let ends = &mut self.connections[connection as usize];
        if sends {
            ends.sends.push(port);
            self.pieces += pieces;
        } else {
            ends.receives.push(port);
        }
        port
    }

    /// Lets the last step reduce `sources` into each of `destinations`.
    pub fn add_move(
        &mut self,
        sources: impl IntoIterator<Item = Operand>,
        destinations: impl IntoIterator<Item = Operand>,
        divide: bool,
    ) {
        let first_source = self.operands.len() as u32;
        self.operands.extend(sources);
        let first_destination = self.operands.len() as u32;
        self.operands.extend(destinations);
        let (step, end) = (self.step_count() - 1, self.operands.len() as u32);
        self.moves.push(ProgramMove { step, divide, first_source, first_destination, end });
    }

    pub fn step_count(&self) -> u32 {
        self.steps.len() as u32
    }

    pub(super) fn move_count(&self) -> usize {
        self.moves.len()
    }

    pub(super) fn piece_count(&self) -> usize {
        self.pieces as usize
    }

    pub fn lane_of(&self, step: StepId) -> usize {
        self.steps[step as usize].lane as usize
    }

    /// The step before this one in its lane.
    pub fn previous(&self, step: StepId) -> Option<StepId> {
        step.checked_sub(1).filter(|&previous| self.lane_of(previous) == self.lane_of(step))
    }

    fn span(&self, step: StepId, first: impl Fn(&ProgramStep) -> u32, table_length: usize) -> Range<usize> {
        let end = self.steps.get(step as usize + 1).map_or(table_length, |next| first(next) as usize);
        first(&self.steps[step as usize]) as usize..end
    }

    pub fn waits(&self, step: StepId) -> &[StepId] {
        &self.waits[self.span(step, |step| step.first_wait, self.waits.len())]
    }

    pub fn ports(&self, step: StepId) -> &[MessageEnd] {
        &self.ports[self.span(step, |step| step.first_port, self.ports.len())]
    }

    /// The numbers of a step's moves.
    pub fn moves(&self, step: StepId) -> Range<usize> {
        self.span(step, |step| step.first_move, self.moves.len())
    }

    pub(super) fn move_at(&self, number: usize) -> ProgramMove {
        self.moves[number]
    }

    pub fn sources(&self, number: usize) -> &[Operand] {
        let each = self.moves[number];
        &self.operands[each.first_source as usize..each.first_destination as usize]
    }

    pub fn destinations(&self, number: usize) -> &[Operand] {
        let each = self.moves[number];
        &self.operands[each.first_destination as usize..each.end as usize]
    }

    /// The number that both ends of a message give to one of its pieces.
    pub(super) fn piece(&self, port: u32, index: u32) -> usize {
        (self.ports[port as usize].first_piece + index) as usize
    }

    /// The rank at the other end of a port.
    pub fn peer(&self, port: u32) -> u32 {
        let MessageEnd { sends, connection, .. } = self.ports[port as usize];
        let connection = &self.connections[connection as usize];
        if sends { connection.to } else { connection.from }
    }

    /// The lanes that (send, receive) on a matched connection.
    pub(super) fn ends(&self, connection: u32) -> (usize, usize) {
        let first = self.ports[self.connections[connection as usize].sends[0] as usize];
        (self.lane_of(first.step), self.lane_of(first.partner))
    }

    /// Pairs the k-th send of every connection with its k-th receive. Returns whether all of them pair up.
    pub(super) fn match_messages(&mut self, rules: Rules, faults: &mut Faults) -> bool {
        let before = faults.count();
        let name = rules.step_name;
        for Connection { from, to, channel, sends, receives } in &self.connections {
            let route = || format!("from gpu {from} to gpu {to} on channel {channel}");
            let step = |port: &u32| self.ports[*port as usize].step;
            let lane = |port: &u32| self.steps[step(port) as usize].lane;
            let shared = [sends, receives]
                .into_iter()
                .find_map(|end| Some((end.first()?, end.iter().find(|port| lane(port) != lane(&end[0]))?)));
            if let Some((first, other)) = shared {
                let (first, other) = (step(first), step(other));
                faults.report(FaultKind::DuplicateConnection, &[other, first], || {
                    format!("{} uses the connection {}, and so does {}", name(other), route(), name(first))
                });
                continue;
            }
            let pairs =
                || sends.iter().zip(receives).map(|(&send, &receive)| (send as usize, receive as usize));
            let mut ports = pairs().map(|(send, receive)| (self.ports[send], self.ports[receive]));
            if let Some((send, receive)) = ports.find(|(send, receive)| send.pieces != receive.pieces) {
                faults.report(FaultKind::CountMismatch, &[send.step, receive.step], || {
                    let (sender, receiver) = (name(send.step), name(receive.step));
                    format!("{sender} sends {} chunks, but {receiver} takes {}", send.pieces, receive.pieces)
                });
            } else if let Some(spare) = sends.get(receives.len()).or(receives.get(sends.len())).map(step) {
                faults.report(FaultKind::Unmatched, &[spare], || {
                    let (sends, receives) = (sends.len(), receives.len());
                    let cause = if sends > receives { "is never received" } else { "is never sent" };
                    let counts = format!("sends: {sends}, receives: {receives}");
                    format!("the message of {} {cause} ({}; {counts})", name(spare), route())
                });
            }
            for (send, receive) in pairs() {
                self.ports[send].partner = self.ports[receive].step;
                self.ports[receive].partner = self.ports[send].step;
                self.ports[receive].first_piece = self.ports[send].first_piece;
            }
        }
        faults.count() == before
    }
}

impl Operand {
    pub(super) fn cell(&self) -> Option<u32> {
        match *self {
            Self::Cell(cell) | Self::ScaledCell(cell) => Some(cell),
            Self::Piece { .. } => None,
        }
    }
}
