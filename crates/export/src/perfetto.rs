//! Writes stored operations as a Chrome JSON trace: a process for each rank, a track for each lane and
//! proxy, and arrows from sends to receives.

use std::collections::{BTreeSet, HashMap};
use std::io::{self, Write};
use std::path::Path;

use collbench_core::event::Direction;
use collbench_core::{Error, Result};
use collbench_files::save_with;
use collbench_run::{Cell, Row, Run, RunInfo, TracedOperation};
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::steps::{AnyStep, StepKind, senders};

/// A step takes about 600 bytes, and a browser tab has limited memory.
const MOST_STEPS_OF_A_RUN: u64 = 200_000;

/// What a trace file holds.
#[derive(Debug, PartialEq, Serialize)]
pub struct Written {
    pub operations: usize,
    pub steps: u64,
    /// Steps of those operations that the run folder did not keep.
    pub steps_left_out: u64,
    /// Stored operations that did not fit in a trace of the whole run.
    pub operations_left_out: usize,
}

/// Writes the operations of one cell, or else the first operations of the run.
pub fn write_perfetto(run: &Run, cell: Option<u32>, path: &Path) -> Result<Written> {
    let rows: HashMap<u32, &Row> = run.rows.iter().map(|row| (row.cell.number, row)).collect();
    if let Some(cell) = cell.filter(|cell| !rows.contains_key(cell)) {
        return Err(Error::invalid(format!("--cell {cell}"), "no row of results.csv has that number"));
    }
    let mut written = Written { operations: 0, steps: 0, steps_left_out: 0, operations_left_out: 0 };
    let mut operations = Vec::new();
    for operation in run.operations()? {
        let operation = operation?;
        if cell.is_some_and(|cell| cell != operation.cell) || !rows.contains_key(&operation.cell) {
            continue;
        }
        if cell.is_none() && written.steps >= MOST_STEPS_OF_A_RUN {
            written.operations_left_out += 1;
            continue;
        }
        written.operations += 1;
        written.steps += operation.trace.steps();
        written.steps_left_out += operation.left_out;
        operations.push(operation);
    }
    operations.sort_by_key(|operation| operation.start_ns);
    let Some(first) = operations.first() else {
        let what = cell.map_or("the run".to_owned(), |cell| format!("cell {cell}"));
        return Err(Error::invalid("--perfetto", format!("{what} has no traced operation")));
    };

    let place = format!("--perfetto {}", path.display());
    if run.owns(path) {
        return Err(Error::invalid(place, "that is one of the run's own files"));
    }
    let origin_ns = first.start_ns;
    let operations = operations.iter().map(|operation| (&rows[&operation.cell].cell, operation));
    let write = |file: &mut dyn Write| {
        TraceWriter { file, origin_ns, threads: HashMap::new(), thread_count: 0, arrows: 0 }
            .write(&run.info, operations)
    };
    save_with(path, write).map_err(|cause| Error::invalid(place, cause))?;
    Ok(written)
}

/// What a group of tracks shows. Within a rank they are listed in this order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum TrackGroup {
    Operations,
    Lane { rank: u32, channel: u32, lane: u32 },
    Proxy { rank: u32, channel: u32, direction: Direction, peer: u32 },
}

/// Chrome's (process, thread).
type Track = (u64, usize);

struct TraceWriter<'file> {
    file: &'file mut dyn Write,
    /// Times count from here, because a double has no room for nanoseconds since 1970.
    origin_ns: u64,
    /// Each subject's threads, and when the last slice on each ends.
    threads: HashMap<TrackGroup, Vec<(usize, u64)>>,
    thread_count: usize,
    arrows: u64,
}

impl TrackGroup {
    fn of(&AnyStep { kind, rank, channel, .. }: &AnyStep) -> Self {
        match kind {
            StepKind::Kernel { lane, .. } => Self::Lane { rank, channel, lane },
            StepKind::Proxy { direction, message } => {
                Self::Proxy { rank, channel, direction, peer: message.peer }
            }
        }
    }

    /// Process 0 is the idle task to Perfetto, so ranks start at 2.
    fn process(self) -> u64 {
        match self {
            Self::Operations => 1,
            Self::Lane { rank, .. } | Self::Proxy { rank, .. } => u64::from(rank) + 2,
        }
    }

    fn name(self) -> String {
        match self {
            Self::Operations => "operations".to_owned(),
            Self::Lane { channel, lane, .. } => format!("channel {channel} lane {lane}"),
            Self::Proxy { channel, direction, peer, .. } => {
                format!("proxy channel {channel} {direction} peer {peer}")
            }
        }
    }
}

