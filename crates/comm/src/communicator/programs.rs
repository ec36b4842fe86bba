//! The relocatable programs that a communicator has loaded, one for each shape of launch, and how a new one is loaded.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use collbench_core::Result;
use collbench_core::collective::Protocol;
use collbench_core::event::RecordedLaunch;
use collbench_schedule::flat::{Reduction, Wire};
use collbench_schedule::lower::{Address, Link, reductions_of};
use foldhash::HashMap;

use super::Communicator;
use super::context::{LoadedProgram, RankContext};
use super::guard::RaceGuard;
use super::launches::{self, CallShape};
use super::links::Links;
use super::plan::RelocatablePlan;
use super::recording::{self, Recording};
use super::windows::Window;
use crate::device::{Access, Device, Memory};
use crate::executor::cuda::load_kernel;
use crate::executor::relocation::{EXCHANGE_BYTES, MAX_EXCHANGING_RANKS};
use crate::executor::{LaunchConfig, Relocation};
use crate::job::{Job, Sequence};
use crate::transport::{End, EndId, Offer, Offered, Usage};

/// With more, all are forgotten, and those still in use are loaded again.
const MAX_PROGRAMS: usize = 1024;

#[derive(Default)]
pub struct Programs {
    by_shape: HashMap<Vec<CallShape>, Arc<Program>>,
    /// Those that are part of a graph, which may be replayed at any time, by address.
    captured: HashMap<usize, Arc<Program>>,
    /// The kernels of collectives that have been loaded.
    kernels: HashSet<(Protocol, Vec<Reduction>)>,
    /// The ranks with which there are connections for transfers.
    transfer_peers: BTreeSet<u32>,
    /// Every rank's slots for exchanging addresses, if all ranks can address each other's buffers.
    exchange_slots: Option<Arc<[Arc<Memory>]>>,
    recording: Option<Arc<Recording>>,
}

pub struct Program {
    /// The rank's, and then the switch's if this rank runs one.
    pub loaded: Vec<LoadedProgram>,
    pub terms: Terms,
    exchange: Option<Exchange>,
    pub recording: Option<(Arc<Recording>, RecordedLaunch)>,
    _windows: Vec<Arc<Memory>>,
}

/// How each launch of a program exchanges addresses.
struct Exchange {
    slots: Arc<[Arc<Memory>]>,
    /// The input and the output of its only call.
    buffers: [Address; 2],
    hash: u64,
}

/// What is known of a launch before its program is loaded.
pub struct Terms {
    /// What the peers' calls must match.
    pub descriptions: Vec<(Sequence, Arc<str>)>,
    pub input_access: Vec<Access>,
    pub uses_switch: bool,
}

impl Programs {
    /// All ranks of `job` call this.
    pub fn agree(
        job: &Job,
        device: &Device,
        links: &Links,
        guard: &RaceGuard,
        recording: Option<Arc<Recording>>,
    ) -> Result<Self> {
        let programs = Self { recording, ..Self::default() };
        // A rank's first transfer involves only its peer, so the others' kernels may be running by then.
        if let Some(gpu) = device.gpu().filter(|_| links.has_shared_context()) {
            job.all_ok(load_kernel(
                gpu,
                Protocol::Simple,
                &reductions_of(&[]),
                false,
                programs.launch_config(None, 1),
            ))?;
        }
        let is_small = (2..=MAX_EXCHANGING_RANKS).contains(&job.ranks());
        if !(guard.sees_peers && links.can_all_address_each_other() && is_small) {
            return Ok(programs);
        }
        let own = Memory::on(device, EXCHANGE_BYTES);
        let handles = job.agree(own.clone().map(|own| own.handle()))?;
        let slots = job.all_ok(handles.into_iter().map(|handle| Memory::import(handle, device)).collect())?;
        Ok(Self { exchange_slots: Some(slots), ..programs })
    }

    fn launch_config(&self, threads: Option<u32>, sharing_ranks: u32) -> LaunchConfig {
        LaunchConfig { traced: self.recording.is_some(), threads, sharing_ranks, is_relocatable: true }
    }

    pub fn forget(&mut self, window: Window) {
        let uses_it = |shape: &CallShape| shape.places.iter().flatten().any(|place| place.window == window);
        self.by_shape.retain(|shapes, _| !shapes.iter().any(uses_it));
    }

    pub fn find(&self, shapes: &[CallShape]) -> Option<&Arc<Program>> {
        self.by_shape.get(shapes)
    }

    pub fn may_exchange(&self) -> bool {
        self.exchange_slots.is_some()
    }

    /// Keeps a program for as long as the communicator lives. Says whether it is the first.
    pub fn keep_captured(&mut self, program: &Arc<Program>) -> bool {
        let is_first = self.captured.is_empty();
        self.captured.insert(Arc::as_ptr(program) as usize, program.clone());
        is_first
    }
}

impl Program {
    /// Adds what an exchange needs to the addresses of a launch.
    pub fn complete(&self, relocation: &mut Relocation, rank: u32) {
        if let Some(Exchange { slots, buffers, hash }) = &self.exchange {
            relocation.exchange(rank, *buffers, slots.iter().map(|slots| slots.address()), *hash);
        }
    }
}

