//! Crosses the axes into groups of candidates. Each is made when its turn comes, so a long plan takes no more memory
//! than a short one.

use std::sync::Arc;

use collbench_core::collective::limits::MAX_MATRIX_RANKS;
use collbench_core::collective::{AlgorithmId, Collective, Placement, distinct};
use collbench_core::{Error, Result};
use collbench_run::axes::Crossing;
use collbench_run::{Axis, Buffers, Cell, Engine, Subcomm};
use collbench_schedule::msccl::MscclFile;

use super::{CandidateGroup, Plan, PlannedCell};
use crate::sweep::job_calls::JobCall;
use crate::sweep::request::file_of;
use crate::sweep::workload::CellWorkload;

const MAX_WORKS: u128 = 10_000_000;
/// Each size of an all-to-all-v has a block for every pair of ranks.
const MAX_BLOCKS: u128 = 1 << 28;

/// What the candidates of a turn do, in whichever communicator: the axes that are crossed into turns. Its size is the
/// one that was asked for.
pub struct Work(Cell);

fn axes_of_turns() -> impl Iterator<Item = Axis> {
    Axis::by_crossing().filter(|axis| matches!(axis.crossing(), Crossing::Turns(_)))
}

fn axes_of_candidates() -> impl Iterator<Item = Axis> {
    Axis::by_crossing().filter(|axis| matches!(axis.crossing(), Crossing::Candidates(_)))
}

impl Plan {
    pub(super) fn works(&self) -> impl Iterator<Item = Work> {
        self.cross(axes_of_turns(), Cell::default()).map(Work)
    }

