//! The diagnosis in sentences and tables, which the terminal and the page share.

use std::fmt::{self, Display, Formatter};

use collbench_analysis::wording::listed;
use collbench_core::collective::names::counted;
use collbench_core::collective::size;
use collbench_records::{Frame, Operation, Source};

use crate::{
    CallName, Cause, Diagnosis, Evidence, GroupCalls, GroupShape, Hang, Lateness, Note, Parallelism,
    SlowGroup, Suspect, SuspectKind, Wait,
};

impl Diagnosis {
    /// What was read.
    pub fn facts(&self) -> String {
        let steps = self
            .steps
            .zip(self.step_us)
            .map(|(steps, us)| format!(", {} of {}", counted(steps, "step"), time(us)));
        let sources =
            Vec::from_iter(self.sources.iter().map(|each| counted(each.processes, noun(each.source))));
        format!("{}{}, from {}", counted(self.ranks, "rank"), steps.unwrap_or_default(), sources.join(", "))
    }

    pub fn headline(&self) -> String {
        let most_are_late = self.notes.iter().find(|note| matches!(note, Note::MostAreLate { .. }));
        match (&self.hang, self.suspects.first(), most_are_late) {
            (Some(hang), ..) => hang.to_string(),
            (_, None, Some(note)) => note.to_string(),
            (_, Some(worst), _) => {
                let cost = match &worst.evidence {
                    Evidence::Late(lateness) if !lateness.has_steps => Some(lateness.cost_in_a_repeat()),
                    _ => worst.delay_us.map(|us| format!(", by {} in a step", time(us))),
                };
                format!("Rank {} is {}{}.", worst.rank, worst.kind, cost.unwrap_or_default())
            }
            _ if self
                .notes
                .iter()
                .any(|note| matches!(note, Note::LateAndWaiting(_) | Note::UnknownShare { .. })) =>
            {
                "These records cannot tell whether a rank is late.".into()
            }
            _ if self.has_compared_all => "No rank stands out.".into(),
            _ if self.has_compared_times => {
                "No recorded rank stands out, but one without a record may be late.".into()
            }
            _ => "These records name no rank.".into(),
        }
    }

    /// How much of the mean rank's time goes into communication.
    pub fn exposure(&self) -> Option<String> {
        let total_us: f64 = self.times.iter().map(|rank| rank.communication_us).sum();
        let exposed_us: f64 = self.times.iter().map(|rank| rank.exposed_us).sum();
        let (steps, span) = self.steps.map_or((1, "its trace"), |steps| (steps, "a step"));
        let each = |us: f64| time(us / self.times.len() as f64 / f64::from(steps));
        (total_us > 0.0).then(|| {
            format!(
                "The mean rank spends {} of {span} in NCCL's kernels. Computation hides {:.1}% of that, and {} is exposed.",
                each(total_us),
                100.0 * (1.0 - exposed_us / total_us).max(0.0),
                each(exposed_us)
            )
        })
    }

    /// The headings and the lines of the table of calls, the most costly first. Empty columns are left out.
    pub fn call_table(&self) -> (Vec<&'static str>, Vec<Vec<String>>) {
        let mut rows = Vec::from_iter(
            self.groups.iter().flat_map(|shape| shape.calls.iter().map(move |calls| (shape, calls))),
        );
        let cost = |calls: &GroupCalls| {
            let volume = calls.bytes.unwrap_or_default() as f64 * calls.calls as f64;
            (calls.exposed_us.or(calls.total_us).unwrap_or_default(), volume)
        };
        rows.sort_by(|a, b| cost(b.1).partial_cmp(&cost(a.1)).unwrap_or(std::cmp::Ordering::Equal));
        let steps = f64::from(self.steps.unwrap_or(1));
        let lines = Vec::from_iter(rows.into_iter().map(|(shape, calls)| call_line(shape, calls, steps)));
        let [calls, total, exposed] = match self.steps {
            Some(_) => ["calls/step", "ms/step", "exposed ms/step"],
            None => ["calls", "ms", "exposed ms"],
        };
        let headings = [
            "groups",
            "looks like",
            "collective",
            "type",
            "size",
            calls,
            total,
            exposed,
            "busbw GB/s",
            "expected",
        ];
        let columns =
            Vec::from_iter((0..headings.len()).filter(|&at| lines.iter().any(|line| !line[at].is_empty())));
        let lines = lines.iter().map(|line| columns.iter().map(|&at| line[at].clone()).collect());
        (columns.iter().map(|&at| headings[at]).collect(), lines.collect())
    }
}

