//! The events that NCCL's threads have reported in this process, until the ranks collect them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use collbench_core::event::Direction;
use collbench_core::threads::lock;
use collbench_profiler::{Id, StepTimes};
use collbench_run::Used;

/// Proxy steps beyond this many are counted and not kept.
const MAX_EVENTS: usize = 1 << 21;

/// Ids are never reused, so a late report about a collected event finds nothing.
pub struct EventLog {
    events: BTreeMap<Id, Event>,
    last_id: usize,
    /// The ranks of this process. Others' proxy steps are here too if their traffic goes through our GPUs.
    own_ranks: BTreeSet<u32>,
    /// The inputs of operations that are no part of any measurement.
    ignored_inputs: Vec<u64>,
    dropped: u64,
}

pub struct Event {
    pub rank: u32,
    pub is_open: bool,
    pub kind: EventKind,
}

pub enum EventKind {
    Collective(Used),
    PointToPoint,
    /// The times are on the GPU's clock.
    Kernel {
        channel: u32,
        start_ns: u64,
        end_ns: Option<u64>,
    },
    Link(ProxyLink),
    Step {
        link: ProxyLink,
        times: StepTimes,
        end_ns: Option<u64>,
    },
}

/// One end of a network connection.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ProxyLink {
    pub rank: u32,
    pub channel: u32,
    pub peer: u32,
    pub direction: Direction,
}

pub fn with_log<T>(work: impl FnOnce(&mut EventLog) -> T) -> T {
    static LOG: Mutex<EventLog> = Mutex::new(EventLog::new());
    work(&mut lock(&LOG))
}

impl EventLog {
    const fn new() -> Self {
        Self {
            events: BTreeMap::new(),
            last_id: 0,
            own_ranks: BTreeSet::new(),
            ignored_inputs: Vec::new(),
            dropped: 0,
        }
    }

    pub fn register_rank(&mut self, rank: u32, ignored_input: u64) {
        self.own_ranks.insert(rank);
        self.ignored_inputs.push(ignored_input);
    }

    pub fn start_collective(&mut self, rank: u32, input: u64, used: Used) -> Option<Id> {
        (!self.ignored_inputs.contains(&input)).then(|| self.start(rank, EventKind::Collective(used)))
    }

    pub fn start_point_to_point(&mut self, rank: u32) -> Option<Id> {
        Some(self.start(rank, EventKind::PointToPoint))
    }

    pub fn start_kernel(&mut self, call: Id, channel: u32, start_ns: u64) -> Option<Id> {
        let rank = self.events.get(&call)?.rank;
        Some(self.start(rank, EventKind::Kernel { channel, start_ns, end_ns: None }))
    }

    pub fn start_link(&mut self, link: ProxyLink) -> Option<Id> {
        Some(self.start(link.rank, EventKind::Link(link)))
    }

    pub fn start_step(&mut self, link: Id, start_ns: u64) -> Option<Id> {
        let EventKind::Link(link) = self.events.get(&link)?.kind else { return None };
        if self.events.len() >= MAX_EVENTS {
            self.dropped += 1;
            return None;
        }
        let times = StepTimes::new(link.direction == Direction::Send, start_ns);
        Some(self.start(link.rank, EventKind::Step { link, times, end_ns: None }))
    }

    fn start(&mut self, rank: u32, kind: EventKind) -> Id {
        self.last_id += 1;
        self.events.insert(Id(self.last_id), Event { rank, is_open: true, kind });
        Id(self.last_id)
    }

    pub fn enter_phase(&mut self, step: Id, phase: usize, at_ns: u64, bytes: u64) {
        if let Some(Event { kind: EventKind::Step { times, .. }, .. }) = self.events.get_mut(&step) {
            times.enter_phase(phase, at_ns, bytes);
        }
    }

    pub fn end_kernel(&mut self, kernel: Id, gpu_ns: u64) {
        if let Some(Event { kind: EventKind::Kernel { end_ns, .. }, .. }) = self.events.get_mut(&kernel) {
            *end_ns = Some(gpu_ns);
        }
    }

    pub fn stop(&mut self, id: Id, at_ns: u64) {
        if let Some(event) = self.events.get_mut(&id) {
            event.is_open = false;
            if let EventKind::Step { end_ns, .. } = &mut event.kind {
                *end_ns = Some(at_ns);
            }
        }
    }

    /// A rank's events, with those of ranks in other processes if it is the first here.
    pub fn events_for(&self, rank: u32) -> impl Iterator<Item = (&Id, &Event)> {
        let is_first = self.own_ranks.first() == Some(&rank);
        self.events
            .iter()
            .filter(move |(_, event)| event.rank == rank || is_first && !self.own_ranks.contains(&event.rank))
    }

    /// Removes what [`EventLog::events_for`] gives, in the order in which it began, and the count of dropped steps.
    pub fn take(&mut self, rank: u32) -> (Vec<Event>, u64) {
        let ids: Vec<Id> = self.events_for(rank).map(|(id, _)| *id).collect();
        (ids.iter().filter_map(|id| self.events.remove(id)).collect(), std::mem::take(&mut self.dropped))
    }
}
