//! The host's executor. Each lane is a state machine that runs steps until one would have to wait.

mod exchange;
mod float8;
mod moves;
mod protocol;
mod reduce;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use collbench_core::event::now_ns;
use collbench_core::threads::lock;
use collbench_schedule::Slowdown;
use collbench_schedule::flat::{
    Awaited, FlatLane, FlatProgram, ITEM_WAIT_DATA, ITEM_WAIT_LANE, Item, MoveHead, StepHead, Word,
};
use fastrand::Rng;

use super::timeline::{Stamps, Timeline};
use super::{DeviceStatus, Relocation};
use crate::device::{Advance, Task};
use moves::Mover;

pub struct Executable {
    pub program: FlatProgram,
    status: Arc<DeviceStatus>,
    mover: Mover,
    /// Launches of one program never overlap, so they all use this.
    launch: Mutex<Launch>,
}

struct Launch {
    lanes: Vec<Cursor>,
    /// The lanes that have not ended. It is empty between launches.
    running: Vec<usize>,
    /// What its items' addresses are relative to.
    addresses: Vec<u64>,
    /// The tag of an exchange that is under way, and the rank that it waits for.
    exchange: Option<(u64, u16)>,
}

/// One launch of a relocatable program.
pub struct Relocated(pub Arc<Executable>, pub Relocation);

/// Where a lane stands.
#[derive(Default)]
struct Cursor {
    /// Each port's count when the launch began.
    bases: Vec<u64>,
    at: usize,
    pass: u32,
    step: usize,
    /// The step's words, once they have been resolved.
    words: Vec<Word>,
    /// What the step last had to wait for: an item kind and a port.
    blocked_on: Option<(u8, u16)>,
    traced_steps: usize,
    timeline: Timeline,
    stamps: Stamps,
}

/// # Safety
/// `address` must be an aligned counter that outlives the reference, and that is only used atomically.
unsafe fn counter<'a>(address: u64) -> &'a AtomicU64 {
    // SAFETY: the caller vouches for it.
    unsafe { AtomicU64::from_ptr(address as *mut u64) }
}

impl Executable {
    pub fn new(program: FlatProgram, status: Arc<DeviceStatus>, traced: bool) -> Self {
        let cursor = |(lane, traced_steps): (&FlatLane, u64)| Cursor {
            bases: vec![0; lane.ports.len()],
            words: Vec::with_capacity(super::most_items(lane)),
            traced_steps: traced_steps as usize,
            timeline: Timeline { start_ns: 0, steps: Vec::with_capacity(traced_steps as usize) },
            ..Cursor::default()
        };
        let lanes: Vec<Cursor> =
            program.lanes.iter().zip(super::traced_steps(&program, traced)).map(cursor).collect();
        let running = Vec::with_capacity(lanes.len());
        let launch = Mutex::new(Launch { running, lanes, addresses: vec![0], exchange: None });
        Self { mover: Mover::new(&program), program, status, launch }
    }

    pub fn timelines(&self) -> Vec<Timeline> {
        lock(&self.launch).lanes.iter().map(|cursor| cursor.timeline.clone()).collect()
    }

    /// Runs a lane until it would have to wait, or for one step.
    fn run_lane(
        &self,
        lane: &FlatLane,
        cursor: &mut Cursor,
        addresses: &[u64],
        single_step: bool,
    ) -> Advance {
        let mut advance = Advance::Blocked;
        while cursor.at < lane.loops.len() {
            if (single_step && advance == Advance::Moved) || !self.try_step(lane, cursor, addresses) {
                return advance;
            }
            advance = Advance::Moved;
        }
        Advance::Done
    }

