//! Crosses the axes into groups of candidates. Each is made when its turn comes, so a long plan takes no more memory
//! than a short one.

use collbench_core::collective::{Collective, DataType, Placement, ReduceOp};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Cell, Engine, Launch, Split};

use super::{Group, Plan, Planned, distinct};
use crate::engine::nccl::Library;
use crate::sweep::AlgorithmChoice;
use crate::sweep::workload::Workload;

const MAX_WORKS: usize = 10_000_000;
/// Each size of an all-to-all-v has a block for every pair of ranks.
const MAX_BLOCKS: usize = 1 << 28;

/// What the candidates of a turn do, in whichever communicator.
#[derive(Clone, Copy)]
pub struct Work {
    collective: Collective,
    dtype: DataType,
    op: Option<ReduceOp>,
    root: Option<u32>,
    placement: Placement,
    aggregate: u32,
    /// The position in the request's sizes.
    size: usize,
    launch: Launch,
}

impl Plan {
    pub(super) fn works(&self) -> impl Iterator<Item = Work> {
        let request = &self.request;
        request.collectives.iter().flat_map(move |&collective| {
            let ops = if collective.reduces() {
                request.ops.iter().copied().map(Some).collect()
            } else {
                vec![None]
            };
            let roots =
                if collective.has_root() { self.roots().into_iter().map(Some).collect() } else { vec![None] };
            let kinds = cross(cross(request.dtypes.clone(), ops), roots);
            let forms = cross(cross(kinds, self.placements()), request.aggregates.iter().copied());
            cross(cross(forms, 0..request.sizes.len()), request.launches.iter().copied()).map(
                move |((((((dtype, op), root), placement), aggregate), size), launch)| Work {
                    collective,
                    dtype,
                    op,
                    root,
                    placement,
                    aggregate,
                    size,
                    launch,
                },
            )
        })
    }

    /// Refuses axes that would take minutes to count, whether or not they make too many cells.
    pub(super) fn check_crossing(&self) -> Result<()> {
        let refuse = |most, what| Err(Error::Invalid(format!("the axes cross into more than {most} {what}")));
        if self.works().nth(MAX_WORKS).is_some() {
            return refuse(MAX_WORKS, "combinations");
        }
        let matrices = self.works().filter(|work| work.collective == Collective::AllToAllV).count();
        if matrices * (self.ranks as usize).pow(2) > MAX_BLOCKS {
            return refuse(MAX_BLOCKS, "blocks of all-to-all-v");
        }
        Ok(())
    }

    /// The candidates of a plan of one communicator, not yet numbered. `None` if it has none for this work.
    pub(in crate::sweep) fn group(&self, work: Work) -> Option<Group> {
        let is_its_own = self.request.collectives.contains(&work.collective) && work.root < Some(self.ranks);
        let workload = is_its_own.then(|| self.workload(work))?;
        // Sizes that round to the same work would be the same cell twice.
        let smaller = work.size.checked_sub(1).map(|size| self.workload(Work { size, ..work }));
        if smaller.is_some_and(|smaller| smaller.bytes() == workload.bytes()) {
            return None;
        }
        let candidates = self.candidates(&workload, work.launch);
        (!candidates.is_empty()).then_some(Group { workload, candidates, slot: None })
    }

    fn workload(
        &self,
        Work { collective, dtype, op, root, placement, aggregate, size, .. }: Work,
    ) -> Workload {
        let (request, ranks) = (&self.request, self.ranks);
        let (size, rotates, unalign) = (request.sizes[size], request.rotates, request.unalign);
        let count = collective.count_for_size(size, dtype, ranks);
        let matrix = (collective == Collective::AllToAllV).then(|| request.matrix.counts(ranks, size, dtype));
        Workload { collective, dtype, op, root, placement, aggregate, ranks, count, matrix, rotates, unalign }
    }

    /// Each engine with each kind of buffer. NCCL counts once for each of its libraries.
    fn runners(&self) -> Vec<(Option<&Library>, Buffers)> {
        let request = &self.request;
        let libraries = request.engines.iter().flat_map(|engine| match engine {
            Engine::Native => vec![None],
            Engine::Nccl => request.nccl_libraries.iter().map(Some).collect(),
        });
        libraries.flat_map(|library| request.buffers.iter().map(move |&buffers| (library, buffers))).collect()
    }

