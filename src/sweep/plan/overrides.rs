//! How a cell is asked of NCCL: the worker's environment, the communicator's limits and the tuner's forced choice.

use std::sync::Arc;

use collbench_core::collective::{AlgorithmId, Collective, DataType, Placement, Protocol};
use collbench_core::settings::{self, Restriction, Settings, parse_integer};
use collbench_run::{Buffers, Cell, Launch, TraceMode};

use crate::engine::nccl::WATCHED_VARIABLES;
use crate::engine::nccl::{
    self, Allocator, BARRIER_BYTES, CommConfig, Environment, Feature, ForcedChoice, LEAST_CHANNELS, Library,
    NcclOptions,
};
use crate::sweep::layout::Colocation;
use crate::sweep::request::Request;
use crate::sweep::variables::SweptVariables;
use crate::sweep::worker::WorkerSpec;

/// The most threads that NCCL accepts for LL and Simple.
const MAX_THREADS: u32 = 512;

#[derive(Clone)]
pub struct CellOverrides {
    pub spec: Arc<WorkerSpec>,
    pub options: NcclOptions,
}

/// Works out the overrides of a plan's cells.
pub struct OverridePlanner {
    settings: Settings,
    variables: SweptVariables,
    colocation: Colocation,
    is_traced: bool,
    is_search: bool,
}

impl OverridePlanner {
    pub fn new(request: &Request, mut colocation: Colocation) -> Self {
        // The kernels of two calls that run at once must be resident together.
        if !request.concurrent_calls.is_empty() {
            colocation.multiprocessors = colocation.multiprocessors.map(|all| all / 2);
        }
        Self {
            settings: request.settings.clone(),
            variables: request.variables.clone(),
            colocation,
            is_traced: request.method.trace == TraceMode::Steps,
            is_search: request.tune,
        }
    }

    /// What the user should hear about each library before the sweep begins.
    pub fn notices(&self, request: &Request) -> Vec<String> {
        let lacks = request.nccl_libraries.iter().flat_map(|library| {
            [Feature::PROFILER, Feature::STEP_TIMES].map(|feature| library.version.lack(feature))
        });
        let is_exceeded = |&most: &u32| request.grid.channels.iter().any(|&asked| asked > Some(most));
        let cap = self
            .colocation
            .most_channels()
            .filter(|most| !request.nccl_libraries.is_empty() && is_exceeded(most));
        let cap =
            cap.map(|most| format!("NCCL gets at most {most} channels, so that all ranks fit on their GPU"));
        lacks.chain([cap]).flatten().collect()
    }

    /// What `library` is too old for, if that keeps it from a cell that NCCL has.
    pub fn lack(&self, cell: &Cell, library: &Library) -> Option<String> {
        library.version.first_lack([
            (self.colocation.ranks_per_gpu > 1, Feature::SHARED_GPU),
            (forced(cell).ok()?.is_some(), Feature::TUNER),
            (matches!(cell.dtype, DataType::F8E4M3 | DataType::F8E5M2), Feature::FP8),
            (cell.channels.is_some_and(|channels| channels > 32), Feature::MANY_CHANNELS),
            (cell.buffers == Buffers::Symmetric, Feature::WINDOWS),
        ])
    }

    /// The error says why NCCL cannot run the cell, apart from a [`Self::lack`].
    pub fn overrides(
        &self,
        cell: &Cell,
        library: &Library,
        has_virtual_nodes: bool,
    ) -> Result<CellOverrides, String> {
        if cell.env.is_baseline() {
            return self.under_own_settings(cell, library);
        }
        // The swept variables count as the user's, and the cell may change none of them.
        let (swept, mut settings) = (self.variables.values(&cell.env), self.settings.clone());
        swept.clone().for_each(|(name, value)| settings.set(name, value, "--env"));
        let planner = Self { settings, variables: SweptVariables::default(), ..*self };
        let mut overrides = planner.under_own_settings(cell, library)?;
        let environment = &mut Arc::make_mut(&mut overrides.spec).environment;
        let mut in_worker = environment.clone();
        has_virtual_nodes.then(|| in_worker.act_as_node(0));
        for (name, value) in swept {
            if let Some(own) = in_worker.0.get(name).filter(|own| own.as_deref() != Some(value)) {
                return Err(match own.as_deref() {
                    None | Some("") => format!("this cell's other axes take the place of {name}"),
                    Some(own) => format!("this cell needs {name}={own}"),
                });
            }
            environment.set(name, value);
        }
        environment.set(WATCHED_VARIABLES, &Vec::from_iter(cell.env.0.keys().map(String::as_str)).join(" "));
        Ok(overrides)
    }

    fn under_own_settings(&self, cell: &Cell, library: &Library) -> Result<CellOverrides, String> {
        let forced = forced(cell)?;
        self.obstacle(cell).map_or(Ok(()), Err)?;

        let comm_config = CommConfig {
            least_channels: cell.channels,
            most_channels: cell.channels.or(self.colocation.most_channels()),
            buffers: cell.buffers,
            launch: cell.launch,
            cta_policy: None,
            nvlink_centric: false,
            is_profiled: false,
        };
        let environment = self.environment(cell, forced.is_some(), library);
        let allocator = if cell.buffers == Buffers::Plain { Allocator::Driver } else { Allocator::Nccl };
        let spec = Arc::new(WorkerSpec { library: library.clone(), environment, allocator });
        let follows_kernels = library.version.has(Feature::STEP_TIMES) && self.needs_kernel_events(cell);
        Ok(CellOverrides { spec, options: NcclOptions { comm_config, forced, follows_kernels } })
    }