    fn try_step(&self, lane: &FlatLane, cursor: &mut Cursor, addresses: &[u64]) -> bool {
        let each = &lane.loops[cursor.at];
        let items = &each.items[each.steps[cursor.step].items.clone()];
        let head: StepHead = items[0].head();
        if cursor.words.is_empty() {
            cursor.words.extend(
                items
                    .iter()
                    .map(|item| item.resolve(cursor.bases[usize::from(item.port)], cursor.pass, addresses)),
            );
        }
        let obstacle = self.obstacle(head, items, &cursor.words);
        cursor.note(obstacle);
        if obstacle.is_some() {
            return false;
        }

        let slowed_since = (head.extra_percent > 0).then(Instant::now);
        for (each, operands) in moves(head, &cursor.words) {
            // SAFETY: the operands lie in memory that the launcher keeps alive, and the step's waits have made it ours.
            unsafe { self.mover.run(each, operands) };
        }
        if let Some(began) = slowed_since {
            Slowdown::linger(began, head.extra_percent);
        }
        let wire = self.program.wire;
        for post in &cursor.words[usize::from(head.first_post)..][..usize::from(head.posts)] {
            // SAFETY: a post is a live counter, or a whole slot that has been read and not yet released.
            unsafe {
                if !post.flagged() {
                    counter(post.address()).store(post.value, Ordering::Release);
                } else if wire.cleans_after(post.value) {
                    (post.address() as *mut u8).write_bytes(0, wire.slot_bytes as usize);
                }
            }
        }
        let heartbeat = self.status.heartbeat();
        heartbeat.store(heartbeat.load(Ordering::Relaxed) + 1, Ordering::Relaxed);
        cursor.end_step(each.steps.len(), each.passes);
        true
    }

    /// The first thing that the step still has to wait for, in the order of the phases.
    fn obstacle(&self, head: StepHead, items: &[Item], words: &[Word]) -> Option<(u8, u16)> {
        let mut waits = items.iter().zip(words).skip(usize::from(head.first_post + head.posts));
        // SAFETY: a wait's address is a live counter.
        let seen = |word: &Word| unsafe { counter(word.address()) }.load(Ordering::Acquire);
        let unmet = waits.find(|(_, word)| (seen(word).wrapping_sub(word.value) as i64) < 0);
        let unmet = unmet.map(|(item, _)| (item.kind, item.port));
        if unmet.is_some_and(|(kind, _)| kind <= ITEM_WAIT_DATA) {
            return unmet;
        }
        let missing = moves(head, words).find_map(|(each, operands)| {
            let mut flagged = operands[..usize::from(each.sources)].iter().filter(|source| source.flagged());
            // SAFETY: a flagged source is a piece of that length in a live slot.
            flagged.find(|source| !unsafe {
                protocol::has_arrived(self.program.wire, source, each.bytes as usize)
            })
        });
        missing.map(|source| (ITEM_WAIT_DATA, source.port())).or(unmet)
    }

    fn give_up(&self, launch: &mut Launch) {
        if let Some((_, peer)) = launch.exchange.take() {
            let code = Awaited::Data { peer: peer.into(), channel: 0 }.code();
            self.status.report(0, false).store(code, Ordering::Release);
        }
        for index in launch.running.drain(..) {
            if let Some((_, port)) = launch.lanes[index].blocked_on {
                let code = self.program.lanes[index].ports[usize::from(port)].stall_code;
                self.status.report(index as u64, false).store(code, Ordering::Release);
            }
        }
    }

    fn run(&self, relocation: Option<&Relocation>, shuffle: Option<&mut Rng>) -> Advance {
        let launch = &mut *lock(&self.launch);
        if self.status.abort.is_raised() {
            self.give_up(launch);
            return Advance::Done;
        }
        if launch.running.is_empty() {
            if relocation.is_some_and(|relocation| !launch.relocate(relocation)) {
                return Advance::Blocked;
            }
            launch.running.extend(0..launch.lanes.len());
            launch.lanes.iter_mut().zip(&self.program.lanes).for_each(|(cursor, lane)| cursor.begin(lane));
        }
        let chosen = shuffle.and_then(|rng| rng.choice(launch.running.iter().copied()));
        let mut moved = false;
        launch.running.retain(|&index| {
            if chosen.is_some_and(|chosen| chosen != index) {
                return true;
            }
            let (lane, cursor) = (&self.program.lanes[index], &mut launch.lanes[index]);
            let advance = self.run_lane(lane, cursor, &launch.addresses, chosen.is_some());
            moved |= advance != Advance::Blocked;
            advance != Advance::Done
        });
        match (launch.running.is_empty(), moved) {
            (true, _) => Advance::Done,
            (false, true) => Advance::Moved,
            (false, false) => Advance::Blocked,
        }
    }
}

