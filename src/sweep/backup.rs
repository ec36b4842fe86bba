//! Keeps the rows on a second node while a sweep runs, and fetches them from there if the run folder is gone.

use std::path::{Path, PathBuf};
use std::sync::Mutex;

use collbench_comm::job::Job;
use collbench_core::Result;
use collbench_core::threads::lock;
use collbench_run::{Backup, BackupSource, BackupUpdate, RunWriter};

use super::observer::{Observer, Progress};

/// This process's part in keeping the backup.
pub struct BackupKeeper {
    /// This process's `--out`.
    folder: PathBuf,
    /// On process 0, the rank that holds the backup, and what it has been sent.
    sent: Mutex<(Option<u32>, BackupSource)>,
    /// On the process that holds it, whether it is whole.
    held: Mutex<Option<Result<()>>>,
}

impl BackupKeeper {
    /// `None` if the job has no second node.
    pub fn new(processes: &Job, folder: &Path) -> Option<Self> {
        let keeper = || Self { folder: folder.into(), sent: Mutex::default(), held: Mutex::default() };
        processes.members().any(|member| member.node > 0).then(keeper)
    }

    /// Sends the new rows to the first of the `living` ranks that is on another machine, or else on another node. All ranks
    /// must call this, and only rank 0 names any.
    pub fn update(&self, job: &Job, living: &[u32]) -> Result<()> {
        let elsewhere = living.iter().copied().filter(|&rank| job.member(rank).node > 0);
        let sent = elsewhere.min_by_key(|&rank| job.member(rank).machine == 0).map(|rank| {
            let (holder, source) = &mut *lock(&self.sent);
            if holder.replace(rank) != Some(rank) {
                *source = BackupSource::default();
            }
            source.update(&self.folder).map(|update| (rank, update))
        });
        for update in job.send_to(sent.transpose()?)? {
            // After a failure, further rows would leave a gap.
            let mut held = lock(&self.held);
            *held = Some(
                held.take().unwrap_or(Ok(())).and_then(|()| Backup::of_run(&self.folder).write(&update)),
            );
        }
        Ok(())
    }

    /// Removes the backup of a sweep that `has_ended_well`, and otherwise says where it is. Every process calls this.
    pub fn finish(&self, processes: &Job, has_ended_well: bool, observer: &mut dyn Observer) {
        let (backup, host) = (Backup::of_run(&self.folder), &processes.member(processes.rank()).host);
        match lock(&self.held).take() {
            Some(Err(cause)) => observer
                .progress(Progress::Warning(&format!("{host} could not keep a backup of the rows: {cause}"))),
            Some(Ok(())) if !has_ended_well => observer.progress(Progress::Notice(&format!(
                "the rows so far are also in {} on {host}, where --resume finds them",
                backup.dir.display()
            ))),
            _ => {}
        }
        if has_ended_well {
            backup.remove();
        }
    }
}

/// Gives process 0 the newest backup that any process has, if it `resumes` and its `folder` holds no run. Every process calls
/// this.
pub fn restore(processes: &Job, folder: &Path, resumes: bool, observer: &mut dyn Observer) -> Result<()> {
    let lacks_run = || {
        RunWriter::discard_if_unbegun(folder);
        !RunWriter::holds_run(folder)
    };
    if !processes.broadcast(|| resumes && lacks_run())? {
        return Ok(());
    }
    let backup = Backup::of_run(folder);
    let own = backup.written().map(|time| (time, processes.rank()));
    let Some((_, holder)) = processes.reduce(&own, |all| all.into_iter().flatten().max())? else {
        return Ok(());
    };
    let sent =
        (processes.rank() == holder).then(|| (0, backup.read().map_err(|error| processes.blame(error))));
    let restore = |whole: Result<BackupUpdate>| {
        whole?.restore(folder)?;
        let (folder, host) = (folder.display(), &processes.member(holder).host);
        let notice = format!(
            "{folder} holds no run, so its rows, without their steps, come from the backup on {host}"
        );
        observer.progress(Progress::Notice(&notice));
        Ok(())
    };
    processes.all_ok(processes.send_to(sent)?.into_iter().try_for_each(restore))
}
