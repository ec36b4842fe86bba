//! The watcher's loop: hear the processes, then judge, publish and write what is due.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use collbench_records::Record;

use crate::alarms::Alarms;
use crate::files::{Files, Version};
use crate::folder::Folder;
use crate::kinds::Kinds;
use crate::metrics::Metrics;
use crate::process::Process;
use crate::rank::Rank;
use crate::{Notice, Options, RuleUse};

const READING_PERIOD: Duration = Duration::from_millis(50);
/// With this much in one look, a socket was nearly full, and more is waiting.
const BACKLOG_BYTES: usize = 64 << 10;
const TICK: Duration = Duration::from_millis(500);
/// Late ranks are looked for this often.
const JUDGING_PERIOD: Duration = Duration::from_secs(10);
/// A hang is judged this long after the first rank has passed the threshold, when its peers have too.
const SETTLING_TIME: Duration = Duration::from_secs(1);

pub struct Session {
    folder: Folder,
    options: Options,
    has_benchmark: bool,
    kinds: Kinds,
    /// In the order in which they came.
    processes: Vec<Process>,
    files: Option<Files>,
    alarms: Alarms,
    judged_at: Instant,
    has_told_of_rule: bool,
    /// Those of processes that have been forgotten.
    lost_calls: u64,
}

impl Session {
    pub fn new(folder: Folder, mut options: Options) -> std::io::Result<Self> {
        Ok(Self {
            folder,
            has_benchmark: options.benchmark.is_some(),
            kinds: Kinds::new(options.benchmark.take().unwrap_or_default()),
            processes: Vec::new(),
            files: options.out.take().map(|out| Files::start(out, options.tell)).transpose()?,
            alarms: Alarms::default(),
            judged_at: Instant::now(),
            has_told_of_rule: false,
            lost_calls: 0,
            options,
        })
    }

    /// `end` gives whether the command succeeded.
    pub fn run(mut self, end: &Receiver<bool>) {
        let (mut read_at, mut ticked_at) = (Instant::now(), Instant::now());
        let has_succeeded = loop {
            let elapsed = std::mem::replace(&mut read_at, Instant::now()).elapsed();
            let has_backlog = self.read(elapsed) >= BACKLOG_BYTES;
            if ticked_at.elapsed() >= TICK {
                self.tick();
                ticked_at = Instant::now();
            }
            match end.recv_timeout(if has_backlog { Duration::ZERO } else { READING_PERIOD }) {
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
                Ok(has_succeeded) => break has_succeeded,
            }
        };
        self.read(Duration::ZERO);
        self.finish(has_succeeded);
    }

    /// Gives the most bytes that one process had sent.
    fn read(&mut self, elapsed: Duration) -> usize {
        self.processes.extend(std::iter::from_fn(|| self.folder.accept()).map(Process::new));
        let read = |process: &mut Process| {
            let bytes = process.read(self.folder.path(), &mut self.kinds, elapsed);
            process.ranks.iter_mut().for_each(|rank| rank.note_stall(self.options.hang_after));
            bytes
        };
        self.processes.iter_mut().map(read).max().unwrap_or(0)
    }

    fn tick(&mut self) {
        self.forget_earlier_runs();
        let (ranks, hang_after) = (self.ranks(), self.options.hang_after);
        let has_stall = ranks.values().any(|(_, rank)| rank.stall.is_some());
        let is_stuck = ranks.values().any(|(_, rank)| rank.running_for >= hang_after + SETTLING_TIME);
        let is_due = match self.alarms.is_stuck {
            true => !has_stall,
            false => is_stuck || !has_stall && self.judged_at.elapsed() >= JUDGING_PERIOD,
        };
        // The files first, so that they bear out what is told.
        self.write_due();
        if is_due {
            self.judge();
        }
        self.check_rules();
        self.publish();
    }

