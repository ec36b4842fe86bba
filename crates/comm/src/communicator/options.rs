//! What can be set for a communicator, and for one operation.

use std::sync::Arc;
use std::time::Duration;

use collbench_core::collective::limits::{MAX_NATIVE_RANKS, check_channels, check_threads, within};
use collbench_core::collective::{Algorithm, Protocol, Transport};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::load_settings;
use collbench_schedule::algorithm::NCCL_SLOTS_PER_SLICE;
use collbench_schedule::msccl::{MSCCL_VARIABLES, MscclFile};
use collbench_schedule::{FIFO_SLOTS, Slowdown};

use super::StepRecorder;
use super::links::{GpuSharing, Links};

/// A slot is a whole number of these, so that frames and cache lines never straddle two.
const SLOT_GRAIN_BYTES: u64 = 256;
/// The budget shrinks no slot below this.
const MIN_SHRUNK_BYTES: u64 = 4096;
const SIMPLE_FIFO_BYTES: std::ops::RangeInclusive<u64> = 512 << 10..=8 << 20;
const NCCL_SIMPLE_FIFO_BYTES: u64 = 4 << 20;
const SIMPLE_FIFO_BYTES_PER_BLOCK: u64 = 256 << 10;

/// What decides the size of FIFOs, unless it is given.
#[derive(Clone, Copy)]
pub(super) enum FifoSizing {
    Host,
    /// With the most blocks that a rank may have.
    SharedGpu(u32),
    SeparateGpus,
}

/// The settings of a communicator. Start from `Config::default()` or [`Config::from_environment`].
#[derive(Clone, Debug)]
pub struct Config {
    /// Splits each host's ranks into this many nodes, whose links go through proxies and loopback sockets.
    pub virtual_nodes: u32,
    /// The longest that an operation may go without progress.
    pub timeout: Duration,
    /// The size of an LL connection's FIFO, which has 8 slots. Without it, that is 2 MiB on separate GPUs and 256 KiB
    /// on the host. On a shared GPU it goes from 4 MiB to 256 KiB as connections grow.
    pub ll_fifo_bytes: Option<u64>,
    /// The same for LL128.
    pub ll128_fifo_bytes: Option<u64>,
    /// The same for Simple, whose default is twice as large.
    pub simple_fifo_bytes: Option<u64>,
    /// The FIFO memory that a rank keeps for reuse. Operations with many connections get smaller slots.
    pub fifo_budget_bytes: u64,
    /// A rank or a link that is made slow on purpose. The default slows nothing.
    pub slowdown: Slowdown,
    /// The kind of every link inside a node. `None` takes the best of each, and TCP between nodes.
    /// [`Transport::Fabric`] is for the links between nodes instead, if there are any.
    pub transport: Option<Transport>,
    /// Whether a fabric is opened so that it can address GPU memory, which [`Options::registered`] needs there. Its
    /// provider may then call CUDA while kernels run.
    pub registers_gpu_memory: bool,
    /// NCCL's settings for the topology, the channel count and `auto`.
    pub settings: Settings,
    /// The MSCCL files that [`Communicator::run`](super::Communicator::run) chooses from, as [`Choice::Auto`] does.
    pub msccl_files: Vec<MscclFile>,
    /// Takes every kernel step of the calls that are run without being prepared. All ranks must have one, or none.
    pub step_recorder: Option<Arc<dyn StepRecorder>>,
    /// What it needs to know if it is one of several sub-communicators that run at once.
    pub split: SplitContext,
    /// Ways to reach rare cases in a test.
    #[cfg(feature = "test-hooks")]
    pub test_hooks: TestHooks,
}

/// What only tests may change.
#[derive(Clone, Copy, Debug)]
pub struct TestHooks {
    /// LL's flags come round after 2^this messages. From 4 to 31.
    pub ll_flag_bits: u32,
    /// Stands in for `FI_PROVIDER`.
    pub fabric_provider: Option<&'static str>,
    /// Whether to rely on the order that a provider promises.
    pub trusts_fabric_order: bool,
    /// Without it, each rank on the host has a proxy of its own, as on a GPU.
    pub shares_host_proxies: bool,
}

/// What a communicator that is a part of a job cannot learn from its own ranks. The default is a whole job's.
#[derive(Clone, Debug, Default)]
pub struct SplitContext {
    /// Each rank's node, real or virtual.
    pub nodes: Option<Vec<u32>>,
    /// How many ranks of the whole job use this rank's GPU.
    pub gpu_sharing: GpuSharing,
}