    /// Copies of `cell` with every combination of the axes' values. The last axis changes fastest.
    fn cross(&self, axes: impl Iterator<Item = Axis>, cell: Cell) -> Box<dyn Iterator<Item = Cell> + '_> {
        axes.fold(Box::new(std::iter::once(cell)), |cells, axis| {
            Box::new(cells.flat_map(move |cell| self.vary(axis, cell)))
        })
    }

    /// Copies of `cell`, one for each value of an axis. These are the grid's, unless the axes before decide otherwise.
    fn vary(&self, axis: Axis, cell: Cell) -> Box<dyn Iterator<Item = Cell> + '_> {
        let copy = || cell.clone();
        let cells: Vec<Cell> = match axis {
            Axis::Op if !cell.collective.reduces() => vec![cell],
            Axis::Root if !cell.collective.has_root() => vec![cell],
            Axis::Root => self.roots().into_iter().map(|root| Cell { root: Some(root), ..copy() }).collect(),
            Axis::Placement => {
                self.placements().into_iter().map(|placement| Cell { placement, ..copy() }).collect()
            }
            Axis::Engine => {
                self.engines().map(|(engine, nccl_version)| Cell { engine, nccl_version, ..copy() }).collect()
            }
            Axis::Algorithm => {
                let cells = self.algorithms().map(|algorithm| Cell { algorithm, ..copy() });
                cells.filter(|cell| self.gets_a_row(cell)).collect()
            }
            Axis::Env if cell.engine == Engine::Native => vec![cell],
            Axis::Protocol if cell.algorithm.is_auto() => vec![cell],
            Axis::Channels => self
                .channels(&cell.algorithm)
                .into_iter()
                .map(|channels| Cell { channels, ..copy() })
                .collect(),
            _ => return self.request.grid.cross(axis, cell),
        };
        Box::new(cells.into_iter())
    }

    /// Refuses axes that would take minutes to count, whether or not they make too many cells.
    pub(super) fn check_crossing(&self) -> Result<()> {
        let refuse = |most, what| Err(Error::Invalid(format!("the axes cross into more than {most} {what}")));
        let works = |&collective: &Collective| {
            let others = axes_of_turns().filter(|&axis| axis != Axis::Collective);
            others
                .map(|axis| self.vary(axis, Cell { collective, ..Cell::default() }).count() as u128)
                .product::<u128>()
        };
        let collectives = self.request.grid.collective.iter();
        if collectives.clone().map(works).sum::<u128>() > MAX_WORKS {
            return refuse(MAX_WORKS, "combinations");
        }
        let matrices: u128 = collectives.filter(|&&each| each == Collective::AllToAllV).map(works).sum();
        if matrices > 0 && self.ranks > MAX_MATRIX_RANKS {
            let ranks = self.ranks;
            return Err(Error::Invalid(format!(
                "{ranks} ranks are over the limit of {MAX_MATRIX_RANKS} for alltoallv"
            )));
        }
        if matrices * u128::from(self.ranks).pow(2) > MAX_BLOCKS {
            return refuse(MAX_BLOCKS, "blocks of all-to-all-v");
        }
        Ok(())
    }

    /// The candidates of a plan of one communicator, not yet numbered. `None` if it has none for this work.
    pub(super) fn group(&self, Work(work): &Work, subcomm: &Arc<Subcomm>) -> Option<CandidateGroup> {
        let grid = &self.request.grid;
        let is_its_own = grid.collective.contains(&work.collective) && work.root < Some(self.ranks);
        let (calls, &Cell { collective, bytes, dtype, .. }) = (&self.request.job_calls, work);
        let is_made =
            calls.is_empty() || calls.contains(&JobCall { split: subcomm.split, collective, bytes, dtype });
        let workload = (is_its_own && is_made).then(|| self.workload(work, work.bytes))?;
        // Sizes that round to the same work would be the same cell twice.
        let smaller = grid.bytes[..grid.bytes.partition_point(|&bytes| bytes < work.bytes)].last();
        if calls.is_empty()
            && smaller.is_some_and(|&smaller| self.workload(work, smaller).bytes() == workload.bytes())
        {
            return None;
        }
        let has_own_counts = workload.matrix.is_some() && self.request.method.matrix.own_size().is_some();
        let common = Cell {
            backend: self.backend,
            ranks: self.ranks,
            nodes: self.nodes,
            bytes: workload.bytes(),
            count: if has_own_counts { 0 } else { workload.count },
            ..work.clone()
        };
        let candidates =
            Vec::from_iter(self.cross(axes_of_candidates(), common).map(|cell| self.planned(cell)));
        (!candidates.is_empty()).then(|| CandidateGroup { workload, candidates, subcomm: subcomm.clone() })
    }

    fn workload(&self, work: &Cell, size_bytes: u64) -> CellWorkload {
        let &Cell { collective, dtype, op, root, placement, aggregate, .. } = work;
        let (method, ranks) = (&self.request.method, self.ranks);
        let (rotates, unalign) = (method.rotates, method.unalign);
        let count = match self.request.job_calls.is_empty() {
            true => collective.count_for_size(size_bytes, dtype, ranks),
            // A rule must match the job's size to the byte, so its blocks are not rounded to 16.
            false => size_bytes / collective.most_blocks(ranks) / dtype.bytes(),
        };
        let matrix =
            (collective == Collective::AllToAllV).then(|| method.matrix.counts(ranks, size_bytes, dtype));
        CellWorkload {
            collective,
            dtype,
            op,
            root,
            placement,
            aggregate,
            ranks,
            count,
            matrix,
            rotates,
            has_fixed_batch: method.batch_length.is_some(),
            unalign,
        }
    }

    fn planned(&self, cell: Cell) -> PlannedCell {
        let mut libraries = self.request.nccl_libraries.iter();
        let library =
            cell.nccl_version.as_ref().and_then(|own| libraries.find(|it| it.version.to_string() == *own));
        let obstacle = obstacle(&cell, self.file(&cell.algorithm));
        let lack =
            library.filter(|_| obstacle.is_none()).and_then(|library| self.planner.lack(&cell, library));
        let needs_newer_nccl = lack.is_some();
        let overrides = match obstacle.or(lack) {
            Some(reason) => Err(reason),
            None => {
                library.map(|library| self.planner.overrides(&cell, library, self.virtual_nodes)).transpose()
            }
        };
        let (overrides, skip) =
            overrides.map_or_else(|reason| (None, Some(reason)), |overrides| (overrides, None));
        PlannedCell { cell, skip, needs_newer_nccl, overrides }
    }

    /// The MSCCL file that an algorithm stands for.
    pub fn file(&self, algorithm: &AlgorithmId) -> Option<&MscclFile> {
        file_of(&self.request.files, algorithm)
    }

    /// NCCL counts once for each of its versions.
    fn engines(&self) -> impl Iterator<Item = (Engine, Option<String>)> {
        self.request.grid.engine.iter().flat_map(|&engine| match engine {
            Engine::Native => vec![(engine, None)],
            Engine::Nccl => {
                self.request.nccl_libraries.iter().map(|it| (engine, Some(it.version.to_string()))).collect()
            }
        })
    }

    /// Those of the grid, and then the files.
    pub(super) fn algorithms(&self) -> impl Iterator<Item = AlgorithmId> {
        let files = self.request.files.iter().map(|file| AlgorithmId::Msccl(file.name().into()));
        self.request.grid.algorithm.iter().cloned().chain(files)
    }

    /// An algorithm gets a row for whatever was asked for by name, even if that is a skip.
    fn gets_a_row(&self, cell: &Cell) -> bool {
        let (grid, file) = (&self.request.grid, self.file(&cell.algorithm));
        // A file is for the native engine, and NCCL only stands beside it.
        let stands_beside = cell.engine == Engine::Nccl && grid.engine.len() > 1;
        let models = || self.models(file, cell.collective).into_iter();
        file.is_none_or(|file| file.collective() == cell.collective && !stands_beside)
            && (!grid.placement.is_empty()
                || models().any(|model| default_placement(model) == cell.placement))
            && (!grid.root.is_empty()
                || cell.root.is_none_or(|root| models().any(|model| default_root(model) == root)))
    }

    /// The files whose placement and root an algorithm takes by default. A built-in one follows its collective's files, so
    /// that each has candidates. `None` stands for no file.
    fn models<'a>(
        &'a self,
        own: Option<&'a MscclFile>,
        collective: Collective,
    ) -> Vec<Option<&'a MscclFile>> {
        let files = self.request.files.iter().filter(|file| own.is_none() && file.collective() == collective);
        let files = Vec::from_iter(files.map(Some));
        if files.is_empty() { vec![own] } else { files }
    }

    fn all_models(&self) -> impl Iterator<Item = Option<&MscclFile>> {
        self.request.grid.collective.iter().flat_map(|&collective| self.models(None, collective))
    }

    pub(super) fn placements(&self) -> Vec<Placement> {
        match &self.request.grid.placement[..] {
            [] => distinct(self.all_models().map(default_placement)),
            given => given.into(),
        }
    }

    pub(super) fn roots(&self) -> Vec<u32> {
        match &self.request.grid.root[..] {
            [] => distinct(self.all_models().map(default_root)),
            given => {
                distinct(given.iter().flat_map(|root| root.map_or(0..self.ranks, |root| root..root + 1)))
            }
        }
    }

    /// An algorithm's values of the channel axis.
    pub(super) fn channels(&self, algorithm: &AlgorithmId) -> Vec<Option<u32>> {
        let asked = self.request.grid.channels.iter().copied();
        match self.file(algorithm) {
            None if algorithm.is_auto() => distinct([None].into_iter().chain(asked)),
            None => asked.collect(),
            Some(file) => {
                let multiples =
                    Vec::from_iter(asked.filter(|it| it.is_none_or(|it| it.is_multiple_of(file.channels()))));
                if multiples.is_empty() { vec![Some(file.channels())] } else { multiples }
            }
        }
    }
}