fn call_line(shape: &GroupShape, calls: &GroupCalls, steps: f64) -> [String; 10] {
    let text = |value: Option<String>| value.unwrap_or_default();
    let ms = |us: Option<f64>| text(us.map(|us| format!("{:.3}", us / steps / 1e3)));
    let rate = |gb_s: Option<f64>| text(gb_s.map(|gb_s| format!("{gb_s:.1}")));
    [
        shape.to_string(),
        text(shape.parallelism.map(|kind| kind.to_string())),
        calls.collective.to_string(),
        text(calls.dtype.map(|dtype| dtype.to_string())),
        text(calls.bytes.map(bytes)),
        format!("{}", (100.0 * calls.calls as f64 / steps).round() / 100.0),
        ms(calls.total_us),
        ms(calls.exposed_us),
        rate(calls.busbw_gb_s),
        rate(calls.expected_gb_s),
    ]
}

impl Suspect {
    /// Such as `rank 3 on gpu07`.
    pub fn who(&self) -> String {
        format!(
            "rank {}{}",
            self.rank,
            self.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default()
        )
    }
}

impl Display for Hang {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        if self.is_certain { self.cause.fmt(out) } else { out.write_str(&if_timed_out(&self.cause)) }
    }
}

fn if_timed_out(cause: &Cause) -> String {
    let mut text = cause.to_string();
    text.get_mut(..1).map(str::make_ascii_lowercase);
    format!("If the dumps are of a time-out, {text}")
}

impl Display for Cause {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Ranks { ranks: all, waiting: 0 } => write!(out, "The job is stuck on {}.", ranks(all)),
            Self::Mismatch(all) => {
                write!(out, "The calls of {} do not match the others'.", ranks(all))
            }
            Self::Ranks { ranks: all, waiting: 1 } => {
                write!(out, "The job is stuck on {}. Another rank only waits.", ranks(all))
            }
            Self::Ranks { ranks: all, waiting } => {
                write!(out, "The job is stuck on {}. Another {waiting} ranks only wait.", ranks(all))
            }
            Self::EvenMismatch(sides) => {
                let sides =
                    Vec::from_iter(sides.iter().map(|(call, all)| format!("{} called {call}", ranks(all))));
                write!(
                    out,
                    "The calls do not match, and the dumps cannot tell which is wrong: {}.",
                    sides.join("; ")
                )
            }
            Self::Inside { call, ranks: all } => write!(
                out,
                "The job is stuck inside {call}, on {}. Every member has issued it, so the dumps cannot tell who is at \
                 fault. Check those ranks' GPUs and links.",
                ranks(all)
            ),
            Self::Deadlock(all) => {
                write!(
                    out,
                    "The job is stuck: {} wait for each other, and the dumps cannot tell who is wrong.",
                    ranks(all)
                )
            }
            Self::NoDumps(all) => write!(
                out,
                "The job is stuck, and the records cannot tell on whom. The waits lead to {}, whose {} missing. A rank \
                 without a dump may have died, or may be waiting like the others.",
                ranks(all),
                if all.len() == 1 { "dump is" } else { "dumps are" }
            ),
            Self::Outdated(all) => write!(
                out,
                "The job is stuck, and the dumps cannot tell on whom, as they are of different moments or runs: {} had \
                 not issued calls that others have finished. Leave out the older files.",
                ranks(all)
            ),
            Self::Unknown => {
                write!(out, "The job is stuck, but the dumps lack the calls that would tell on whom.")
            }
        }
    }
}