/// How to run one operation. What is left at its default is the library's choice.
#[derive(Clone, Debug)]
pub struct Options {
    /// Which schedule to run.
    pub algorithm: Choice,
    /// The protocol of all messages.
    pub protocol: Option<Protocol>,
    /// The most channels to use, up to 64. Small operations use fewer.
    pub channels: Option<u32>,
    /// The threads of a GPU block: a multiple of 32 from 96 to 640.
    pub threads: Option<u32>,
    /// Whether ranks may read and write each other's buffers. They may by default.
    pub zero_copy: bool,
    /// Whether proxies send from the buffers and receive into them, where the operation allows it.
    /// [`Used::note`](super::Used::note) says whether it did. After an abort, they may be written until the
    /// communicator is dropped.
    pub registered: bool,
    /// Whether to time every step, for [`Prepared::trace`](super::Prepared::trace).
    pub traced: bool,
}

/// Where an operation's schedule comes from.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Choice {
    /// The first of these files that MSCCL would select for the call and whose channels are within the
    /// limit, or else a built-in algorithm.
    Auto(Vec<MscclFile>),
    /// This algorithm.
    BuiltIn(Algorithm),
    /// This file, whatever sizes and protocol it declares.
    Msccl(MscclFile),
}

impl Default for Config {
    fn default() -> Self {
        Self {
            virtual_nodes: 1,
            timeout: Duration::from_secs(30),
            ll_fifo_bytes: None,
            ll128_fifo_bytes: None,
            simple_fifo_bytes: None,
            fifo_budget_bytes: 1 << 30,
            slowdown: Slowdown::default(),
            transport: None,
            registers_gpu_memory: false,
            settings: Settings::default(),
            msccl_files: Vec::new(),
            step_recorder: None,
            split: SplitContext::default(),
            #[cfg(feature = "test-hooks")]
            test_hooks: TestHooks::default(),
        }
    }
}

impl Default for TestHooks {
    fn default() -> Self {
        Self { ll_flag_bits: 31, fabric_provider: None, trusts_fabric_order: true, shares_host_proxies: true }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            algorithm: Choice::Auto(Vec::new()),
            protocol: None,
            channels: None,
            threads: None,
            zero_copy: true,
            registered: false,
            traced: false,
        }
    }
}

impl Config {
    /// The defaults, and NCCL's settings from the environment and from its configuration files. They give the
    /// FIFO sizes, the topology, the bounds on the channel count and the rules of [`Choice::Auto`].
    /// `MSCCL_CONFIG` and `MSCCL_XML_FILES` give the MSCCL files.
    pub fn from_environment() -> Result<Self> {
        let mut config = Self::following(&load_settings()?.0)?;
        for name in MSCCL_VARIABLES {
            let paths = std::env::var_os(name).unwrap_or_default();
            for path in std::env::split_paths(&paths).filter(|path| !path.as_os_str().is_empty()) {
                config
                    .msccl_files
                    .extend(MscclFile::load_all(&path).map_err(|cause| Error::invalid(name, cause))?);
            }
        }
        Ok(config)
    }

    /// The defaults and NCCL's settings, which have been read already.
    pub fn following(settings: &Settings) -> Result<Self> {
        let fifo_bytes = |name| settings.number(name, |bytes| Self::check_fifo_bytes(bytes).map(|()| bytes));
        Ok(Self {
            ll_fifo_bytes: fifo_bytes(settings::LL_FIFO_BYTES)?,
            ll128_fifo_bytes: fifo_bytes(settings::LL128_FIFO_BYTES)?,
            simple_fifo_bytes: fifo_bytes(settings::SIMPLE_FIFO_BYTES)?,
            settings: settings.clone(),
            ..Self::default()
        })
    }

    pub(crate) fn check(&self, ranks: u32) -> Result<()> {
        within("ranks", ranks.into(), 1, MAX_NATIVE_RANKS.into())?;
        within("virtual nodes", self.virtual_nodes.into(), 1, ranks.into())?;
        within("LL flag bits", self.hooks().ll_flag_bits.into(), 4, 31)?;
        if let Some(nodes) = self.split.nodes.as_ref().filter(|nodes| nodes.len() != ranks as usize) {
            return Err(Error::Invalid(format!("the nodes of {} ranks are given, for {ranks}", nodes.len())));
        }
        [self.ll_fifo_bytes, self.ll128_fifo_bytes, self.simple_fifo_bytes]
            .into_iter()
            .flatten()
            .try_for_each(Self::check_fifo_bytes)
    }

    pub(super) fn hooks(&self) -> TestHooks {
        #[cfg(feature = "test-hooks")]
        return self.test_hooks;
        #[cfg(not(feature = "test-hooks"))]
        TestHooks::default()
    }

