//! The requests of `sweep --tune`: the grid that it searches, and the sweeps that confirm its advice.

use collbench_analysis::tune::is_limit;
use collbench_analysis::tune::search::{possible_sizes, searched_sizes};
use collbench_core::collective::{Algorithm, AlgorithmId, Collective};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::read_conf_files;
use collbench_run::{Engine, TraceMode};

use super::layout::Layout;
use super::plan::Plan;
use super::plan::Turn;
use super::request::Request;

const ORIGIN: &str = "--tune";
const ONE_SHAPE: &str = "it takes one --split, with groups of one shape and no pairs. Sweep others without it, and give that \
                         run to `tune`";

impl Request {
    /// Checks that tuning makes sense of the axes, and adds the engine's own choice to them.
    pub fn prepare_for_tuning(&mut self, budget: Option<u32>) -> Result<()> {
        let is_affordable = |count: &Option<u32>| count.is_some_and(|count| count <= budget.unwrap_or(count));
        let obstacles = [
            (
                self.grid.engine.len() > 1 || self.nccl_libraries.len() > 1,
                "it takes one engine, and one --nccl-lib",
            ),
            (
                !self.files.is_empty(),
                "it takes no MSCCL files. Sweep them without it, and give that run to `tune`",
            ),
            (
                self.grid.aggregate.iter().any(|&calls| calls > 1),
                "rules are made from single calls, so it takes no --aggregate",
            ),
            (
                !self.grid.channels.is_empty() && !self.grid.channels.iter().any(is_affordable),
                "it needs counts in --channels, within --max-channels",
            ),
        ];
        let is_searchable = (self.grid.split.len() <= 1 || self.workload.is_some())
            && !self.grid.split.iter().any(|split| split.has_rounds());
        let splits = (!is_searchable, ONE_SHAPE);
        if let Some((_, cause)) = obstacles.into_iter().chain([splits]).find(|(is_met, _)| *is_met) {
            return Err(Error::invalid(ORIGIN, cause));
        }
        if self.has_default_algorithms() {
            let switched = Algorithm::NCCL_ONLY.into_iter().filter(|_| self.grid.engine == [Engine::Nccl]);
            let usual = [Algorithm::Ring, Algorithm::Tree, Algorithm::Pat, Algorithm::Direct];
            self.grid.algorithm = usual.into_iter().chain(switched).map(AlgorithmId::BuiltIn).collect();
        }
        if !self.grid.algorithm.contains(&AlgorithmId::Auto) {
            self.grid.algorithm.insert(0, AlgorithmId::Auto);
        }
        self.variables = self.variables.with_chosen(vec![Default::default()]);
        self.tune = true;
        self.tries_buffers = self.grid.buffers.is_empty() && self.grid.engine == [Engine::Nccl];
        Ok(())
    }

    /// The engine's own choice alone, untraced.
    pub fn own_choice(&self, collectives: &[Collective], sizes: &[u64]) -> Self {
        let mut request = Self { tune: false, ..self.clone() };
        (request.grid.algorithm, request.grid.channels) = (vec![AlgorithmId::Auto], vec![None]);
        (request.grid.collective, request.grid.bytes) = (collectives.into(), sizes.into());
        request.method.trace = TraceMode::Off;
        request
    }
}

impl Plan {
    /// Chooses the sizes to search, and makes room for those between them. A smaller size may need more, since it
    /// rotates through more buffers.
    pub fn prepare_search(&mut self, layout: &Layout) -> Result<Vec<u64>> {
        if self.request.workload.is_some() {
            return Ok(self.request.grid.bytes.clone());
        }
        let mut shapes = self.rounds.iter().flatten().map(|subcomm| subcomm.shape());
        if shapes.next().is_some_and(|first| shapes.any(|other| other != first)) {
            return Err(Error::invalid(ORIGIN, ONE_SHAPE));
        }
        let request = &self.request;
        let mut largest = request.clone();
        largest.grid.bytes = Vec::from_iter(request.grid.bytes.last().copied());
        let largest = Self::new(largest, layout)?;
        // The search holds only the slowest of a split's groups.
        let can_run = |turn: Turn| turn[0].candidates.iter().filter(|each| each.skip.is_none()).count();
        let sizes = searched_sizes(&request.grid.bytes, largest.turns().map(can_run).sum())
            .map_err(|cause| Error::invalid(ORIGIN, cause))?;
        let finer = request.own_choice(&request.grid.collective, &possible_sizes(&sizes));
        self.totals.arena_bytes = self.totals.arena_bytes.max(Self::new(finer, layout)?.totals.arena_bytes);
        Ok(sizes)
    }
}

/// The request as a job would make it that exports these variables, and has removed any limits of its own.
pub fn with_variables(request: &Request, variables: &[(String, String)]) -> Result<Request> {
    let (own, mut settings) = (&request.settings, Settings::default());
    let has_limits = variables.iter().any(|(name, _)| is_limit(name) || name == settings::CONF_FILE);
    let is_exported = |setting: &settings::Setting| settings::conf_file_of(&setting.origin).is_none();
    let (replaced, kept): (Vec<_>, Vec<_>) =
        own.iter().filter(|(_, it)| is_exported(it)).partition(|(name, _)| has_limits && is_limit(name));
    kept.iter().for_each(|(name, setting)| settings.set(name, &setting.value, &setting.origin));
    variables.iter().for_each(|(name, value)| settings.set(name, value, ORIGIN));
    read_conf_files(&mut settings)?;
    // A limit that workers inherit would win over the file's. An empty value means the default.
    for (name, _) in replaced {
        let value = settings.get(name).map(|setting| setting.value.clone()).unwrap_or_default();
        settings.set(name, &value, ORIGIN);
    }
    Ok(Request { settings, ..request.clone() })
}