impl Display for Evidence {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::OtherCall { own, usual, others } => {
                write!(out, "It called {own}, where {} called {}.", ranks(others), usual.what())
            }
            Self::OutOfOrder { own, awaited } => {
                write!(out, "Unlike in earlier steps, it called {own} while others wait for it in {awaited}.")
            }
            Self::NeverCalled { call, waiting, last } => {
                write!(
                    out,
                    "It never came to {call}, issued by {}, and it waits in no other call.",
                    ranks(waiting)
                )?;
                last.iter().try_for_each(|last| write!(out, " Its last call was {last}."))
            }
            Self::NeverStarted { call } => write!(
                out,
                "It issued {call}, but its GPU never started it, though the others' did and no earlier call holds it up."
            ),
            Self::NeverFinished { call } => {
                write!(
                    out,
                    "It never finished {call}, though other members did. Its GPU has probably failed."
                )
            }
            Self::NoDump { call, waiting } => write!(
                out,
                "It left no usable dump, and its log ends before {call}, in which all other members, {}, wait.",
                ranks(waiting)
            ),
            Self::Silent => {
                write!(out, "Its process has ended or is stopped, while others wait in their calls.")
            }
            Self::Late(lateness) => lateness.fmt(out),
            Self::Slow { groups } => {
                let groups = Vec::from_iter(groups.iter().map(SlowGroup::to_string));
                write!(
                    out,
                    "It loses time inside its calls. No other rank is in all of these: {}.",
                    groups.join("; ")
                )
            }
        }
    }
}

impl Lateness {
    /// Without a trace, several waits may be for one delay or for one each.
    fn cost_in_a_repeat(&self) -> String {
        let least = self.latest.as_ref().filter(|_| self.single_delay().is_none());
        let least = least.map(|(_, us)| format!("{} to ", time(us.max(0.0))));
        format!(", by {}{} in a repeat of its calls", least.unwrap_or_default(), time(self.delay_us()))
    }
}

impl Display for Lateness {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let step = if self.has_steps { "step" } else { "repeat" };
        write!(
            out,
            "It loses time before its calls, in {} of {}",
            self.late_steps,
            counted(self.steps, step)
        )?;
        if let Some((call, delay_us)) = self.single_delay() {
            write!(out, ": it comes {} late to {call}", time(*delay_us))?;
        }
        write!(out, ". Its peers wait {} longer than it does", time(self.waited_us))?;
        self.step_us.iter().try_for_each(|us| write!(out, " in a {step} of {}", time(*us)))?;
        match self.extra_compute_us {
            Some(us) if us >= self.delay_us() / 2.0 => {
                write!(out, ". Its GPU computes {} longer than theirs.", time(us))
            }
            Some(_) => write!(out, ". Its GPU is idle meanwhile, so look at its host and its data."),
            None => write!(out, "."),
        }
    }
}

impl Display for SlowGroup {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        let (name, members) = (&self.name, ranks(&self.members));
        write!(out, "group {name} ({members}) takes {:.2} times as long as like groups", self.ratio)?;
        self.extra_us_per_step.iter().try_for_each(|us| write!(out, ", or {} more in a step", time(*us)))
    }
}

impl Display for Note {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match self {
            Self::Unrecorded(source, all) => {
                write!(out, "There is no usable {} of {}.", noun(*source), ranks(all))
            }
            Self::NoDumps => write!(out, "Only Flight Recorder dumps can tell whether the job is stuck."),
            Self::NoStates => {
                write!(out, "The dumps do not say which calls finished, so they cannot show a hang.")
            }
            Self::DumpsOfRunningJob => write!(
                out,
                "The job was still running when the dumps were taken, so their unfinished calls show no hang."
            ),
            Self::NoWaitingTimes => write!(
                out,
                "The dumps do not show how long the calls have waited, so they are taken for those of a time-out. With \
                 `TORCH_NCCL_ENABLE_TIMING=1` they show it."
            ),
            Self::UsualWaits(cause) => write!(
                out,
                "Ranks wait where they often waited before, and the dumps do not show for how long. {} With \
                 `TORCH_NCCL_ENABLE_TIMING=1`, or with the job's output beside them, they would tell.",
                if_timed_out(cause)
            ),
            Self::NoTimes => write!(
                out,
                "To find a late rank, record Kineto traces, or dumps with `TORCH_NCCL_ENABLE_TIMING=1`."
            ),
            Self::NoPeers => write!(
                out,
                "To find a late rank, the records must time the same steps on two ranks that do the same work."
            ),
            Self::CallsLeftOut => write!(
                out,
                "Inspector's output cannot show that in a pipeline, where traces can. Elsewhere it may need its small calls: set \
                 `NCCL_INSPECTOR_DUMP_MIN_SIZE_BYTES=0`."
            ),
            Self::WithinJitter { rank, waited_us } => write!(
                out,
                "In most steps the others waited {} for rank {rank}, but so few steps may vary that much by chance. Record more.",
                time(*waited_us)
            ),
            Self::LateOrWaiting(all) => write!(
                out,
                "The others wait for {}, which may themselves be waiting in sends or all-to-alls that Inspector left out.",
                ranks(all)
            ),
            Self::LateAndWaiting(all) => write!(
                out,
                "The others wait for {}, which may only pass on a wait in another group. Traces would tell.",
                ranks(all)
            ),
            Self::UnknownShare { rank, waited_us } => write!(
                out,
                "The others wait {} for rank {rank} again and again, but these records cannot tell whether that is much of a step.",
                time(*waited_us)
            ),
            Self::MostAreLate { waiting, waited_us } => write!(
                out,
                "Most ranks are late or have more work: they keep {} waiting for {} in a step.",
                ranks(waiting),
                time(*waited_us)
            ),
            Self::LateOnce { rank, waited_us } => write!(
                out,
                "In the one step recorded, the others waited {} for rank {rank}. Record more steps to see whether that recurs.",
                time(*waited_us)
            ),
            Self::SlowGroup(group) => write!(out, "The records cannot tell which member is why {group}."),
        }
    }
}

