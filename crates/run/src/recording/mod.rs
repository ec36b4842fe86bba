//! The steps that collbench's libnccl recorded of one communicator in a job, read as a run.
//!
//! Operations that asked for the same and ran in the same way make a row. Their steps stay in the ranks' files.

mod file;
mod matching;
#[cfg(test)]
mod tests;

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use collbench_core::collective::Backend;
use collbench_core::collective::names::counted;
use collbench_core::collective::quantile::median;
use collbench_core::event::{RecordedLaunch, Trace};
use collbench_core::{Error, Result};

pub use file::StepFile;
use file::{EXTENSION, Indexed, RankFile};
use matching::LaunchId;

use crate::log::Contents;
use crate::{
    Buffers, Cell, Engine, Operations, RankDevice, Row, RunInfo, Status, StepTotal, Timing, TracedOperation,
    Used,
};

/// A cell's steps are in memory together, so further operations begin another row.
const MAX_CELL_STEPS: u64 = 1 << 21;

pub struct Recording {
    /// In the order of their ranks.
    files: Vec<RankFile>,
    cells: Vec<RecordedCell>,
}

struct RecordedCell {
    cell: Cell,
    used: Used,
    note: String,
    operations: Vec<Vec<LaunchId>>,
    steps: u64,
}

impl Recording {
    /// `folder` is a communicator's, or holds that of only one. `None` if it has no recording.
    pub(crate) fn open(folder: &Path) -> Result<Option<(Self, Contents)>> {
        let is_steps = |path: &PathBuf| {
            path.extension().is_some_and(|it| it == EXTENSION)
                && path.file_name().is_some_and(|it| it.to_string_lossy().starts_with("rank-"))
        };
        let found = walkdir::WalkDir::new(folder).max_depth(2).into_iter().flatten();
        let paths = Vec::from_iter(found.map(|entry| entry.into_path()).filter(is_steps));
        let folders =
            BTreeSet::from_iter(paths.iter().filter_map(|path| Some(path.parent()?.display().to_string())));
        if folders.len() > 1 {
            let cause = format!("it has the steps of {} communicators. Name one:\n  ", folders.len());
            return Err(Error::invalid(folder.display(), cause + &Vec::from_iter(folders).join("\n  ")));
        }
        let mut files = paths.iter().map(|path| RankFile::index(path)).collect::<Result<Vec<_>>>()?;
        files.sort_by_key(|file| file.rank.rank);
        let Some(first) = files.first().map(|file| file.rank.clone()) else { return Ok(None) };
        let is_foreign = |pair: &&[RankFile]| {
            pair[0].rank.rank == pair[1].rank.rank || pair[1].rank.communicator != first.communicator
        };
        if let Some([one, other]) = files.windows(2).find(is_foreign) {
            let cause = format!("it and {} are not two ranks of one communicator", other.path.display());
            return Err(Error::invalid(one.path.display(), cause));
        }

        let (mut operations, left_over) = matching::collectives(&files);
        operations.extend(matching::transfers(&files));
        let mut missing =
            Vec::from_iter(files.iter().filter_map(|file| Some(file.damage.as_ref()?.to_string())));
        let (place, absent) = (folder.display(), (first.ranks as usize).saturating_sub(files.len()));
        missing.extend(
            (absent > 0).then(|| format!("{place}: it lacks the files of {absent} of {} ranks", first.ranks)),
        );
        missing.extend((left_over > 0).then(|| {
            format!("{place}: of the last launches, {left_over} are left out, since not all ranks recorded the same")
        }));
        let mut recording = Self { files, cells: Vec::new() };
        recording.sort_into_cells(operations);
        if recording.cells.is_empty() {
            return Err(Error::invalid(place, "its ranks recorded no operation"));
        }
        let (info, logs) = (recording.info(), paths);
        let rows = recording.cells.iter().map(|cell| recording.row(cell, &info)).collect();
        Ok(Some((recording, Contents { info, rows, missing, logs, ..Contents::default() })))
    }

    fn launches<'a>(&'a self, operation: &'a [LaunchId]) -> impl Iterator<Item = &'a Indexed> + Clone {
        operation.iter().map(|&(file, index)| &self.files[file].launches[index])
    }

    fn extent_ns(&self, operation: &[LaunchId]) -> Option<(u64, u64)> {
        self.launches(operation)
            .filter_map(|it| it.extent_ns)
            .reduce(|all, own| (all.0.min(own.0), all.1.max(own.1)))
    }

    fn sort_into_cells(&mut self, mut operations: Vec<Vec<LaunchId>>) {
        operations.retain(|operation| self.extent_ns(operation).is_some());
        operations.sort_by_cached_key(|operation| self.extent_ns(operation));
        let mut latest = HashMap::<String, usize>::new();
        for operation in operations {
            let new = self.empty_cell(&operation);
            let key = format!("{:?}", (&new.cell, &new.used, &new.note));
            let has_room = |&at: &usize| {
                self.cells[at].steps < MAX_CELL_STEPS && self.cells[at].operations.len() <= u16::MAX.into()
            };
            let at = latest.get(&key).copied().filter(has_room).unwrap_or(self.cells.len());
            if at == self.cells.len() {
                self.cells.push(RecordedCell { cell: Cell { number: at as u32, ..new.cell }, ..new });
                latest.insert(key, at);
            }
            self.cells[at].steps += self.launches(&operation).map(|it| it.steps).sum::<u64>();
            self.cells[at].operations.push(operation);
        }
    }

