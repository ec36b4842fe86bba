//! What can be set for a communicator, and for one operation.

use std::time::Duration;

use collbench_core::collective::limits::{MAX_NATIVE_RANKS, check_channels, check_threads, within};
use collbench_core::collective::{Algorithm, Protocol, Transport};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::load_settings;
use collbench_schedule::algorithm::NCCL_SLOTS_PER_SLICE;
use collbench_schedule::msccl::MscclFile;
use collbench_schedule::{FIFO_SLOTS, Slowdown};

use super::links::GpuSharing;

/// A slot is a whole number of these, so that frames and cache lines never straddle two.
const SLOT_GRAIN_BYTES: u64 = 256;
const SIMPLE_FIFO_BYTES: std::ops::RangeInclusive<u64> = 512 << 10..=8 << 20;
const NCCL_SIMPLE_FIFO_BYTES: u64 = 4 << 20;
const SIMPLE_FIFO_BYTES_PER_BLOCK: u64 = 256 << 10;

/// The settings of a communicator. Start from `Config::default()` or [`Config::from_environment`].
#[derive(Clone, Debug)]
pub struct Config {
    /// Splits each host's ranks into this many nodes, whose links go through proxies and loopback sockets.
    pub virtual_nodes: u32,
    /// The longest that an operation may go without progress.
    pub timeout: Duration,
    /// The size of an LL connection's FIFO, which has 8 slots. Without it, that is 256 KiB, and on a GPU up to
    /// 16 times as much if there are few connections.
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
    /// NCCL's settings for the topology, the channel count and `auto`.
    pub settings: Settings,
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
            settings: Settings::default(),
            split: SplitContext::default(),
            #[cfg(feature = "test-hooks")]
            test_hooks: TestHooks::default(),
        }
    }
}

impl Default for TestHooks {
    fn default() -> Self {
        Self { ll_flag_bits: 31, fabric_provider: None, trusts_fabric_order: true }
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
    pub fn from_environment() -> Result<Self> {
        Self::following(&load_settings()?.0)
    }

    /// The same, from settings that have been read already.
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

    /// As in NCCL, it follows the size of Simple's FIFO.
    pub(super) fn zero_copy_slice_bytes(&self) -> u64 {
        let slot_bytes = self.simple_fifo_bytes.unwrap_or(NCCL_SIMPLE_FIFO_BYTES) / FIFO_SLOTS;
        slot_bytes / SLOT_GRAIN_BYTES * SLOT_GRAIN_BYTES * NCCL_SLOTS_PER_SLICE
    }

    /// `blocks` is the most that a rank may have on its GPU, and `connections` those on which it receives.
    pub(super) fn slot_bytes(&self, protocol: Protocol, blocks: Option<u32>, connections: u64) -> u64 {
        // Longer slots mean fewer pauses between steps, as long as a GPU's FIFOs together fit its L2 cache.
        let share = u64::from(blocks.unwrap_or(0)) * SIMPLE_FIFO_BYTES_PER_BLOCK / connections;
        let fitting = 1 << share.clamp(*SIMPLE_FIFO_BYTES.start(), *SIMPLE_FIFO_BYTES.end()).ilog2();
        let fifo_bytes = match protocol {
            Protocol::Ll => self.ll_fifo_bytes.unwrap_or(fitting / 2),
            Protocol::Ll128 => self.ll128_fifo_bytes.unwrap_or(fitting / 2),
            Protocol::Simple => self.simple_fifo_bytes.unwrap_or(fitting),
        };
        fifo_bytes / FIFO_SLOTS / SLOT_GRAIN_BYTES * SLOT_GRAIN_BYTES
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