    /// Only kernel events tell the channels of sends, groups, symmetric kernels and SHARP, and without them a graph
    /// reports no calls. They take a second communicator, which a search does without for sends under a given count.
    fn needs_kernel_events(&self, cell: &Cell) -> bool {
        let is_count_wanted = !self.is_search || cell.channels.is_none();
        self.is_traced
            || !nccl::is_tunable(cell.collective) && is_count_wanted
            || cell.aggregate > 1
            || cell.buffers == Buffers::Symmetric
            || self.settings.get(settings::COLLNET_ENABLE).is_some()
            || cell.launch == Launch::Graph
    }

    /// The user's environment, changed only as far as the cell's axes and the colocation demand.
    fn environment(&self, cell: &Cell, is_forced: bool, library: &Library) -> Environment {
        let user = &self.settings;
        let mut environment = Environment::new(user, library.version);
        if self.colocation.is_one_host {
            environment.stay_on_loopback(user);
        }
        if self.colocation.ranks_per_gpu > 1 {
            environment.share_gpu();
        }
        if cell.channels.is_some() {
            environment.lift_channel_limits(user);
        }
        if is_forced {
            environment.load_tuner(user, library.version);
        }
        // Simple is safe on every link, so only that may go against the user's list.
        if cell.protocol == Some(Protocol::Simple) && self.rules_out_protocol(cell) {
            environment.set(settings::PROTO, "Simple");
        }
        if let Some(threads) =
            cell.threads.filter(|&threads| self.integer(settings::THREADS) != Some(threads.into()))
        {
            environment.set_threads(threads);
        }
        environment
    }

    fn obstacle(&self, cell: &Cell) -> Option<String> {
        if cell.collective == Collective::AllToAll && cell.placement == Placement::In {
            return Some("NCCL cannot run alltoall in place".into());
        }
        if cell.threads.is_some_and(|threads| threads > MAX_THREADS) && cell.protocol != Some(Protocol::Ll128)
        {
            return Some(format!("NCCL takes more than {MAX_THREADS} threads only under ll128"));
        }
        if let Some(protocol) =
            cell.protocol.filter(|&it| it != Protocol::Simple && self.rules_out_protocol(cell))
        {
            let cause = format!("it rules out {protocol}, which is not safe on every network");
            return Some(self.settings.blame(settings::PROTO, cause).to_string());
        }
        let most = self.colocation.most_channels()?;
        let asked = match cell.channels {
            Some(channels) => (channels > most).then(|| format!("{channels} channels")),
            None => LEAST_CHANNELS.into_iter().find_map(|name| {
                let value = self.integer(name).filter(|&value| value > most.into())?;
                Some(format!("the channels of {name}={value}"))
            }),
        };
        let ranks = self.colocation.ranks_per_gpu;
        Some(format!(
            "{} would not all be resident: with {ranks} ranks on a GPU, NCCL can have {most}",
            asked?
        ))
    }

    /// Whether the user's `NCCL_PROTO` leaves out the cell's protocol. NCCL itself refuses a list that is malformed.
    fn rules_out_protocol(&self, cell: &Cell) -> bool {
        let restriction = Restriction::read(&self.settings, cell.collective).unwrap_or_default();
        cell.protocol.is_some_and(|protocol| restriction.on_protocol(protocol) == Some(false))
    }

    fn integer(&self, name: &str) -> Option<i64> {
        parse_integer(self.settings.get(name)?.value.trim())
    }
}

impl Colocation {
    fn most_channels(&self) -> Option<u32> {
        nccl::resident_channels(self.multiprocessors?, self.ranks_per_gpu)
    }
}

/// What the tuner must force, if anything.
fn forced(cell: &Cell) -> Result<Option<ForcedChoice>, String> {
    let algorithm = match &cell.algorithm {
        AlgorithmId::Auto => return Ok(None),
        AlgorithmId::Msccl(_) => return Err("NCCL does not run MSCCL files".into()),
        AlgorithmId::BuiltIn(algorithm) if algorithm.is_in_nccl() => *algorithm,
        algorithm => return Err(format!("NCCL has no algorithm {algorithm}: use auto")),
    };
    let collective = cell.collective;
    if !nccl::is_tunable(collective) {
        return Err(format!(
            "NCCL runs {collective} as sends and receives, which have no algorithm: use auto"
        ));
    }
    if cell.buffers == Buffers::Symmetric {
        return Err("NCCL's symmetric kernels cannot be given an algorithm: use auto".into());
    }
    if cell.bytes == 0 || cell.ranks == 1 {
        return Err("NCCL runs no algorithm for one rank or for no data: use auto".into());
    }
    Ok(Some(ForcedChoice {
        collective,
        least_bytes: cell.bytes.min(BARRIER_BYTES + 1),
        algorithm,
        protocol: cell.protocol,
    }))
}
