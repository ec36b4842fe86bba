//! What the user asked to sweep, and the devices that this comes to on this machine.

use std::time::Duration;

use super::{Fault, Matrix};
use crate::collective::names::named_enum;
use crate::collective::{Algorithm, Backend, Collective, DataType, Placement, Protocol, ReduceOp};
use crate::device::Device;
use crate::engine::nccl;
use crate::error::{Error, Result};
use crate::run::{Buffers, Engine, Launch};
use crate::schedule::Slowdown;
use crate::schedule::msccl::MscclFile;
use crate::settings::Settings;

/// The ranks of a sweep on one device, unless something says otherwise.
const DEFAULT_RANKS: u32 = 4;

/// An empty axis takes its default. In the axes of `Option`s, `None` is `auto`.
#[derive(Clone)]
pub struct Request {
    pub collectives: Vec<Collective>,
    pub sizes: Vec<u64>,
    /// Without the files, which are always swept. `None` takes the default, since an empty list is a choice.
    pub algorithms: Option<Vec<Contender>>,
    pub files: Vec<MscclFile>,
    pub protocols: Vec<Option<Protocol>>,
    pub channels: Vec<Option<u32>>,
    pub threads: Vec<Option<u32>>,
    pub aggregates: Vec<u32>,
    pub dtypes: Vec<DataType>,
    pub ops: Vec<ReduceOp>,
    pub placements: Vec<Placement>,
    /// `None` is every rank.
    pub roots: Vec<Option<u32>>,
    pub launches: Vec<Launch>,
    pub engines: Vec<Engine>,
    pub buffers: Vec<Buffers>,
    /// Those that the NCCL engine runs. There are none if it is not swept.
    pub nccl_libraries: Vec<nccl::Library>,
    /// The user's NCCL settings.
    pub settings: Settings,
    pub backend: Option<Backend>,
    pub requirements: Vec<Requirement>,
    pub ranks: Option<u32>,
    pub virtual_nodes: u32,
    pub matrix: Matrix,
    pub zero_copy: bool,
    /// Shifts every buffer by this many elements.
    pub unalign: u64,
    pub cell_time: Duration,
    pub timeout: Duration,
    pub trace: TraceMode,
    /// Runs the host's lanes in an order drawn from this seed.
    pub shuffle: Option<u64>,
    pub fault: Option<Fault>,
    pub slowdown: Slowdown,
}

/// A value of the algorithm axis.
#[derive(Clone)]
pub enum Contender {
    Auto,
    BuiltIn(Algorithm),
    NcclOnly(nccl::Algorithm),
    File(MscclFile),
}

named_enum! {
    pub enum Requirement as "requirement" {
        Cuda = "cuda",
        Rdma = "rdma",
        SeparateGpus = "separate-gpus",
    }
}

named_enum! {
    pub enum TraceMode as "trace mode" {
        Steps = "steps",
        Off = "off",
    }
}

impl Default for Request {
    fn default() -> Self {
        Self {
            collectives: Vec::new(),
            sizes: Vec::new(),
            algorithms: None,
            files: Vec::new(),
            protocols: Vec::new(),
            channels: Vec::new(),
            threads: Vec::new(),
            aggregates: Vec::new(),
            dtypes: Vec::new(),
            ops: Vec::new(),
            placements: Vec::new(),
            roots: Vec::new(),
            launches: Vec::new(),
            engines: Vec::new(),
            buffers: Vec::new(),
            nccl_libraries: Vec::new(),
            settings: Settings::default(),
            backend: None,
            requirements: Vec::new(),
            ranks: None,
            virtual_nodes: 1,
            matrix: Matrix::default(),
            zero_copy: true,
            unalign: 0,
            cell_time: Duration::from_millis(25),
            timeout: Duration::from_secs(30),
            trace: TraceMode::Steps,
            shuffle: None,
            fault: None,
            slowdown: Slowdown::default(),
        }
    }
}

impl Request {
    /// Each rank's device, and a notice if the sweep fell back to the host.
    pub fn devices(&self) -> Result<(Vec<Device>, Option<String>)> {
        let gpus = match self.backend {
            Some(Backend::Cpu) => Err(Error::Unsupported("the back end is cpu".into())),
            Some(_) => Ok(Device::cuda_count().map_err(|cause| Error::invalid("--backend cuda", cause))?),
            None => Device::cuda_count(),
        };
        let several_gpus = gpus.as_ref().ok().copied().filter(|&gpus| gpus > 1);
        let ranks =
            self.ranks.or(self.files.first().map(MscclFile::ranks)).or(several_gpus).unwrap_or(DEFAULT_RANKS);
        for requirement in &self.requirements {
            let unmet = match (requirement, &gpus) {
                (Requirement::Rdma, _) => Some("links between nodes use TCP".into()),
                (_, Err(cause)) => Some(cause.to_string()),
                (Requirement::SeparateGpus, &Ok(gpus)) if gpus < ranks => {
                    Some(format!("{ranks} ranks have {gpus} GPUs"))
                }
                _ => None,
            };
            unmet.map_or(Ok(()), |cause| Err(Error::invalid(format!("--require {requirement}"), cause)))?;
        }
        if let Some(library) =
            self.nccl_libraries.iter().find(|library| library.runs_on_host != gpus.is_err())
        {
            let cause = gpus.as_ref().err().map_or_else(
                || format!("{} runs only with --backend cpu", library.path.display()),
                |cause| format!("NCCL needs an NVIDIA GPU and its driver, but {cause}"),
            );
            return Err(Error::Unsupported(cause));
        }
        match gpus {
            Ok(_) if self.shuffle.is_some() => Err(Error::Invalid("--shuffle needs --backend cpu".into())),
            Ok(gpus) => Ok((
                (0..ranks).map(|rank| Device::cuda(rank * gpus.min(ranks) / ranks)).collect::<Result<_>>()?,
                None,
            )),
            Err(cause) => {
                let host = self.shuffle.map_or_else(Device::cpu, Device::cpu_shuffled);
                let notice =
                    self.backend.is_none().then(|| format!("{cause}, so this sweep runs on the CPU"));
                Ok((vec![host; ranks as usize], notice))
            }
        }
    }
}

impl Contender {
    /// The file whose contender has this name.
    pub fn file_named<'a>(files: &'a [MscclFile], name: &str) -> Option<&'a MscclFile> {
        files.iter().find(|file| name.strip_prefix("msccl:") == Some(file.name()))
    }

    pub fn name(&self) -> String {
        match self {
            Self::Auto => "auto".into(),
            Self::BuiltIn(algorithm) => algorithm.to_string(),
            Self::NcclOnly(algorithm) => algorithm.to_string(),
            Self::File(file) => format!("msccl:{}", file.name()),
        }
    }
}