impl Task for Executable {
    fn advance(&self, shuffle: Option<&mut Rng>) -> Advance {
        self.run(None, shuffle)
    }
}

impl Task for Relocated {
    fn advance(&self, shuffle: Option<&mut Rng>) -> Advance {
        self.0.run(Some(&self.1), shuffle)
    }
}

impl Launch {
    /// Says whether all addresses are known by now.
    fn relocate(&mut self, relocation: &Relocation) -> bool {
        self.addresses.clear();
        self.addresses.extend_from_slice(&relocation.addresses);
        if relocation.exchanging_ranks > 0 {
            let tag = self.exchange.map_or_else(|| relocation.give_addresses(), |(tag, _)| tag);
            self.exchange = relocation.take_addresses(tag, &mut self.addresses).err().map(|peer| (tag, peer));
        }
        self.exchange.is_none()
    }
}

impl Cursor {
    /// Takes the ports' counts, and leaves them as the next launch must find them.
    fn begin(&mut self, lane: &FlatLane) {
        // SAFETY: a port's count is a live word that only this lane uses.
        let count = |address| unsafe { counter(address) };
        for (base, port) in self.bases.iter_mut().zip(&lane.ports).filter(|(_, port)| port.count_address != 0)
        {
            *base = count(port.count_address).load(Ordering::Relaxed);
        }
        for (base, port) in self.bases.iter().zip(&lane.ports).filter(|(_, port)| port.advance != 0) {
            count(port.count_address).store(base.wrapping_add(port.advance), Ordering::Relaxed);
        }
        self.at = 0;
        self.timeline.start_ns = 0;
        self.timeline.steps.clear();
    }

    /// Notes what the step waits for now, and so when its previous wait ended.
    fn note(&mut self, obstacle: Option<(u8, u16)>) {
        let previous = std::mem::replace(&mut self.blocked_on, obstacle);
        if self.timeline.steps.len() >= self.traced_steps {
            return;
        }
        if self.timeline.start_ns == 0 {
            self.timeline.start_ns = now_ns();
        }
        let Some((kind, port)) = previous.filter(|_| previous != obstacle) else { return };
        let now = now_ns() - self.timeline.start_ns;
        match kind {
            ITEM_WAIT_LANE => self.stamps.dependency_ns = now,
            ITEM_WAIT_DATA => (self.stamps.receive_ns, self.stamps.late_port) = (now, port),
            _ => self.stamps.credit_ns = now,
        }
    }

    fn end_step(&mut self, steps: usize, passes: u32) {
        if self.timeline.steps.len() < self.traced_steps {
            let end_ns = now_ns() - self.timeline.start_ns;
            self.timeline.steps.push(Stamps { end_ns, ..std::mem::take(&mut self.stamps) });
        }
        self.words.clear();
        self.step += 1;
        if self.step == steps {
            (self.step, self.pass) = (0, self.pass + 1);
            if self.pass == passes {
                (self.pass, self.at) = (0, self.at + 1);
            }
        }
    }
}

/// A resolved step's moves, each with its sources and then its destinations.
fn moves(head: StepHead, words: &[Word]) -> impl Iterator<Item = (MoveHead, &[Word])> {
    let mut rest = &words[1..usize::from(head.first_post)];
    std::iter::from_fn(move || {
        let each: MoveHead = bytemuck::cast(*rest.split_off_first()?);
        Some((each, rest.split_off(..usize::from(each.sources + each.destinations))?))
    })
}
