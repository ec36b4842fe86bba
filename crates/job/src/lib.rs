//! Why a training job is stuck or slow, from its [`Records`]. Start at [`Diagnosis::of`]. Nothing here opens a file, or
//! compares the clocks of two ranks.
//!
//! | Question | Module |
//! |---|---|
//! | Is it stuck, and on whom? | `hang` |
//! | Who is late or slow? | `late`, `slow` |
//! | What is set up wrongly? | `findings` |
//! | Where does the time go? | `traffic` |
//! | Which calls should `tune` measure? | `workload` |

mod findings;
mod hang;
mod join;
mod late;
mod machines;
mod page;
mod parallelism;
mod slow;
mod suspect;
#[cfg(test)]
mod tests;
mod traffic;
mod watched;
pub mod words;
mod workload;

use std::collections::BTreeSet;

use collbench_analysis::statistics::median;
use collbench_analysis::verdict::Figures;
use collbench_records::{Problem, Record, Records, Source};
use serde::{Serialize, Serializer};

pub use findings::Finding;
pub use hang::{Cause, Hang, Wait};
use join::Job;
use machines::Machines;
pub use page::Page;
pub use parallelism::{BULK_BYTES, Parallelism};
pub use suspect::{CallName, Evidence, Lateness, SlowGroup, Suspect, SuspectKind};
pub use traffic::{GroupCalls, GroupShape, RankTime, Traffic};
pub use workload::workload;

/// All answers about one job. It is what `--json` prints.
#[derive(Debug, Default, Serialize)]
pub struct Diagnosis {
    pub ranks: u32,
    /// The steps that the counted calls span.
    pub steps: Option<u32>,
    /// The median step.
    pub step_us: Option<f64>,
    pub sources: Vec<SourceCount>,
    /// The kind of record from which calls are counted, so that a job that left several counts once.
    pub counted: Option<Source>,
    pub hang: Option<Hang>,
    /// The worst first.
    pub suspects: Vec<Suspect>,
    pub findings: Vec<Finding>,
    pub traffic: Vec<Traffic>,
    pub groups: Vec<GroupShape>,
    pub times: Vec<RankTime>,
    pub notes: Vec<Note>,
    pub problems: Vec<Problem>,
    /// Whether any two ranks' times could be compared.
    #[serde(skip)]
    has_compared_times: bool,
    /// Whether those were the times of all ranks.
    #[serde(skip)]
    has_compared_all: bool,
}

#[derive(Debug, Serialize)]
pub struct SourceCount {
    pub source: Source,
    pub processes: usize,
}

/// What the records cannot tell, or tell of nobody in particular.
#[derive(Debug)]
pub enum Note {
    /// These ranks left no usable record of a kind that others did.
    Unrecorded(Source, Vec<u32>),
    NoDumps,
    NoStates,
    DumpsOfRunningJob,
    NoWaitingTimes,
    /// Ranks wait as they often did before. This is what a time-out would mean.
    UsualWaits(Cause),
    NoTimes,
    NoPeers,
    /// Inspector may leave out the calls that tell the ranks, or those in which they wait.
    CallsLeftOut,
    LateOnce {
        rank: u32,
        waited_us: f64,
    },
    WithinJitter {
        rank: u32,
        waited_us: f64,
    },
    /// These ranks come late, perhaps only because they wait in calls that are not recorded.
    LateOrWaiting(Vec<u32>),
    /// These ranks come late, but wait in other calls themselves.
    LateAndWaiting(Vec<u32>),
    /// A steady delay, in records that do not tell how long a step is.
    UnknownShare {
        rank: u32,
        waited_us: f64,
    },
    /// These ranks wait so much longer in a step than most of their peers.
    MostAreLate {
        waiting: Vec<u32>,
        waited_us: f64,
    },
    SlowGroup(SlowGroup),
}

impl Diagnosis {
    pub fn of(all: &Records, figures: &Figures) -> Self {
        let records = &all.records[..];
        let ranks = world(records);
        let sources = BTreeSet::from_iter(records.iter().map(|record| record.source));
        let jobs = Vec::from_iter(sources.into_iter().map(|source| Job::of(records, source, ranks)));
        let count = |job: &Job| SourceCount { source: job.source, processes: job.processes.len() };
        let mut diagnosis = Self {
            ranks,
            sources: jobs.iter().filter(|job| !job.processes.is_empty()).map(count).collect(),
            findings: findings::find(records),
            notes: jobs.iter().filter_map(unrecorded).collect(),
            problems: all.problems.clone(),
            ..Self::default()
        };
        let machines = Machines::of(records, figures);
        diagnosis.judge_dumps(records, &jobs);
        diagnosis.count_and_compare(&jobs, &machines);
        for suspect in &mut diagnosis.suspects {
            suspect.host = machines.host(suspect.rank).map(String::from);
        }
        let delay_us = |suspect: &Suspect| suspect.delay_us.unwrap_or(0.0);
        let order = |suspect: &Suspect| suspect.kind.min(SuspectKind::Late);
        diagnosis.suspects.sort_by(|a, b| order(a).cmp(&order(b)).then(delay_us(b).total_cmp(&delay_us(a))));
        diagnosis
    }

