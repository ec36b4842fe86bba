//! One process of the job: its messages, and the ranks that they are about.

use std::io::{ErrorKind, Read};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use collbench_profiler::watch::{self as plugin, Heartbeat, Member, Message, count_file};
use collbench_records::{Liveness, Record};

use crate::kinds::Kinds;
use crate::rank::Rank;

/// So that one busy process does not starve the others.
const MOST_BYTES_AT_ONCE: u64 = 4 << 20;
/// A longer gap on either clock means that the job or the watcher was suspended, which is nobody's stall.
pub const LONGEST_GAP: Duration = Duration::from_secs(1);

pub struct Process {
    /// `None` once the process has ended.
    socket: Option<UnixStream>,
    /// The start of a line.
    unread: Vec<u8>,
    about: plugin::Process,
    /// One for each GPU that it drives.
    pub ranks: Vec<Rank>,
    heartbeat: Heartbeat,
    /// Since its last heartbeat.
    silence: Duration,
    heard_calls: usize,
    last_call: usize,
    pub lost_calls: u64,
}

impl Process {
    pub fn new(socket: UnixStream) -> Self {
        Self {
            socket: Some(socket),
            unread: Vec::new(),
            about: plugin::Process::default(),
            ranks: Vec::new(),
            heartbeat: Heartbeat::default(),
            silence: Duration::ZERO,
            heard_calls: 0,
            last_call: 0,
            lost_calls: 0,
        }
    }

    pub fn has_ended(&self) -> bool {
        self.socket.is_none()
    }

    /// Whether it has stopped or ended, as far as can be told in the time of a few heartbeats.
    pub fn is_silent(&self) -> bool {
        self.silence >= LONGEST_GAP
    }

    /// Takes in what has arrived in the time since the last look, and gives its size.
    pub fn read(&mut self, folder: &Path, kinds: &mut Kinds, elapsed: Duration) -> usize {
        self.silence += elapsed.min(LONGEST_GAP);
        let Some(socket) = &self.socket else { return 0 };
        let mut bytes = std::mem::take(&mut self.unread);
        let before = bytes.len();
        let has_ended = match socket.take(MOST_BYTES_AT_ONCE).read_to_end(&mut bytes) {
            Ok(count) => (count as u64) < MOST_BYTES_AT_ONCE,
            Err(error) => error.kind() != ErrorKind::WouldBlock,
        };
        let arrived = bytes.len() - before;
        self.unread = bytes.split_off(bytes.iter().rposition(|byte| *byte == b'\n').map_or(0, |at| at + 1));
        for message in String::from_utf8_lossy(&bytes).lines().filter_map(Message::parse) {
            self.hear(message, kinds);
        }
        if has_ended {
            self.socket = None;
            let calls = std::fs::read_to_string(count_file(folder, self.about.pid));
            self.count_lost(calls.ok().and_then(|text| text.parse().ok()).unwrap_or(0));
        }
        arrived
    }

    fn hear(&mut self, message: Message, kinds: &mut Kinds) {
        match message {
            Message::Process(about) => self.about = about,
            Message::Joined(member) => self.join(member),
            Message::Call(call) => {
                let is_new = call.number > self.last_call;
                self.heard_calls += usize::from(is_new);
                self.last_call = self.last_call.max(call.number);
                self.ranks.iter_mut().for_each(|rank| rank.hear_call(&call, is_new, kinds));
            }
            Message::Steps(steps) => self.ranks.iter_mut().for_each(|rank| rank.hear_steps(&steps)),
            Message::Left(member) => self.ranks.iter_mut().for_each(|rank| rank.leave(member)),
            Message::Heartbeat(heartbeat) => {
                let elapsed = Duration::from_nanos(heartbeat.now_ns.saturating_sub(self.heartbeat.now_ns));
                (self.heartbeat, self.silence) = (heartbeat, Duration::ZERO);
                self.count_lost(heartbeat.told);
                self.ranks.iter_mut().for_each(|rank| rank.pass(elapsed.min(LONGEST_GAP), heartbeat.oldest));
            }
        }
    }

    fn count_lost(&mut self, calls: usize) {
        self.lost_calls = self.lost_calls.max(calls.saturating_sub(self.heard_calls) as u64);
    }

    fn join(&mut self, member: Member) {
        match self.ranks.iter_mut().find(|rank| rank.can_be(&member)) {
            Some(rank) => rank.join(member),
            None => self.ranks.push(Rank::new(member)),
        }
    }

    /// Its number and the job's size. NCCL knows neither, so they are those of its largest communicator, unless the
    /// launcher speaks of a larger job.
    pub fn place(&self, rank: &Rank) -> (u32, u32) {
        let launched = self.about.place.map(Into::into).filter(|_| self.ranks.len() == 1);
        launched.filter(|&(number, world)| number < world && world > rank.place.1).unwrap_or(rank.place)
    }

    pub fn liveness(&self, rank: &Rank, hang_after: Duration) -> Liveness {
        match rank.stall {
            Some(_) => Liveness::Stalled,
            None if self.silence >= hang_after.max(LONGEST_GAP) => Liveness::Silent,
            None => Liveness::Unknown,
        }
    }

    pub fn record(&self, rank: &Rank, host: &str, hang_after: Duration) -> Record {
        let (number, world) = self.place(rank);
        Record {
            rank: Some(number),
            world: Some(world),
            host: Some(host.into()),
            liveness: self.liveness(rank, hang_after),
            lost_calls: self.lost_calls,
            ..rank.stall.clone().unwrap_or_else(|| rank.record())
        }
    }
}
