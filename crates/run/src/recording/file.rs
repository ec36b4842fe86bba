//! `rank-N.steps`: one rank's launches in a job. It has frames as `events.bin` does: the rank in JSON, and then for
//! each launch a note in JSON and its steps.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use collbench_core::event::{RecordedLaunch, RecordedRank, Trace};
use collbench_core::{Error, Result};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::events::{self, EventFile, TracedOperation};

pub const EXTENSION: &str = "steps";
const HEADER: &[u8] = b"collbench steps 1\n";

#[derive(Serialize, Deserialize)]
pub struct Note {
    pub launch: RecordedLaunch,
    /// How far its times may be from rank 0's clock.
    pub clock_error_ns: u64,
    pub tick_ns: Option<u64>,
}

/// A rank's file while its job runs. Each launch is written at once, so a job that is killed loses none.
pub struct StepFile {
    path: PathBuf,
    file: File,
}

/// A launch, and where its steps are in the file.
pub struct Indexed {
    pub note: Note,
    pub offset: u64,
    pub steps: u64,
    pub extent_ns: Option<(u64, u64)>,
}

pub struct RankFile {
    pub path: PathBuf,
    pub rank: RecordedRank,
    pub launches: Vec<Indexed>,
    /// What ended the reading early.
    pub damage: Option<Error>,
}

impl StepFile {
    /// Makes it in the communicator's own folder inside `folder`.
    pub fn create(folder: &Path, rank: &RecordedRank) -> Result<Self> {
        let folder = folder.join(format!("{}-ranks-{:08x}", rank.ranks, rank.communicator));
        let path = folder.join(format!("rank-{}.{EXTENSION}", rank.rank));
        let file = std::fs::create_dir_all(&folder).and_then(|()| File::create_new(&path));
        let mut new = Self { file: file.map_err(|cause| Error::invalid(path.display(), cause))?, path };
        let mut start = HEADER.to_vec();
        write_json(&mut start, rank)?;
        new.append(&start).map(|()| new)
    }

    /// After an error, nothing more may be added.
    pub fn add(&mut self, launch: &RecordedLaunch, trace: Trace) -> Result<()> {
        let clock_error_ns = trace.corrections.iter().map(|it| it.offset.error_ns).sum();
        let tick_ns = trace.corrections.iter().filter_map(|it| it.tick_ns).max();
        let (mut frames, (start_ns, end_ns)) = (Vec::new(), trace.extent_ns().unwrap_or_default());
        write_json(&mut frames, &Note { launch: launch.clone(), clock_error_ns, tick_ns })?;
        events::write(
            &mut frames,
            &TracedOperation { cell: 0, index: 0, start_ns, end_ns, left_out: 0, trace },
        )?;
        self.append(&frames)
    }

    fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file
            .write_all(bytes)
            .map_err(|cause| Error::failed(format!("writing {}", self.path.display()), cause))
    }
}

impl RankFile {
    pub fn index(path: &Path) -> Result<Self> {
        let mut file = EventFile::with_header(path, HEADER)?;
        let rank: RecordedRank =
            read_json(&mut file)?.ok_or_else(|| Error::invalid(path.display(), "it names no rank"))?;
        let mut launches = Vec::new();
        let mut read_all = || {
            while let Some(note) = read_json(&mut file)? {
                let (offset, TracedOperation { trace, .. }) = (file.offset(), next_steps(&mut file)?);
                launches.push(Indexed { note, offset, steps: trace.steps(), extent_ns: trace.extent_ns() });
            }
            Ok(())
        };
        let damage = read_all().err();
        Ok(Self { path: path.into(), rank, launches, damage })
    }

    pub fn steps(&self, launch: usize) -> Result<Trace> {
        let mut file = EventFile::with_header(&self.path, HEADER)?;
        file.seek(self.launches[launch].offset)?;
        Ok(next_steps(&mut file)?.trace)
    }
}

fn next_steps(file: &mut EventFile) -> Result<TracedOperation> {
    file.next().unwrap_or_else(|| Err(Error::invalid(file.place(), "the file ends inside an operation")))
}

fn write_json(out: &mut Vec<u8>, value: &impl Serialize) -> Result<()> {
    events::write_frame(
        out,
        &serde_json::to_vec(value).map_err(|cause| Error::failed("encoding a launch", cause))?,
    )
}

fn read_json<T: DeserializeOwned>(file: &mut EventFile) -> Result<Option<T>> {
    let place = file.place();
    file.read_frame()?
        .map(|body| serde_json::from_slice(&body).map_err(|cause| Error::invalid(place, cause)))
        .transpose()
}
