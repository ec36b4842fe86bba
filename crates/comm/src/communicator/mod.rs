//! The library's public face: communicators, calls, and operations prepared for launching.

mod call;
mod context;
mod guard;
mod join;
mod links;
mod network;
mod options;
mod plan;
mod prepared;
mod registered;
mod request;
mod runtime;
mod select;
mod survey;

use std::collections::HashMap;
use std::sync::Arc;

use collbench_core::collective::{Protocol, Transport};
use collbench_core::{Error, Result};
use collbench_topology::Wiring;

pub use call::{Call, Pairing, Signature};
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
use request::GroupRequest;
use runtime::Runtime;
pub use select::Outline;
pub use survey::{survey, this_host};

use crate::device::{Device, Stream};
use crate::executor::LaunchConfig;
use crate::job::Job;
use crate::transport::{EndId, Offer, Offered};
use select::Selector;

/// [`Communicator::run`] waits for its stream once this many operations have piled up there.
const MAX_UNFINISHED_RUNS: usize = 4096;

/// One rank's end of a set of ranks that run collectives together.
///
/// Every rank must call [`Communicator::prepare`] or [`Communicator::run`] in the same order, each from its own
/// thread, and launch in the same order. A rank with no part in a group of sends and receives passes no calls.
pub struct Communicator {
    job: Job,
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

    /// Where this rank's buffers and streams must be.
    pub fn device(&self) -> &Device {
        &self.contexts[0].device
    }

    /// Ends everything under way on all ranks with an error. The communicator cannot be used again.
    /// Returns false if that had already happened.
    pub fn abort(&self) -> bool {
        self.runtime.abort_flag.raise()
    }

    /// Prepares `calls` with the library's own choices, and launches them once.
    pub fn run(&mut self, calls: &[Call], stream: &mut Stream) -> Result<()> {
        let usable = if stream.kept() > MAX_UNFINISHED_RUNS { stream.synchronize() } else { Ok(()) };
        // Agreed first, so that no rank launches an operation that another will not.
        self.job.all_ok(usable.and_then(|()| self.runtime.claim(stream)))?;
        let operation = self.prepare(calls, &Options::default())?;
        self.job.all_ok(prepared::reserve(std::slice::from_ref(&operation), stream))?;
        operation.launch(stream)
    }

    /// Checks, connects, compiles and allocates for a group of calls, which then launch as one.
    ///
    /// The calls of a group may run in any order, so none may write what another uses. If any rank's
    /// arguments are wrong, every rank gets that error, nothing is queued and the communicator stays usable.
    pub fn prepare(&mut self, calls: &[Call], options: &Options) -> Result<Prepared> {
        // Once this round ends, every rank has made its earlier launches. So no kernel can be left spinning
        // for one while allocating or loading a module waits for that kernel.
        let request = self.runtime.check_alive().and_then(|()| GroupRequest::new(calls, options, self));
        let requests = self.job.agree(request)?;

        let offered = KernelPlan::new(&requests, options, self).and_then(|plan| {
            let offer = |(context, part): (&mut RankContext, &RankPlan)| {
                context.connections.offer(&part.schedule.links(), &part.zero_copy_transfers, plan.wire)
            };
            Ok((self.contexts.iter_mut().zip(&plan.parts).map(offer).collect::<Result<Vec<_>>>()?, plan))
        });
        let theirs = self.exchange(offered.as_ref().map(|(offered, _)| &offered[..]))?;
        let (offered, plan) = offered?;

        let (ranks, sharing_ranks) = (self.ranks(), self.links.sharing(self.rank()));
        let load = |((context, part), offered): ((&mut RankContext, _), _)| {
            let traced = options.traced && context.rank < ranks;
            let setup = LaunchConfig { traced, threads: plan.threads, sharing_ranks };
            context.load(part, plan.wire, offered, &theirs, setup)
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