    fn empty_cell(&self, operation: &[LaunchId]) -> RecordedCell {
        let (rank, all) = (&self.files[0].rank, self.launches(operation).map(|it| &it.note.launch));
        let largest = all.clone().max_by_key(|it| it.bytes).expect("an operation has a launch");
        let RecordedLaunch { collective, dtype, op, root, bytes, calls, .. } = *largest;
        let cell = Cell {
            engine: Engine::Native,
            backend: if rank.ordinal.is_some() { Backend::Cuda } else { Backend::Cpu },
            collective,
            ranks: rank.ranks,
            nodes: rank.nodes,
            dtype,
            op,
            root,
            placement: all.clone().map(|it| it.placement).max().unwrap_or(largest.placement),
            buffers: if largest.is_symmetric { Buffers::Symmetric } else { Buffers::Plain },
            bytes,
            count: bytes / dtype.bytes() / collective.most_blocks(rank.ranks).max(1),
            ..Cell::default()
        };
        let used = Used {
            algorithm: Some(largest.algorithm.clone()),
            protocol: Some(largest.protocol),
            channels: all.clone().map(|it| it.channels).max(),
            threads: all.clone().filter_map(|it| it.threads).max(),
            transport: all.map(|it| it.transport).max(),
            ..Used::default()
        };
        let group = (calls > 1).then(|| format!("a group of {calls} calls"));
        let part = (operation.len() < rank.ranks as usize)
            .then(|| format!("the steps of {}", counted(operation.len(), "rank")));
        RecordedCell {
            cell,
            used,
            note: Vec::from_iter(group.into_iter().chain(part)).join("; "),
            operations: Vec::new(),
            steps: 0,
        }
    }

    fn info(&self) -> RunInfo {
        let (first, ranks) = (&self.files[0].rank, self.files.iter().map(|file| file.rank.clone()));
        let devices = Vec::from_iter(ranks.map(|it| RankDevice {
            rank: it.rank,
            node: it.node,
            host: it.host,
            name: it.device,
            ordinal: it.ordinal,
            nic: None,
        }));
        let hosts = Vec::from_iter(BTreeSet::from_iter(devices.iter().map(|it| it.host.clone())));
        let transports = BTreeSet::from_iter(self.cells.iter().filter_map(|it| it.used.transport));
        RunInfo {
            id: format!("steps-{:08x}", first.communicator),
            cells: self.cells.len() as u32,
            shared_gpu: first.shared_gpu,
            virtual_nodes: hosts.len() < BTreeSet::from_iter(devices.iter().map(|it| it.node)).len(),
            transports: transports.iter().map(ToString::to_string).collect(),
            hosts,
            devices,
            ..RunInfo::default()
        }
    }

    /// Its time runs from the first rank's start to the last one's end.
    fn row(&self, RecordedCell { cell, used, note, operations, .. }: &RecordedCell, info: &RunInfo) -> Row {
        let times_us = operations
            .iter()
            .filter_map(|it| self.extent_ns(it))
            .map(|(start, end)| (end - start) as f64 / 1e3);
        let timing = median(times_us.clone()).map(|median_us| Timing {
            samples: operations.len() as u32,
            min_us: times_us.clone().fold(f64::INFINITY, f64::min),
            max_us: times_us.fold(0.0, f64::max),
            ..Timing::without_samples(median_us)
        });
        Row {
            cell: cell.clone(),
            location: Default::default(),
            shared_gpu: info.shared_gpu,
            virtual_nodes: info.virtual_nodes,
            used: used.clone(),
            status: Status::Ok,
            note: note.clone(),
            timing,
            spare_cores: None,
            wrong: None,
            trace_id: Some(info.trace_id(cell.number, 0, 0)),
            overlap: None,
        }
    }

    fn trace(&self, operation: &[LaunchId]) -> Result<Trace> {
        let mut trace = Trace::default();
        operation
            .iter()
            .try_for_each(|&(file, index)| self.files[file].steps(index).map(|own| trace.append(own)))?;
        Ok(trace)
    }

    /// Cell by cell.
    pub(crate) fn operations(self: Arc<Self>) -> Operations {
        let of_cell =
            |(cell, it): (usize, &RecordedCell)| (0..it.operations.len()).map(move |index| (cell, index));
        let all = Vec::from_iter(self.cells.iter().enumerate().flat_map(of_cell));
        Box::new(all.into_iter().map(move |(cell, index)| {
            let trace = self.trace(&self.cells[cell].operations[index])?;
            let (start_ns, end_ns) = trace.extent_ns().unwrap_or_default();
            Ok(TracedOperation {
                cell: cell as u32,
                index: index as u16,
                start_ns,
                end_ns,
                left_out: 0,
                trace,
            })
        }))
    }

    pub(crate) fn for_each_step_total(&self, mut visit: impl FnMut(StepTotal)) -> Result<()> {
        for RecordedCell { cell, operations, .. } in &self.cells {
            let traces =
                operations.iter().map(|operation| self.trace(operation)).collect::<Result<Vec<_>>>()?;
            crate::summarise(cell, &traces).into_iter().for_each(&mut visit);
        }
        Ok(())
    }

    /// By cell, the most by which the steps of two ranks may be off against each other.
    pub(crate) fn clock_errors_ns(&self) -> HashMap<u32, u64> {
        let worst_ns = |it: &RecordedCell| {
            it.operations.iter().flat_map(|it| self.launches(it)).map(|it| it.note.clock_error_ns).max()
        };
        self.cells
            .iter()
            .map(|it| (it.cell.number, 2 * worst_ns(it).unwrap_or(0).min(u32::MAX.into())))
            .collect()
    }

    pub(crate) fn clock_tick_ns(&self) -> Option<u64> {
        self.files.iter().flat_map(|file| &file.launches).filter_map(|it| it.note.tick_ns).max()
    }
}

impl std::fmt::Debug for Recording {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "the steps of {} ranks", self.files.len())
    }
}