    fn check_fifo_bytes(bytes: u64) -> Result<()> {
        within("bytes in a FIFO", bytes, FIFO_SLOTS * SLOT_GRAIN_BYTES, 1 << 30)
    }

    /// The size of a slot for a rank that receives on `connections`: the configured one, or less to stay inside the
    /// budget. With `is_zero_copy`, it is also the size of a ring's slices, which as in NCCL follows Simple's FIFO.
    pub(super) fn slot_bytes(
        &self,
        sizing: FifoSizing,
        protocol: Protocol,
        connections: u64,
        is_zero_copy: bool,
    ) -> u64 {
        let (least, most) = SIMPLE_FIFO_BYTES.into_inner();
        let usual = match sizing {
            FifoSizing::Host => least,
            // Longer slots mean fewer pauses between steps, as long as all ranks' FIFOs together fit the L2 cache.
            FifoSizing::SharedGpu(blocks) => {
                1 << (u64::from(blocks) * SIMPLE_FIFO_BYTES_PER_BLOCK / connections.max(1))
                    .clamp(least, most)
                    .ilog2()
            }
            FifoSizing::SeparateGpus => NCCL_SIMPLE_FIFO_BYTES,
        };
        let slot_of = |fifo_bytes: u64| fifo_bytes / FIFO_SLOTS / SLOT_GRAIN_BYTES * SLOT_GRAIN_BYTES;
        let wanted = match protocol {
            _ if is_zero_copy => {
                slot_of(self.simple_fifo_bytes.unwrap_or(NCCL_SIMPLE_FIFO_BYTES)) * NCCL_SLOTS_PER_SLICE
            }
            Protocol::Ll => slot_of(self.ll_fifo_bytes.unwrap_or(usual / 2)),
            Protocol::Ll128 => slot_of(self.ll128_fifo_bytes.unwrap_or(usual / 2)),
            Protocol::Simple => slot_of(self.simple_fifo_bytes.unwrap_or(usual)),
        };
        // Where ranks share memory, an operation leaves most of the budget to others.
        let operations = if matches!(sizing, FifoSizing::SeparateGpus) { 1 } else { 4 };
        let affordable = self.fifo_budget_bytes / operations / connections.max(1) / FIFO_SLOTS;
        wanted.min(1 << affordable.max(MIN_SHRUNK_BYTES).ilog2())
    }
}

impl FifoSizing {
    pub fn of(links: &Links) -> Self {
        match links.blocks() {
            None => Self::Host,
            Some(blocks) if links.has_shared_gpu() => Self::SharedGpu(blocks),
            Some(_) => Self::SeparateGpus,
        }
    }
}

impl Options {
    pub(super) fn check(&self) -> Result<()> {
        self.channels.map(|channels| check_channels(channels.into())).transpose()?;
        self.threads.map(|threads| check_threads(threads.into())).transpose().map(drop)
    }

    /// Everything on which the ranks must agree, as a message would show it.
    pub(super) fn describe(&self) -> String {
        // Different files can have one name.
        let name = |file: &MscclFile| format!("msccl:{} (checksum {:08x})", file.name(), file.checksum());
        let algorithm = match &self.algorithm {
            Choice::Auto(files) => {
                files.iter().fold("auto".into(), |text, file| format!("{text} or {}", name(file)))
            }
            Choice::BuiltIn(algorithm) => algorithm.to_string(),
            Choice::Msccl(file) => name(file),
        };
        let Self { protocol, channels, threads, zero_copy, registered, traced, .. } = self;
        format!(
            "{algorithm}, protocol {protocol:?}, channels {channels:?}, threads {threads:?}, zero copy {zero_copy}, registered {registered}, traced {traced}"
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn on_separate_gpus_fifos_keep_their_size_at_any_channel_count() {
        // Rings on 4, 32 and 64 channels, and trees on 64.
        let fifos_kib = |config: &Config, sizing| {
            [4, 32, 64, 192].map(|connections| {
                FIFO_SLOTS * config.slot_bytes(sizing, Protocol::Simple, connections, false) / 1024
            })
        };
        assert_eq!(fifos_kib(&Config::default(), FifoSizing::SeparateGpus), [4096; 4]);
        assert_eq!(fifos_kib(&Config::default(), FifoSizing::SharedGpu(66)), [4096, 512, 512, 512]);
        let given = Config { simple_fifo_bytes: Some(16 << 20), ..Config::default() };
        assert_eq!(fifos_kib(&given, FifoSizing::SeparateGpus), [16384, 16384, 16384, 4096]);
    }
}