    fn judge_dumps(&mut self, records: &[Record], jobs: &[Job]) {
        let of = |source| jobs.iter().find(|job| job.source == source);
        // Of several runs' logs, it is not known which go with the dumps.
        let logs = of(Source::NcclLog).filter(|_| records.iter().all(|record| !record.is_of_other_run));
        let verdict = match of(Source::FlightRecorder) {
            Some(dumps) => hang::judge(dumps, logs, &mut self.notes),
            None if of(Source::Watch).is_some() => None,
            None => {
                self.notes.push(Note::NoDumps);
                logs.and_then(|logs| hang::judge(logs, None, &mut Vec::new()))
            }
        };
        if let Some((hang, suspects)) = verdict.or_else(|| watched::judge(of(Source::Watch)?)) {
            (self.hang, self.suspects) = (Some(hang), suspects);
        }
    }

    /// Each question goes to the best kind of record that can answer it.
    fn count_and_compare(&mut self, jobs: &[Job], machines: &Machines) {
        let sized = jobs.iter().find(|job| job.has_call(|call| call.bytes.is_some()));
        self.counted = sized.or(jobs.first()).map(|job| job.source);
        let (mut stragglers, mut is_settled) = (Vec::new(), false);
        for job in jobs {
            let is_counted = self.counted == Some(job.source);
            let is_compared =
                !is_settled && !job.has_cut_steps() && job.has_call(|call| call.duration_us.is_some());
            let records = || job.processes.iter().map(|process| process.record);
            if job.source == Source::Kineto {
                self.times = records().map(RankTime::of).collect();
            }
            if !is_counted && !is_compared {
                continue;
            }
            let steps = records().map(|record| record.steps.len() as u32).max();
            let steps = steps.filter(|steps| *steps > 0 && !job.has_cut_steps());
            let (traffic, groups) = traffic::count(job, steps, machines);
            if is_compared && let Some(late) = late::judge(job, &groups, &mut self.notes) {
                stragglers = late;
                stragglers.extend(slow::judge(job, &mut self.notes));
                self.has_compared_times = true;
                // The late rank may be the one whose record is lacking.
                self.has_compared_all = job.processes.len() >= job.world as usize;
                is_settled = !stragglers.is_empty() || self.has_compared_all;
            }
            if is_counted {
                self.step_us =
                    median(records().flat_map(|record| &record.steps).map(|step| step.span.duration_us()));
                (self.steps, self.traffic, self.groups) = (steps, traffic, groups);
            }
        }
        if !self.has_compared_times && self.hang.is_none() {
            let has_times = jobs.iter().any(|job| job.has_call(|call| call.duration_us.is_some()));
            self.notes.push(if has_times { Note::NoPeers } else { Note::NoTimes });
            self.notes
                .extend(jobs.iter().any(|job| job.source == Source::Inspector).then_some(Note::CallsLeftOut));
        }
        self.suspects.extend(stragglers);
    }
}

/// The job's size, or the least that it can be.
fn world(records: &[Record]) -> u32 {
    let least = |record: &Record| {
        let members = record.groups.iter().flat_map(|group| group.members.last()).copied();
        let highest = members.chain(record.rank).max().map_or(1, |rank| rank.saturating_add(1));
        record.groups.iter().map(|group| group.size).chain(record.world).fold(highest, u32::max)
    };
    records.iter().filter(|record| !record.is_of_other_run).map(least).max().unwrap_or(0)
}

fn unrecorded(job: &Job) -> Option<Note> {
    let is_ranked = job.processes.iter().all(|process| process.record.rank.is_some());
    let absent = Vec::from_iter((0..job.world).filter(|&rank| job.index_of(rank).is_none()));
    (is_ranked && !absent.is_empty()).then_some(Note::Unrecorded(job.source, absent))
}

fn as_text<S: Serializer>(value: &impl std::fmt::Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

impl Serialize for Note {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        as_text(self, serializer)
    }
}