    fn finish(mut self, has_succeeded: bool) {
        self.forget_earlier_runs();
        if has_succeeded {
            self.processes.iter_mut().flat_map(|process| &mut process.ranks).for_each(Rank::end_stall);
        }
        let (records, tell) = (self.records(), self.options.tell);
        self.judge();
        self.check_rules();
        self.publish();
        if let Some((_, rank)) = self.ranks().get(&0).filter(|_| self.has_benchmark) {
            let communicators = rank.communicators.values();
            let kinds =
                communicators.flat_map(|own| own.tallies.iter().map(|it| (own.member.ranks, it.0, it.1)));
            tell(Notice::Comparison(kinds.collect()));
        }
        match self.lost_calls + self.processes.iter().map(|process| process.lost_calls).sum::<u64>() {
            0 if records.is_empty() => tell(Notice::SawNothing),
            0 => {}
            lost_calls => tell(Notice::Lost(lost_calls)),
        }
        drop(self.folder);
        std::thread::scope(|scope| {
            scope.spawn(|| self.files.map(|files| files.finish(records)));
            self.options.publisher.and_then(|it| it.finish()).map(Notice::Warning).map(tell);
        });
    }

    /// By their numbers. Where two have the same, the later one counts.
    fn ranks(&self) -> BTreeMap<u32, (&Process, &Rank)> {
        let all =
            self.processes.iter().flat_map(|process| process.ranks.iter().map(move |rank| (process, rank)));
        all.map(|(process, rank)| (process.place(rank).0, (process, rank))).collect()
    }

    fn records(&self) -> Vec<Record> {
        let Options { host, hang_after, .. } = &self.options;
        self.ranks().values().map(|(process, rank)| process.record(rank, host, *hang_after)).collect()
    }

    /// Once an ended process's rank has come again, as after a restart, all that ended before are of an earlier run.
    fn forget_earlier_runs(&mut self) {
        let numbers =
            |process: &Process| Vec::from_iter(process.ranks.iter().map(|rank| process.place(rank).0));
        let mut ended = BTreeSet::new();
        let mut first_of_run = 0;
        for (at, process) in self.processes.iter().enumerate() {
            if numbers(process).iter().any(|number| ended.contains(number)) {
                (first_of_run, ended) = (at, BTreeSet::new());
            }
            ended.extend(numbers(process).into_iter().filter(|_| process.has_ended()));
        }
        for process in
            Vec::from_iter(self.processes.extract_if(..first_of_run, |process| process.has_ended()))
        {
            self.lost_calls += process.lost_calls;
        }
    }

    fn judge(&mut self) {
        self.alarms.judge(self.records(), self.options.tell);
        self.judged_at = Instant::now();
    }

    fn check_rules(&mut self) {
        let communicators =
            self.processes.iter().flat_map(|it| &it.ranks).flat_map(|it| it.communicators.values());
        let mut kinds = communicators.flat_map(|own| own.tallies.keys().map(|kind| (kind, own.member.ranks)));
        if !self.has_told_of_rule
            && let Some((kind, ranks)) = kinds.find(|(kind, _)| kind.rule == RuleUse::Ignored)
        {
            (self.options.tell)(Notice::IgnoredRule(kind, ranks));
            self.has_told_of_rule = true;
        }
    }

    fn publish(&self) {
        let Options { publisher: Some(publisher), name, host, hang_after, tell, .. } = &self.options else {
            return;
        };
        let mut metrics = Metrics::new(name);
        for (number, (process, rank)) in self.ranks() {
            metrics.add_rank(number, host, process, rank, *hang_after);
        }
        self.alarms.suspects.iter().for_each(|suspect| metrics.add_suspect(suspect));
        publisher.publish(metrics.text());
        publisher.take_warning().map(Notice::Warning).map(tell);
    }

    fn write_due(&mut self) {
        let (Some(files), Options { host, hang_after, .. }) = (&self.files, &self.options) else { return };
        let due = self.ranks().into_iter().filter_map(|(number, (process, rank))| {
            let liveness = process.liveness(rank, *hang_after);
            let version = Version { changes: rank.version, liveness, lost_calls: process.lost_calls };
            let has_settled = process.has_ended() || rank.quiet_for >= *hang_after;
            files
                .is_due(number, version, has_settled)
                .then(|| (version, process.record(rank, host, *hang_after)))
        });
        let due = due.collect();
        if let Some(files) = &mut self.files {
            files.offer(due);
        }
    }
}