    fn candidates(&self, workload: &Workload, launch: Launch) -> Vec<Planned> {
        let request = &self.request;
        let choices: Vec<_> = self.choices().filter(|each| self.takes_part(each, workload)).collect();
        let mut candidates = Vec::new();
        for (&(library, buffers), choice) in cross(&self.runners(), &choices) {
            // A file is for the native engine, and NCCL only stands beside it.
            if library.is_some() && matches!(choice, AlgorithmChoice::File(_)) && request.engines.len() > 1 {
                continue;
            }
            let protocols =
                if matches!(choice, AlgorithmChoice::Auto) { &[None][..] } else { &request.protocols };
            for (&protocol, &channels) in cross(protocols, &choice.channels(&request.channels)) {
                for &threads in &request.threads {
                    let cell = Cell {
                        engine: if library.is_some() { Engine::Nccl } else { Engine::Native },
                        nccl_version: library.map(|library| library.version.to_string()),
                        algorithm: choice.name(),
                        protocol,
                        channels,
                        threads,
                        buffers,
                        ..self.plain_cell(workload, launch)
                    };
                    let planned_overrides = match obstacle(&cell, choice) {
                        Some(reason) => Err(reason),
                        None => {
                            library.map(|library| self.planner.overrides(&cell, choice, library)).transpose()
                        }
                    };
                    let (overrides, skip) = planned_overrides
                        .map_or_else(|reason| (None, Some(reason)), |overrides| (overrides, None));
                    candidates.push(Planned { cell, choice: choice.clone(), skip, overrides });
                }
            }
        }
        candidates
    }

    /// What the candidates at a workload have in common.
    fn plain_cell(&self, workload: &Workload, launch: Launch) -> Cell {
        let Workload { collective, dtype, op, root, placement, aggregate, ranks, .. } = *workload;
        let has_own_counts = workload.matrix.is_some() && self.request.matrix.own_size().is_some();
        Cell {
            number: 0,
            engine: Engine::Native,
            backend: self.backend,
            algorithm: AlgorithmChoice::Auto.name(),
            protocol: None,
            channels: None,
            threads: None,
            buffers: Buffers::Plain,
            nccl_version: None,
            split: Split::None,
            group: 0,
            nodes: self.nodes,
            bytes: workload.bytes(),
            count: if has_own_counts { 0 } else { workload.count },
            collective,
            aggregate,
            ranks,
            dtype,
            op,
            root,
            placement,
            launch,
        }
    }

    /// Whether an algorithm choice gets a row. It gets one for whatever was asked for by name, even if that is a skip.
    fn takes_part(&self, choice: &AlgorithmChoice, workload: &Workload) -> bool {
        !matches!(choice, AlgorithmChoice::File(file) if file.collective() != workload.collective)
            && (!self.request.placements.is_empty() || workload.placement == choice.default_placement())
            && (!self.request.roots.is_empty()
                || workload.root.is_none_or(|root| root == choice.default_root()))
    }
}

impl AlgorithmChoice {
    pub(super) fn default_placement(&self) -> Placement {
        if matches!(self, Self::File(file) if !file.supports(Placement::Out)) {
            Placement::In
        } else {
            Placement::Out
        }
    }

    pub(super) fn default_root(&self) -> u32 {
        if let Self::File(file) = self { file.root().unwrap_or(0) } else { 0 }
    }

    /// Its values of the channel axis.
    pub(super) fn channels(&self, requested: &[Option<u32>]) -> Vec<Option<u32>> {
        match self {
            Self::Auto => distinct([None].into_iter().chain(requested.iter().copied()).collect()),
            Self::BuiltIn(_) | Self::NcclOnly(_) => requested.to_vec(),
            Self::File(file) => {
                let fits = |channels: &Option<u32>| {
                    channels.is_none_or(|channels| channels.is_multiple_of(file.channels()))
                };
                let multiples: Vec<_> = requested.iter().copied().filter(fits).collect();
                if multiples.is_empty() { vec![Some(file.channels())] } else { multiples }
            }
        }
    }
}

/// Why a cell cannot run, as far as the plan can tell.
fn obstacle(cell: &Cell, choice: &AlgorithmChoice) -> Option<String> {
    let pairwise = matches!(cell.collective, Collective::SendRecv | Collective::AllToAllV);
    match choice {
        _ if pairwise && cell.placement == Placement::In => {
            Some(format!("{} cannot run in place", cell.collective))
        }
        _ if cell.engine == Engine::Nccl => None,
        _ if cell.buffers == Buffers::Symmetric => {
            Some(format!("the native engine has no {} buffers", cell.buffers))
        }
        AlgorithmChoice::NcclOnly(algorithm) => Some(format!("only NCCL has {algorithm}")),
        AlgorithmChoice::BuiltIn(algorithm) => algorithm.refusal(cell.collective, cell.protocol, cell.nodes),
        AlgorithmChoice::File(file) if !file.supports(cell.placement) => Some(format!(
            "the file does not run {} place",
            if cell.placement == Placement::In { "in" } else { "out of" }
        )),
        AlgorithmChoice::File(file) => file
            .root()
            .filter(|&root| Some(root) != cell.root)
            .map(|root| format!("the file's root is {root}")),
        AlgorithmChoice::Auto => None,
    }
}

fn cross<A: Clone, B>(
    first: impl IntoIterator<Item = A>,
    second: impl IntoIterator<Item = B> + Clone,
) -> impl Iterator<Item = (A, B)> {
    first.into_iter().flat_map(move |a| second.clone().into_iter().map(move |b| (a.clone(), b)))
}