impl Terms {
    pub fn of(plan: &RelocatablePlan, shapes: &[CallShape], rank: u32, ranks: u32) -> Self {
        let descriptions = launches::describe(shapes, plan.file.as_ref(), rank, ranks);
        Self {
            descriptions,
            input_access: plan.kernel.input_access.clone(),
            uses_switch: plan.kernel.uses_switch,
        }
    }
}

impl Communicator {
    /// Connects and loads. It waits only for the peers to which connections are new.
    pub(super) fn load(
        &mut self,
        shapes: Vec<CallShape>,
        plan: RelocatablePlan,
        terms: Terms,
    ) -> Result<Arc<Program>> {
        let setup = self.programs.launch_config(plan.kernel.threads, self.links.sharing(self.rank()));
        let (wire, parts) = (plan.kernel.wire, &plan.kernel.parts);
        let links = Vec::from_iter(parts.iter().map(|part| part.schedule.links()));
        match plan.usage {
            Usage::Transfers => self.connect_pairs(&links[0], wire)?,
            _ => self.load_kernel_together(wire.protocol, reductions_of(&parts[0].calls), setup)?,
        }
        let ends = self.connect(&links, wire, plan.usage)?;
        let each = self.contexts.iter_mut().zip(parts).zip(ends);
        let loaded = each.map(|((context, part), ends)| context.load(part, wire, ends, setup));
        let loaded = loaded.collect::<Result<Vec<_>>>()?;
        let mut hasher = DefaultHasher::new();
        shapes[0].signature.hash(&mut hasher);
        let slots = self.programs.exchange_slots.clone().filter(|_| plan.exchanges_addresses);
        let exchange = slots.and_then(|slots| {
            Some(Exchange { slots, buffers: [shapes[0].input?, shapes[0].output?], hash: hasher.finish() })
        });
        let describe = || recording::describe(&shapes, &plan.kernel, &loaded[0], self.rank(), self.ranks());
        let recording = self.programs.recording.clone().map(|recording| (recording, describe()));
        let program = Arc::new(Program { loaded, terms, exchange, recording, _windows: plan.kernel.buffers });
        self.programs.recording.iter().for_each(|recording| recording.register(&program));
        if self.programs.by_shape.len() >= MAX_PROGRAMS {
            let forgotten = std::mem::take(&mut self.programs.by_shape).into_values();
            if let Some(caller) = &mut self.caller {
                caller.forgotten.extend(forgotten);
            }
        }
        self.programs.by_shape.insert(shapes, program.clone());
        Ok(program)
    }

    /// Loading waits for all of the process's kernels on the GPU. So where ranks share those, none may be ahead.
    fn load_kernel_together(
        &mut self,
        protocol: Protocol,
        reductions: Vec<Reduction>,
        setup: LaunchConfig,
    ) -> Result<()> {
        let is_new = self.programs.kernels.insert((protocol, reductions.clone()));
        if let Some(gpu) = self.device().gpu().filter(|_| is_new && self.links.has_shared_context()) {
            self.job.all_ok(Ok(()))?;
            self.job.all_ok(load_kernel(gpu, protocol, &reductions, false, setup))?;
        }
        Ok(())
    }

    fn connect_pairs(&mut self, needed: &BTreeMap<Link, bool>, wire: Wire) -> Result<()> {
        let new = BTreeSet::from_iter(
            needed.keys().map(|link| link.peer).filter(|&peer| self.programs.transfer_peers.insert(peer)),
        );
        if !new.is_empty() {
            self.connect(&[RelocatablePlan::links_with(&new, self)?], wire, Usage::Transfers)?;
        }
        Ok(())
    }

    /// The ends of each context's `links`. For the new ones, it trades offers with their peers.
    fn connect(
        &mut self,
        links: &[BTreeMap<Link, bool>],
        wire: Wire,
        usage: Usage,
    ) -> Result<Vec<HashMap<Link, Arc<End>>>> {
        let each = self.contexts.iter_mut().zip(links);
        let offered =
            each.map(|(context, links)| context.connections.offer(links, &BTreeMap::new(), wire, usage));
        let offered = offered.collect::<Result<Vec<_>>>()?;
        // Rank 0 answers for the switch.
        let mut by_peer: BTreeMap<u32, Vec<&(EndId, Offer)>> = BTreeMap::new();
        for offer in offered.iter().flat_map(|offered| &offered.offers) {
            by_peer.entry(offer.0.peer % self.ranks()).or_default().push(offer);
        }
        by_peer.iter().try_for_each(|(&peer, offers)| self.job.send(peer, usage as u8, offers))?;
        let theirs = by_peer.keys().map(|&peer| self.job.receive::<Vec<(EndId, Offer)>>(peer, usage as u8));
        let theirs = theirs.collect::<Result<Vec<_>>>()?.into_iter().flatten().collect();
        let accept = |(context, offered): (&mut RankContext, &Offered)| {
            let ends = context.connections.accept(offered, &theirs)?;
            context.connections.keep(offered, &ends);
            Ok(ends)
        };
        let ends = self.contexts.iter_mut().zip(&offered).map(accept).collect::<Result<_>>()?;
        // A proxy refuses messages for a connection that it has not yet been given.
        by_peer.keys().try_for_each(|&peer| self.job.send(peer, usage as u8, &()))?;
        by_peer.keys().try_for_each(|&peer| self.job.receive(peer, usage as u8))?;
        Ok(ends)
    }
}
