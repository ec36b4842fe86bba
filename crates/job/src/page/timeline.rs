//! One step of some ranks, side by side. Ranks are aligned by the ends of their common calls, and not by their clocks.

use std::collections::{BTreeSet, HashMap};

use collbench_analysis::statistics::median;
use collbench_records::{Call, Kernel, Record, Source, Span};

use crate::join::{Job, Process, key, needs_all};
use crate::{Diagnosis, words};

const MOST_RANKS: usize = 32;
/// The drawing's width in its own units. A call is at least half of one wide, so that it shows.
const WIDTH: f64 = 1000.0;
/// A rank's longest calls are drawn.
const MOST_CALLS: usize = 500;

pub struct Timeline {
    /// `None` if the traces mark no steps, and are drawn whole.
    pub step: Option<u64>,
    pub traces: usize,
    pub rows: Vec<Row>,
    /// Each label, and its place in percent.
    pub ticks: Vec<(String, f64)>,
}

pub struct Row {
    pub label: String,
    pub is_suspect: bool,
    pub compute: Vec<Bar>,
    /// Each call's whole kernel, its transfer alone, and its description.
    pub calls: Vec<(Bar, Bar, String)>,
}

pub struct Bar {
    pub x: f64,
    pub width: f64,
}

/// A rank's part of the step.
struct Part<'j, 'a> {
    process: &'j Process<'a>,
    calls: Vec<(&'a Call, &'a Kernel)>,
    /// On its own clock.
    span: Span,
    /// What takes its clock to the common one.
    offset_us: f64,
}

impl Timeline {
    pub fn of(records: &[Record], diagnosis: &Diagnosis) -> Option<Self> {
        let job = Job::of(records, Source::Kineto, diagnosis.ranks);
        let is_suspect =
            |process: &Process| diagnosis.suspects.iter().any(|it| Some(it.rank) == process.record.rank);
        let processes = shown(&job, is_suspect);
        let step = median_step(processes.first()?.record);
        let mut parts = Vec::from_iter(processes.into_iter().filter_map(|process| Part::of(process, step)));
        align(&mut parts);
        let start_us = parts.iter().map(|part| part.span.start_us + part.offset_us).reduce(f64::min)?;
        let length_us =
            parts.iter().map(|part| part.span.end_us + part.offset_us).reduce(f64::max)? - start_us;
        if !length_us.is_normal() {
            return None;
        }
        let row = |part: Part| {
            let bar = |span: Span| {
                let x = |us: f64| {
                    (us.clamp(part.span.start_us, part.span.end_us) + part.offset_us - start_us) / length_us
                        * WIDTH
                };
                Bar { x: x(span.start_us), width: (x(span.end_us) - x(span.start_us)).max(0.5) }
            };
            let call = |&(call, kernel): &(&Call, &Kernel)| {
                let duration_us = kernel.span.duration_us();
                let transfer_us = job.times(part.process, call).map_or(duration_us, |times| times.least_us);
                let (name, waited) = (job.name(part.process, call), words::time(duration_us - transfer_us));
                let title = format!("{name}: {}, of which {waited} waiting", words::time(duration_us));
                (
                    bar(kernel.span),
                    bar(Span { start_us: kernel.span.end_us - transfer_us, ..kernel.span }),
                    title,
                )
            };
            let record = part.process.record;
            let crosses = |span: &&Span| span.end_us > part.span.start_us && span.start_us < part.span.end_us;
            let compute = record.compute.iter().filter(crosses).copied().collect();
            let compute =
                collbench_records::spans::bridged(compute, |gap| gap.duration_us() < length_us / WIDTH);
            Row {
                label: record.rank.map_or("trace".into(), |rank| format!("rank {rank}")),
                is_suspect: is_suspect(part.process),
                compute: compute.into_iter().map(bar).collect(),
                calls: part.calls.iter().take(MOST_CALLS).map(call).collect(),
            }
        };
        Some(Self {
            step,
            traces: job.processes.len(),
            rows: parts.into_iter().map(row).collect(),
            ticks: ticks(length_us),
        })
    }
}

/// The suspects, and others from all over the job.
fn shown<'j, 'a>(job: &'j Job<'a>, is_suspect: impl Fn(&Process) -> bool) -> Vec<&'j Process<'a>> {
    let all = 0..job.processes.len();
    let mut chosen =
        BTreeSet::from_iter(all.clone().filter(|&at| is_suspect(&job.processes[at])).take(MOST_RANKS / 2));
    let room = if all.len() > MOST_RANKS { MOST_RANKS - chosen.len() } else { MOST_RANKS };
    chosen.extend(all.clone().step_by(all.len().div_ceil(room).max(1)));
    chosen.into_iter().map(|at| &job.processes[at]).collect()
}

fn median_step(record: &Record) -> Option<u64> {
    let mut steps = record.steps.clone();
    steps.sort_by(|one, other| one.span.duration_us().total_cmp(&other.span.duration_us()));
    steps.get(steps.len() / 2).map(|step| step.number)
}

impl<'j, 'a> Part<'j, 'a> {
    fn of(process: &'j Process<'a>, number: Option<u64>) -> Option<Self> {
        let record = process.record;
        let index = record.steps.iter().position(|step| Some(step.number) == number);
        let calls = record.calls.iter().filter_map(|call| Some((call, call.kernel.as_deref()?)));
        let mut calls =
            Vec::from_iter(calls.filter(|(_, kernel)| kernel.step == index.map(|index| index as u32)));
        calls.sort_by(|a, b| b.1.span.duration_us().total_cmp(&a.1.span.duration_us()));
        let spans =
            calls.iter().map(|(_, kernel)| kernel.span).chain(index.map(|index| record.steps[index].span));
        let span = spans
            .reduce(|a, b| Span { start_us: a.start_us.min(b.start_us), end_us: a.end_us.max(b.end_us) })?;
        Some(Self { process, calls, span, offset_us: -span.start_us })
    }
}

/// The members of a collective end together. A rank that shares no call with the others starts when they do.
fn align(parts: &mut [Part]) {
    let ends = |part: &Part| {
        let calls = part.calls.iter().filter(|(call, _)| needs_all(call.operation));
        Vec::from_iter(calls.filter_map(|(call, kernel)| {
            Some(((part.process.group_of(call)?, key(call)?), kernel.span.end_us))
        }))
    };
    let mut left = Vec::from_iter(parts.iter().map(ends).enumerate());
    let mut common_us = HashMap::new();
    while !left.is_empty() {
        let offset =
            |ends: &[(_, f64)]| median(ends.iter().filter_map(|(call, us)| Some(common_us.get(call)? - us)));
        let next = left.iter().enumerate().find_map(|(at, (_, ends))| Some((at, offset(ends)?)));
        let (index, ends) = left.remove(next.map_or(0, |(at, _)| at));
        let offset_us = next.map_or(parts[index].offset_us, |(_, offset_us)| offset_us);
        parts[index].offset_us = offset_us;
        common_us.extend(ends.into_iter().map(|(call, us)| (call, us + offset_us)));
    }
}

/// At most ten, at round times.
fn ticks(length_us: f64) -> Vec<(String, f64)> {
    let power = 10f64.powf((length_us / 10.0).log10().floor());
    let gap_us =
        [2.0, 5.0].into_iter().find(|factor| length_us / (factor * power) <= 10.0).unwrap_or(10.0) * power;
    let times_us = (0..10).map(|index| f64::from(index) * gap_us).take_while(|us| *us < 0.95 * length_us);
    times_us.map(|us| (format!("{} ms", (us / 1e3) as f32), 100.0 * us / length_us)).collect()
}
