//! Finds the files under some paths, and hands each to the reader of its format.

use std::collections::{BTreeSet, HashSet};
use std::io::{self, BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use collbench_core::collective::names::counted;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use rayon::prelude::*;
use serde::Serialize;

use crate::{Record, flight_recorder, inspector, kineto, nccl_log, ranks, repeats, unpack, watch};

/// A format is recognised by this much of a file's start.
const HEAD_BYTES: u64 = 16 << 10;

/// A rank or a group's size beyond this is a damaged number.
const MAX_RANKS: u32 = 1 << 20;

/// All that was read of one job.
#[derive(Clone, Debug, Default)]
pub struct Records {
    /// In the order of their paths. A rank has at most one trace and one dump.
    pub records: Vec<Record>,
    pub problems: Vec<Problem>,
}

/// A file that was left out, wholly or in part.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Problem {
    pub file: String,
    pub message: String,
}

impl Problem {
    pub(crate) fn new(path: &Path, message: impl ToString) -> Self {
        Self { file: path.display().to_string(), message: message.to_string() }
    }
}

/// Reads files, and folders to any depth. It fails if they hold no record at all, or those of several jobs.
pub fn read(paths: &[PathBuf]) -> Result<Records> {
    let mut problems = Vec::new();
    let files = find(paths, &mut problems);
    let members = Mutex::default();
    let outcomes: Vec<_> = files
        .par_iter()
        .map(|file| read_file(&file.path).map(|records| share_members(records, &members)))
        .collect();
    let mut records = Vec::new();
    for (file, outcome) in files.iter().zip(outcomes) {
        problems.extend(problem_of(file, &outcome).map(|message| Problem::new(&file.path, message)));
        records.extend(outcome.unwrap_or_default());
    }
    if records.is_empty() {
        return Err(match problems.first() {
            Some(problem) => Error::invalid(&problem.file, &problem.message),
            None => Error::invalid(
                Vec::from_iter(paths.iter().map(|path| path.to_string_lossy())).join(", "),
                NO_RECORD,
            ),
        });
    }
    Records::of(records, problems)
}

impl Records {
    /// Leaves out repeats, and finds each record's place in the job. It fails if they are of several jobs.
    pub fn of(records: Vec<Record>, mut problems: Vec<Problem>) -> Result<Self> {
        let mut records = repeats::drop_repeats(records, &mut problems)?;
        ranks::link(&mut records);
        let of_other_runs = records.iter().filter(|record| record.is_of_other_run);
        let paths = BTreeSet::from_iter(of_other_runs.map(|record| &record.path));
        problems.extend(paths.into_iter().map(|path| Problem::new(path, OTHER_RUN)));
        Ok(Self { records, problems })
    }
}

const OTHER_RUN: &str = "it has lines of another run than the longest, whose calls are not counted";
const NO_RECORD: &str = "it holds no Kineto trace, Flight Recorder dump, NCCL log or Inspector output";

/// The records in a file that starts with `head`. `input` gives all of it, unpacked. A file of another kind has none.
fn parse(path: &Path, head: &[u8], input: &mut dyn BufRead) -> io::Result<Vec<Record>> {
    if watch::recognises(head) {
        watch::read(path, input).map(|record| vec![record])
    } else if kineto::recognises(head) {
        kineto::read(path, input).map(|record| vec![record])
    } else if flight_recorder::recognises(head) {
        flight_recorder::read(path, input).map(|record| vec![record])
    } else if inspector::recognises(head) {
        Ok(inspector::read(path, input))
    } else {
        Ok(nccl_log::read(path, input))
    }
}

struct FoundFile {
    path: PathBuf,
    /// Whether it was asked for by name. A folder may hold other things than records.
    is_named: bool,
}

/// Each file once, however many paths lead to it.
fn find(paths: &[PathBuf], problems: &mut Vec<Problem>) -> Vec<FoundFile> {
    let (mut files, mut seen) = (Vec::new(), HashSet::new());
    for path in paths {
        for entry in walkdir::WalkDir::new(path).follow_links(true).sort_by_file_name() {
            match entry {
                // A pipe in a folder, such as the one that asks PyTorch for a dump, would never end.
                Ok(entry) if entry.file_type().is_dir() => {}
                Ok(entry) if entry.depth() > 0 && !entry.file_type().is_file() => {}
                Ok(entry) => {
                    let file = FoundFile { is_named: entry.depth() == 0, path: entry.into_path() };
                    if seen.insert(file.path.canonicalize().unwrap_or(file.path.clone())) {
                        files.push(file);
                    }
                }
                // Without a cause it is a link to a folder that is being read.
                Err(error) => problems
                    .extend(error.io_error().map(|cause| Problem::new(error.path().unwrap_or(path), cause))),
            }
        }
    }
    files
}

fn read_file(path: &Path) -> io::Result<Vec<Record>> {
    let mut input = unpack::open(path)?;
    let mut head = Vec::new();
    input.by_ref().take(HEAD_BYTES).read_to_end(&mut head)?;
    if head.is_empty() {
        return Err(io::Error::other("it is empty"));
    }
    let head = head.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&head);
    let records = parse(path, head, &mut BufReader::new(head.chain(input)))?;
    let groups = records.iter().flat_map(|record| &record.groups);
    let sizes = groups.flat_map(|group| group.members.iter().copied().chain([group.size]));
    match records.iter().flat_map(|record| [record.rank, record.world]).flatten().chain(sizes).max() {
        Some(count) if count > MAX_RANKS => {
            Err(io::Error::other(format!("it speaks of more than {MAX_RANKS} ranks")))
        }
        _ => Ok(records),
    }
}

fn problem_of(file: &FoundFile, outcome: &io::Result<Vec<Record>>) -> Option<String> {
    let records = match outcome {
        Ok(records) => records,
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Some("it is cut off".into()),
        Err(error) => return Some(error.to_string()),
    };
    let bad_events: u64 = records.iter().map(|record| record.bad_events).sum();
    let lost_calls = records.first().map_or(0, |record| record.lost_calls);
    if records.iter().any(|record| record.is_cut_off) {
        Some("it is cut off, so only its start was read".into())
    } else if bad_events > 0 {
        Some(format!("{} in it could not be read", counted(bad_events, "event")))
    } else if lost_calls > 0 {
        Some(format!("it lacks {} that the watcher lost", counted(lost_calls, "call")))
    } else {
        (records.is_empty() && file.is_named).then(|| NO_RECORD.into())
    }
}

/// Keeps one copy of each list of members, since each of n ranks lists all n.
fn share_members(mut records: Vec<Record>, known: &Mutex<HashSet<Arc<[u32]>>>) -> Vec<Record> {
    for group in records.iter_mut().flat_map(|record| &mut record.groups) {
        let mut known = lock(known);
        match known.get(&group.members) {
            Some(members) => group.members = members.clone(),
            None => _ = known.insert(group.members.clone()),
        }
    }
    records
}
