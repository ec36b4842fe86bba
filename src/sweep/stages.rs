//! Runs `sweep --tune` as stages of ordinary plans. Process 0 announces each stage, and every process runs it.

use std::path::PathBuf;

use collbench_analysis::tune::files::Files;
use collbench_analysis::tune::is_limit;
use collbench_analysis::tune::search::{Candidate, Probe, possible_sizes, searched_sizes};
use collbench_comm::Config;
use collbench_comm::job::Job;
use collbench_core::collective::{Algorithm, AlgorithmId, Collective};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::read_conf_files;
use collbench_run::{Engine, Measured, TraceMode};
use serde::{Deserialize, Serialize};

use super::plan::Shape;
use super::plan::{Turn, numbered};
use super::{Layout, Plan, Request, Sweep};

const ORIGIN: &str = "--tune";
const ONE_SHAPE: &str = "it takes one --split, with groups of one shape and no pairs. Sweep others without it, and give that \
                         run to `tune`";

#[derive(Serialize, Deserialize)]
pub enum Stage {
    Search(Probe),
    /// Ends the search, or the last round of confirming, and starts a sweep with the files and one without.
    Apply {
        dir: PathBuf,
        files: Files,
        /// What a job that follows the advice has in its environment.
        variables: Vec<(String, String)>,
        collectives: Vec<Collective>,
        sizes: Vec<u64>,
    },
    Confirm {
        collective: Collective,
        size: u64,
        with_files: bool,
    },
}

pub struct Stages<'a> {
    pub(super) processes: &'a Job,
    request: Request,
    layout: Layout,
    config: Config,
    /// Those of the grid that the search takes.
    pub sizes: Vec<u64>,
    /// The search's; or once it has ended, that of the defaults and that of the files. Each with its next cell's
    /// number.
    sweeps: Vec<(Sweep, u32)>,
}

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
        let is_searchable =
            self.grid.split.len() <= 1 && !self.grid.split.iter().any(|split| split.has_rounds());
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
        self.tune = true;
        Ok(())
    }

    /// The engine's own choice alone, untraced.
    fn own_choice(&self, collectives: &[Collective], sizes: &[u64]) -> Self {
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
    fn prepare_search(&mut self, layout: &Layout) -> Result<Vec<u64>> {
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

impl<'a> Stages<'a> {
    /// Does what [`Sweep::new`] does for the full grid, of which the search then measures parts.
    pub fn new(processes: &'a Job, mut plan: Plan, layout: Layout, config: Config) -> Result<Self> {
        if plan.rounds.iter().any(|subcomms| {
            subcomms.iter().any(|subcomm| Shape::of_subcomm(subcomm) != Shape::of_subcomm(&subcomms[0]))
        }) {
            return Err(Error::invalid(ORIGIN, ONE_SHAPE));
        }
        let sizes = processes.all_ok(plan.prepare_search(&layout))?;
        let request = plan.request.clone();
        let sweep = Sweep::new(processes, plan, layout.clone(), &config)?;
        Ok(Self { processes, request, layout, config, sizes, sweeps: vec![(sweep, 0)] })
    }

    /// Before the first stage, its plan is the full grid.
    pub fn first(&self) -> Result<&Sweep> {
        self.sweeps().next().ok_or_else(out_of_turn)
    }

    pub fn sweeps(&self) -> impl Iterator<Item = &Sweep> {
        self.sweeps.iter().map(|(sweep, _)| sweep)
    }

    /// On process 0, has all processes run a stage. `record` gets each group of candidates.
    pub fn lead(
        &mut self,
        stage: &Stage,
        record: impl FnMut(Vec<Measured>) -> Result<()> + Send,
    ) -> Result<()> {
        let encoded = postcard::to_stdvec(stage).map_err(|cause| Error::failed("encoding a stage", cause))?;
        self.processes.announce(|| Some(encoded))?;
        self.run(stage, record)
    }

    /// On process 0, lets the others go.
    pub fn finish(self) -> Result<()> {
        self.processes.announce(|| None::<Vec<u8>>).map(drop)
    }

    /// On the other processes, runs stages until there are no more.
    pub fn follow(mut self) -> Result<()> {
        let mut outcome = Ok(());
        while let Some(encoded) = self.processes.announce(|| None::<Vec<u8>>)? {
            let stage =
                postcard::from_bytes(&encoded).map_err(|cause| Error::failed("reading a stage", cause))?;
            outcome = outcome.and(self.run(&stage, |_| Ok(())));
        }
        outcome
    }

    fn run(&mut self, stage: &Stage, record: impl FnMut(Vec<Measured>) -> Result<()> + Send) -> Result<()> {
        match stage {
            Stage::Search(probe) => self.measure(0, probe, record),
            &Stage::Confirm { collective, size, with_files } => self.measure(
                with_files.into(),
                &Probe { collective, size, candidates: vec![Candidate::own(None)] },
                record,
            ),
            Stage::Apply { dir, files, variables, collectives, sizes } => {
                // This ends NCCL's workers, and frees their memory for the new ones.
                self.sweeps.clear();
                let defaults = self.request.own_choice(collectives, sizes);
                // A host that does not share the run folder gets a copy of the files at the same path.
                let applied = files.write(dir).and_then(|()| with_variables(&defaults, variables));
                let applied = self.processes.all_ok(applied.map_err(|error| self.processes.blame(error)))?;
                [defaults, applied].into_iter().try_for_each(|request| self.start(request))
            }
        }
    }

    fn start(&mut self, request: Request) -> Result<()> {
        let config = Config { settings: request.settings.clone(), ..self.config.clone() };
        let plan = self.processes.all_ok(Plan::new(request, &self.layout))?;
        self.sweeps.push((Sweep::new(self.processes, plan, self.layout.clone(), &config)?, 0));
        Ok(())
    }

    fn measure(
        &mut self,
        which: usize,
        probe: &Probe,
        mut record: impl FnMut(Vec<Measured>) -> Result<()> + Send,
    ) -> Result<()> {
        let (sweep, number) = self.sweeps.get_mut(which).ok_or_else(out_of_turn)?;
        let mut request = sweep.plan.request.clone();
        (request.grid.collective, request.grid.bytes) = (vec![probe.collective], vec![probe.size]);
        let narrow = |mut turn: Turn| {
            for group in &mut turn {
                group.candidates.retain(|planned| probe.candidates.contains(&Candidate::of(&planned.cell)));
            }
            numbered(turn, number)
        };
        sweep.plan.chosen = Some(Plan::new(request, &self.layout)?.turns().map(narrow).collect());
        sweep.run(|_, candidates| record(candidates))
    }
}

fn out_of_turn() -> Error {
    Error::Failed("a stage came out of turn".into())
}

/// The request as a job would make it that exports these variables, and has removed any limits of its own.
fn with_variables(request: &Request, variables: &[(String, String)]) -> Result<Request> {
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