impl TraceWriter<'_> {
    fn write<'a>(
        mut self,
        info: &RunInfo,
        operations: impl Iterator<Item = (&'a Cell, &'a TracedOperation)>,
    ) -> io::Result<()> {
        let title = process_name(TrackGroup::Operations, format!("run {}", info.id));
        write!(self.file, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[\n{title}")?;
        for device in &info.devices {
            let (rank, host, name) = (device.rank, &device.host, &device.name);
            let lane = TrackGroup::Lane { rank, channel: 0, lane: 0 };
            self.event(&process_name(lane, format!("rank {rank} on {host} ({name})")))?;
        }
        for (cell, operation) in operations {
            self.operation(cell, operation)?;
        }
        self.name_threads()?;
        self.file.write_all(b"\n]}\n")?;
        self.file.flush()
    }

    fn event(&mut self, event: &Value) -> io::Result<()> {
        self.file.write_all(b",\n")?;
        Ok(serde_json::to_writer(&mut self.file, event)?)
    }

    fn microseconds(&self, time_ns: u64) -> f64 {
        (time_ns - self.origin_ns) as f64 / 1e3
    }

    /// A track of `subject` that is free from `start_ns` on. Perfetto drops a slice that partly overlaps
    /// another on its track, and proxy steps do overlap.
    fn free_track(&mut self, subject: TrackGroup, start_ns: u64, end_ns: u64) -> Track {
        let threads = self.threads.entry(subject).or_default();
        let at = threads.iter().position(|&(_, busy_to_ns)| busy_to_ns <= start_ns).unwrap_or_else(|| {
            self.thread_count += 1;
            // A thread that shares its number with a process would be shown as its main thread.
            threads.push((1_000_000 + self.thread_count, 0));
            threads.len() - 1
        });
        threads[at].1 = end_ns;
        (subject.process(), threads[at].0)
    }

    fn slice(
        &mut self,
        (pid, tid): Track,
        name: &str,
        (start_ns, length_ns): (u64, u64),
        args: Value,
    ) -> io::Result<()> {
        let (ts, dur) = (self.microseconds(start_ns), length_ns as f64 / 1e3);
        self.event(
            &json!({"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": ts, "dur": dur, "args": args}),
        )
    }

    fn operation(&mut self, cell: &Cell, operation: &TracedOperation) -> io::Result<()> {
        let (start_ns, end_ns) = (operation.start_ns, operation.end_ns);
        let mut args: Map<_, _> =
            Cell::AXES.map(String::from).into_iter().zip(cell.axes().map(Value::from)).collect();
        args.insert("steps_left_out".to_owned(), operation.left_out.into());
        args.insert("steps_dropped".to_owned(), operation.trace.dropped.into());
        let name = format!("cell {}: {} {} {} B", cell.number, cell.collective, cell.algorithm, cell.bytes);
        let track = self.free_track(TrackGroup::Operations, start_ns, end_ns);
        self.slice(track, &name, (start_ns, end_ns - start_ns), args.into())?;

        let steps = AnyStep::all(&operation.trace, cell.engine);
        let tracks = steps.iter().map(|step| self.step(step)).collect::<io::Result<Vec<_>>>()?;
        for (to, from) in senders(&operation.trace, &steps).into_iter().enumerate() {
            if let Some(from) = from {
                self.arrow((&steps[from], tracks[from]), (&steps[to], tracks[to]))?;
            }
        }
        Ok(())
    }

    fn step(&mut self, step: &AnyStep) -> io::Result<Track> {
        let mut start_ns = step.start_ns;
        let track = self.free_track(TrackGroup::of(step), start_ns, step.end_ns);
        let (from, to) = (step.received.map(|message| message.peer), step.sent.map(|message| message.peer));
        let mut args = json!({"bytes": step.bytes});
        for (name, peer) in [("from", from), ("to", to)].into_iter().filter(|(_, peer)| peer.is_some()) {
            args[name] = peer.into();
        }
        self.slice(track, step.name(), (start_ns, step.end_ns - start_ns), args)?;
        for &(phase, length_ns) in step.phases_ns.iter().filter(|(_, length_ns)| *length_ns > 0) {
            self.slice(track, phase, (start_ns, length_ns), json!({}))?;
            start_ns += length_ns;
        }
        Ok(track)
    }

    /// An arrow from the phase that sends to the phase after the wait for it. Its ends bind to the slices
    /// around them and it cannot point backwards, so a coarse clock may leave no place for one.
    fn arrow(
        &mut self,
        (sender, from): (&AnyStep, Track),
        (receiver, to): (&AnyStep, Track),
    ) -> io::Result<()> {
        let last_instant_ns = |step: &AnyStep| (step.end_ns > step.start_ns).then(|| step.end_ns - 1);
        let (Some(sender_last_ns), Some(receiver_last_ns)) =
            (last_instant_ns(sender), last_instant_ns(receiver))
        else {
            return Ok(());
        };
        let leaves_ns = sender.sends_at_ns.min(sender_last_ns).min(receiver_last_ns);
        if leaves_ns < sender.start_ns {
            return Ok(());
        }
        let arrives_ns = receiver.received_at_ns.clamp(leaves_ns, receiver_last_ns);
        self.arrows += 1;
        for (kind, (pid, tid), time_ns) in [("s", from, leaves_ns), ("f", to, arrives_ns)] {
            let (id, ts) = (self.arrows, self.microseconds(time_ns));
            self.event(&json!({
                "ph": kind, "bp": "e", "cat": "message", "name": "message", "id": id, "pid": pid, "tid": tid, "ts": ts
            }))?;
        }
        Ok(())
    }

    fn name_threads(&mut self) -> io::Result<()> {
        let threads = self
            .threads
            .iter()
            .flat_map(|(&subject, threads)| threads.iter().map(move |&(tid, _)| (subject, tid)));
        let threads: BTreeSet<_> = threads.collect();
        for (&(subject, tid), position) in threads.iter().zip(0..) {
            let pid = subject.process();
            for (name, args) in [
                ("thread_name", json!({"name": subject.name()})),
                ("thread_sort_index", json!({"sort_index": position})),
            ] {
                self.event(&json!({"ph": "M", "name": name, "pid": pid, "tid": tid, "args": args}))?;
            }
        }
        Ok(())
    }
}

fn process_name(subject: TrackGroup, name: String) -> Value {
    json!({"ph": "M", "name": "process_name", "pid": subject.process(), "args": {"name": name}})
}
