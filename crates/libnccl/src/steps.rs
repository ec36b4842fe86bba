//! Writes each rank's kernel steps into the folder that `COLLBENCH_STEPS` names.

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use collbench_comm::{StepRecorder, StepSink};
use collbench_core::Result;
use collbench_core::event::RecordedRank;
use collbench_run::StepFile;

#[derive(Debug)]
struct Folder(PathBuf);

pub fn recorder() -> Option<Arc<dyn StepRecorder>> {
    Some(Arc::new(Folder(std::env::var_os("COLLBENCH_STEPS").filter(|path| !path.is_empty())?.into())))
}

impl StepRecorder for Folder {
    /// If the disk fills, the job runs on.
    fn begin(&self, rank: &RecordedRank) -> Result<StepSink> {
        let mut file = Some(StepFile::create(&self.0, rank)?);
        Ok(Box::new(move |launch, trace| {
            if let Some(Err(error)) = file.as_mut().map(|file| file.add(launch, trace)) {
                let _ = writeln!(std::io::stderr(), "collbench libnccl: {error}. No later step is recorded.");
                file = None;
            }
        }))
    }
}