impl Display for Wait {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{} in {}", ranks(&self.waiting), self.call)?;
        if self.awaited.is_empty() { Ok(()) } else { write!(out, ", for {}", ranks(&self.awaited)) }
    }
}

impl CallName {
    /// Without the group.
    fn what(&self) -> String {
        let dtype = self.dtype.map(|dtype| format!(" {dtype}")).unwrap_or_default();
        let size = self.bytes.map(|size| format!(" of {}{dtype}", bytes(size)));
        operation(self.operation) + &size.unwrap_or_default()
    }
}

/// Such as `allreduce of 4 B f32 (call 31 of group 0, default_pg)`.
impl Display for CallName {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write!(out, "{}", self.what())?;
        let Some(group) = &self.group else { return Ok(()) };
        let number = self.sequence.map(|number| format!("call {number} of ")).unwrap_or_default();
        let description = self.description.as_ref().map(|text| format!(", {text}")).unwrap_or_default();
        write!(out, " ({number}group {group}{description})")
    }
}

/// Such as `tensor: 2 x 8`, for two groups of eight ranks.
impl Display for GroupShape {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        match (self.count, &self.description, self.stride) {
            (0, ..) => write!(out, "unknown"),
            (count, Some(description), _) => write!(out, "{description}: {count} x {}", self.ranks),
            (count, None, Some(stride @ 2..)) => write!(out, "stride {stride}: {count} x {}", self.ranks),
            (count, ..) => write!(out, "{count} x {}", self.ranks),
        }
    }
}

impl Display for SuspectKind {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Display for Parallelism {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

pub fn frame(frame: &Frame) -> String {
    format!("{}:{} in {}", frame.file, frame.line, frame.function)
}

pub(crate) fn operation(operation: Operation) -> String {
    match operation {
        Operation::Collective(collective) => collective.to_string(),
        Operation::Send(Some(peer)) => format!("send to rank {peer}"),
        Operation::Recv(Some(peer)) => format!("recv from rank {peer}"),
        Operation::Send(None) => "send".into(),
        Operation::Recv(None) => "recv".into(),
        Operation::Barrier => "barrier".into(),
        Operation::Unknown => "an unknown call".into(),
    }
}

/// Such as `rank 3` or `ranks 0, 2-7`.
pub fn ranks(ranks: &[u32]) -> String {
    let runs = ranks.chunk_by(|one, next| one + 1 == *next).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        _ => listed(&Vec::from_iter(run.iter().map(u32::to_string))),
    });
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, listed(&Vec::from_iter(runs)))
}

pub fn time(us: f64) -> String {
    match us {
        ..999.5 => format!("{us:.0} µs"),
        ..10e6 => format!("{:.1} ms", us / 1e3),
        _ => format!("{:.1} s", us / 1e6),
    }
}

/// Exact where that is short. A job's sizes are seldom round.
fn bytes(bytes: u64) -> String {
    match bytes >> 20 {
        1.. if bytes.trailing_zeros() < 20 => format!("{:.2} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => size::format(bytes),
    }
}

fn noun(source: Source) -> &'static str {
    match source {
        Source::Kineto => "Kineto trace",
        Source::FlightRecorder => "Flight Recorder dump",
        Source::NcclLog => "NCCL log",
        Source::Watch => "watch record",
        Source::Inspector => "Inspector log",
    }
}
