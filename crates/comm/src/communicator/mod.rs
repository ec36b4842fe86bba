//! The library's public face: communicators, calls, and operations prepared for launching.

mod call;
mod caller;
mod context;
mod enqueue;
mod guard;
mod join;
mod launches;
mod links;
mod network;
mod options;
mod plan;
mod prepared;
mod programs;
mod recording;
mod registered;
mod request;
mod runtime;
mod select;
mod survey;
mod windows;

use std::sync::Arc;

use collbench_core::collective::{Protocol, Transport};
use collbench_core::{Error, Result};
use collbench_topology::Wiring;
use foldhash::HashMap;

pub use call::{Call, Pairing, Signature};
use caller::CallerLaunches;
pub use caller::StreamCalls;
use context::RankContext;
use guard::Footprint;
pub use join::nodes_of;
pub use links::GpuSharing;
use links::Links;
use network::NetworkSetup;
#[cfg(feature = "test-hooks")]
pub use options::TestHooks;
pub use options::{Choice, Config, Options, SplitContext};
use plan::{KernelPlan, RankPlan};
use prepared::Operation;
pub use prepared::{Graph, Prepared, Used};
use programs::Programs;
pub use recording::{StepRecorder, StepSink};
use request::GroupRequest;
use runtime::Runtime;
pub use select::Outline;
pub use survey::{survey, this_host};
pub use windows::Window;
use windows::Windows;

use crate::device::Device;
use crate::executor::LaunchConfig;
use crate::job::{AbortFlag, Job};
use crate::transport::{EndId, Offer, Offered, Usage};
use select::Selector;

/// One rank's end of a set of ranks that run collectives together.
///
/// Every rank must run its collectives, prepare and launch in the same order, each from its own thread.
pub struct Communicator {
    /// It waits for its launches when it is dropped, so it comes before all that those use.
    caller: Option<CallerLaunches>,
    programs: Programs,
    windows: Windows,
    config: Config,
    wiring: Arc<Wiring>,
    links: Arc<Links>,
    network: NetworkSetup,
    selector: Selector,
    runtime: Arc<Runtime>,
    /// This rank's, and on rank 0 of several nodes also the CollNet switch's.
    contexts: Vec<RankContext>,
    /// How many operations have been prepared.
    prepared: u64,
    /// Dropping it may wait for the other processes, so it comes last.
    job: Job,
}

/// Lets any thread abort a communicator, or ask how it has failed. It does not keep the communicator alive.
#[derive(Clone)]
pub struct AbortHandle(AbortFlag);

impl AbortHandle {
    /// As [`Communicator::abort`].
    pub fn abort(&self) -> bool {
        self.0.raise()
    }

    /// Why the communicator can no longer be used, if it cannot.
    pub fn failure(&self) -> Option<Error> {
        self.0
            .is_raised()
            .then(|| self.0.cause().unwrap_or(Error::Failed("the communicator has been aborted".into())))
    }
}