fn default_placement(file: Option<&MscclFile>) -> Placement {
    if file.is_none_or(|file| file.supports(Placement::Out)) { Placement::Out } else { Placement::In }
}

fn default_root(file: Option<&MscclFile>) -> u32 {
    file.and_then(MscclFile::root).unwrap_or(0)
}

/// Why a cell cannot run, as far as the plan can tell.
fn obstacle(cell: &Cell, file: Option<&MscclFile>) -> Option<String> {
    let pairwise = matches!(cell.collective, Collective::SendRecv | Collective::AllToAllV);
    match file {
        _ if pairwise && cell.placement == Placement::In => {
            Some(format!("{} cannot run in place", cell.collective))
        }
        _ if cell.engine == Engine::Nccl => None,
        _ if cell.buffers == Buffers::Symmetric => {
            Some(format!("the native engine has no {} buffers", cell.buffers))
        }
        Some(file) if !file.supports(cell.placement) => Some(format!(
            "the file does not run {} place",
            if cell.placement == Placement::In { "in" } else { "out of" }
        )),
        Some(file) => file
            .root()
            .filter(|&root| Some(root) != cell.root)
            .map(|root| format!("the file's root is {root}")),
        None => cell.algorithm.built_in()?.refusal(cell.collective, cell.protocol, cell.nodes),
    }
}
