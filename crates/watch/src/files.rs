//! Keeps each rank's file in `--out` up to date. A thread writes them, since a shared disk may stall.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use collbench_records::{Liveness, Record};

use crate::Notice;

/// While a job runs well, its files are at most this old.
const PERIOD: Duration = Duration::from_secs(60);

pub struct Files {
    batches: SyncSender<Vec<Record>>,
    thread: JoinHandle<()>,
    /// By rank: what was last written, and when.
    written: BTreeMap<u32, (Version, Instant)>,
}

/// Tells the states of a rank's record apart.
#[derive(Clone, Copy, PartialEq)]
pub struct Version {
    pub changes: u64,
    pub liveness: Liveness,
    pub lost_calls: u64,
}

impl Files {
    pub fn start(folder: PathBuf, tell: fn(Notice)) -> std::io::Result<Self> {
        let (batches, to_write) = sync_channel::<Vec<Record>>(1);
        let write_all = move || {
            let mut has_failed = false;
            for records in to_write {
                let outcome = records.iter().map(|record| write(&folder, record)).fold(Ok(()), Result::and);
                if let Some(cause) = outcome.as_ref().err().filter(|_| !has_failed) {
                    tell(Notice::Warning(format!(
                        "the records in {} are out of date: {cause}",
                        folder.display()
                    )));
                }
                has_failed = outcome.is_err();
            }
        };
        let thread = std::thread::Builder::new().name("records".into()).spawn(write_all)?;
        Ok(Self { batches, thread, written: BTreeMap::new() })
    }

    /// A rank that `has_settled` may be part of a hang, so its file cannot wait.
    pub fn is_due(&self, rank: u32, version: Version, has_settled: bool) -> bool {
        self.written.get(&rank).is_none_or(|(written, at)| {
            *written != version
                && (has_settled || written.liveness != version.liveness || at.elapsed() >= PERIOD)
        })
    }

    /// If the disk is behind, they stay due.
    pub fn offer(&mut self, due: Vec<(Version, Record)>) {
        let (versions, records): (Vec<_>, Vec<_>) = due.into_iter().unzip();
        let ranks = Vec::from_iter(records.iter().filter_map(|record| record.rank));
        if !records.is_empty() && self.batches.try_send(records).is_ok() {
            self.written.extend(ranks.into_iter().zip(versions.into_iter().map(|it| (it, Instant::now()))));
        }
    }

    pub fn finish(self, records: Vec<Record>) {
        // A panic in the thread has been printed.
        let _ = self.batches.send(records);
        drop(self.batches);
        let _ = self.thread.join();
    }
}

fn write(folder: &Path, record: &Record) -> std::io::Result<()> {
    std::fs::create_dir_all(folder)?;
    let path = folder.join(format!("rank-{}.jsonl", record.rank.unwrap_or_default()));
    collbench_files::save_with(&path, |out| collbench_records::watch::write(record, out))
}