impl Communicator {
    /// This rank's number, from 0.
    pub fn rank(&self) -> u32 {
        self.job.rank()
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> u32 {
        self.job.ranks()
    }

    /// The settings that it was made with.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// Where this rank's buffers and streams must be.
    pub fn device(&self) -> &Device {
        &self.contexts[0].device
    }

    /// Ends everything under way on all ranks with an error. The communicator cannot be used again.
    /// Returns false if that had already happened.
    pub fn abort(&self) -> bool {
        self.runtime.abort_flag.raise()
    }

    /// A handle for other threads.
    pub fn abort_handle(&self) -> AbortHandle {
        AbortHandle(self.job.abort_flag())
    }

    /// Checks, connects, compiles and allocates for a group of calls, which then launch as one.
    ///
    /// All ranks must call this, and one with no part in a group of sends and receives passes no calls.
    /// The calls of a group may run in any order, so none may write what another uses. If any rank's
    /// arguments are wrong, every rank gets that error, nothing is queued and the communicator stays usable.
    pub fn prepare(&mut self, calls: &[Call], options: &Options) -> Result<Prepared> {
        // Once this round ends, every rank has made its earlier launches. So no kernel can be left spinning
        // for one while allocating or loading a module waits for that kernel.
        let request = self.runtime.check_alive().and_then(|()| GroupRequest::new(calls, options, self));
        let requests = self.job.agree(request)?;

        let offered = KernelPlan::new(&requests, options, self).and_then(|plan| {
            let offer = |(context, part): (&mut RankContext, &RankPlan)| {
                context.connections.offer(
                    &part.schedule.links(),
                    &part.zero_copy_transfers,
                    plan.wire,
                    Usage::Prepared,
                )
            };
            Ok((self.contexts.iter_mut().zip(&plan.parts).map(offer).collect::<Result<Vec<_>>>()?, plan))
        });
        let theirs = self.exchange(offered.as_ref().map(|(offered, _)| &offered[..]))?;
        let (offered, plan) = offered?;

        let (ranks, sharing_ranks) = (self.ranks(), self.links.sharing(self.rank()));
        let load = |((context, part), offered): ((&mut RankContext, _), _)| {
            let traced = options.traced && context.rank < ranks;
            let setup = LaunchConfig { traced, threads: plan.threads, sharing_ranks, is_relocatable: false };
            context.load(part, plan.wire, context.connections.accept(offered, &theirs)?, setup)
        };
        let loaded =
            self.contexts.iter_mut().zip(&plan.parts).zip(&offered).map(load).collect::<Result<Vec<_>>>();
        let summary = loaded.as_ref().map_err(Error::clone).map(|loaded| {
            (
                plan.parts[0].schedule.channels,
                loaded[0].executable.threads(),
                loaded[0].transport,
                self.contexts[0].connections.bytes(),
            )
        });
        let summaries = self.job.agree(summary)?;
        let loaded = loaded?;

        let over_budget = summaries.iter().any(|summary| summary.3 > self.config.fifo_budget_bytes);
        for ((context, offered), loaded) in self.contexts.iter_mut().zip(&offered).zip(&loaded) {
            if over_budget {
                context.connections.forget();
            }
            context.connections.keep(offered, &loaded.ends);
        }
        let used = Used {
            algorithm: plan.algorithm,
            protocol: plan.wire.protocol,
            channels: summaries.iter().map(|summary| summary.0).max().unwrap_or(0),
            threads: summaries.iter().filter_map(|summary| summary.1).max(),
            transport: summaries.iter().map(|summary| summary.2).max().unwrap_or(Transport::None),
            fifo_bytes: plan.wire.slot_bytes * collbench_schedule::FIFO_SLOTS,
            note: plan.note,
        };
        // Rank 0 launches for the switch, whose number is `ranks`.
        let peers = loaded.iter().flat_map(|loaded| loaded.ends.keys()).map(|link| link.peer % ranks);
        let footprint = Footprint {
            number: self.prepared,
            buffers: requests[self.rank() as usize].buffers(calls, &plan.input_access)?,
            peers: peers.filter(|&peer| peer != self.rank()).collect(),
        };
        self.prepared += 1;
        let runtime = self.runtime.clone();
        Ok(Prepared(Arc::new(Operation { runtime, loaded, _buffers: plan.buffers, footprint, used })))
    }

    /// Hands each offer to its peer, and returns the peers' offers. Rank 0 gets the switch's too. An error reaches all.
    fn exchange(&self, offered: Result<&[Offered], &Error>) -> Result<HashMap<EndId, Offer>> {
        let mut outgoing = vec![Vec::new(); self.ranks() as usize];
        for (id, offer) in offered.unwrap_or_default().iter().flat_map(|offered| &offered.offers) {
            outgoing[(id.peer % self.ranks()) as usize].push((*id, offer.clone()));
        }
        let outgoing = outgoing.into_iter().map(|offers| offered.map(|_| offers).map_err(Error::clone));
        let incoming =
            self.job.all_to_all(&Vec::from_iter(outgoing))?.into_iter().collect::<Result<Vec<_>>>()?;
        Ok(incoming.into_iter().flatten().collect())
    }

    /// The kind of link to each other rank.
    pub fn transports(&self) -> impl Iterator<Item = (u32, Transport)> {
        let peers = (0..self.ranks()).filter(|&peer| peer != self.rank());
        peers.map(|peer| (peer, self.links.between(self.rank(), peer).transport))
    }

    /// What it found of the topology and the network.
    pub fn outline(&self) -> &Outline {
        &self.selector.outline
    }

    /// The size of a slot for a rank that receives on `connections`, within the network's limit.
    fn slot_bytes(&self, protocol: Protocol, connections: u64, is_zero_copy: bool) -> u64 {
        let wanted =
            self.config.slot_bytes(options::FifoSizing::of(&self.links), protocol, connections, is_zero_copy);
        wanted.min(1 << self.network.message_bytes.ilog2())
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        self.runtime.withdraw_if_aborted();
    }
}
