//! From every rank's request to this rank's schedule: matching, selection, and sharing out the channels.

mod relocatable;

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::collective::{Algorithm, Collective, Placement, Protocol, ReduceOp};
use collbench_core::{Error, Result};
use collbench_schedule::algorithm::{Builder, Registered, Transfer, Transfers};
use collbench_schedule::flat::{Reduction, Wire};
use collbench_schedule::lower::{Address, CallAddresses, Link};
use collbench_schedule::msccl::MscclFile;
use collbench_schedule::{Schedule, Shape};
use collbench_topology::Channels;

use super::call::{Pairing, Signature};
use super::registered;
use super::request::{BufferRange, CheckedCall, GroupRequest, check_apart};
use super::select::{CallTotals, Selection, Selector};
use super::{Choice, Communicator, Options};
use crate::device::{Access, Memory};
use crate::transport::MessageBuffers;
pub use relocatable::RelocatablePlan;

pub struct KernelPlan {
    /// The name of what runs.
    pub algorithm: String,
    pub wire: Wire,
    pub threads: Option<u32>,
    pub note: Option<String>,
    /// This rank's, and then the switch's if this rank runs one.
    pub parts: Vec<RankPlan>,
    /// The users' memory that the parts address, this rank's and its peers'.
    pub buffers: Vec<Arc<Memory>>,
    /// What each of this rank's calls may do to its input.
    pub input_access: Vec<Access>,
    pub uses_switch: bool,
}

pub struct RankPlan {
    pub schedule: Schedule,
    pub calls: Vec<CallAddresses>,
    /// Where the messages of each link that carries zero-copy transfers lie.
    pub zero_copy_transfers: BTreeMap<Link, Arc<MessageBuffers>>,
}

/// One of this rank's calls, with its counterpart on each rank that has one.
struct Matched<'a> {
    index: usize,
    own: &'a CheckedCall,
    by_rank: Vec<Option<&'a CheckedCall>>,
}

/// How a group is to run.
struct Way<'a> {
    file: Option<&'a MscclFile>,
    selection: Selection,
    may_zero_copy: bool,
    /// The most channels of one transfer between a pair, if that is not all.
    transfer_channels: Option<u32>,
}

/// Calls that have the same lanes, and so can follow each other on a channel. Point-to-point calls are all
/// of the kind `(Direct, SendRecv)`.
type CallKind = (Algorithm, Collective);

impl KernelPlan {
    pub fn new(requests: &[GroupRequest], options: &Options, communicator: &Communicator) -> Result<Self> {
        let (rank, ranks) = (communicator.rank(), communicator.ranks());
        let calls = match_calls(requests, rank)?;
        let (selector, all_calls) =
            (&communicator.selector, requests.iter().map(|request| request.calls.len()).sum::<usize>());
        let file = match &options.algorithm {
            Choice::Msccl(file) => Some(file),
            Choice::Auto(files) if all_calls == ranks as usize => {
                choose_file(files, options, selector, &calls)
            }
            _ => None,
        };
        check_apart(requests, rank, &input_access(&calls, file))?;
        let is_unseen = communicator.runtime.guard.as_ref().is_some_and(|guard| !guard.sees_peers);
        let may_zero_copy = options.zero_copy && communicator.links.allows_zero_copy() && !is_unseen;
        let selection = match file {
            Some(file) => Selection::of_file(file, options),
            None => selector
                .select(&call_totals(requests.iter().map(|it| &it.calls[..]), may_zero_copy), options)?,
        };
        let way = Way { file, transfer_channels: None, may_zero_copy, selection };
        let mut buffers = Vec::new();
        let plan = Self::of(&calls, way, options, communicator, |scheduler, call| {
            scheduler.addresses(call, &mut buffers)
        });
        let mut plan = Self { buffers, ..plan? };
        let own = &mut plan.parts[0];
        own.zero_copy_transfers =
            registered::places(&own.schedule, &requests[rank as usize].calls, communicator.device())?;
        Ok(plan)
    }

    /// A plan that keeps no buffers, and whose zero-copy transfers have no places.
    fn of(
        calls: &[Matched],
        Way { file, selection, may_zero_copy, transfer_channels }: Way,
        options: &Options,
        communicator: &Communicator,
        mut addresses: impl FnMut(&Scheduler, &Matched) -> Result<CallAddresses>,
    ) -> Result<Self> {
        let (rank, ranks, nodes) =
            (communicator.rank(), communicator.ranks(), communicator.wiring.nodes().len() as u32);
        let Selection { algorithms, protocol, channels, threads, notes } = selection;
        if let Some(hazard) = communicator.links.ll128_hazard().filter(|_| protocol == Protocol::Ll128) {
            return Err(Error::Unsupported(hazard));
        }
        let kinds = sort_into_kinds(calls, &algorithms);
        let uses_switch = kinds.keys().any(|(algorithm, _)| algorithm.uses_switch());
        let connections = match file {
            Some(file) => file.connections() * (channels / file.channels()).max(1),
            None if transfer_channels.is_some() => channels,
            None => kinds.keys().map(|(algorithm, _)| algorithm.fan_in(ranks)).max().unwrap_or(1) * channels,
        };
        let forms =
            kinds.iter().flat_map(|(&kind, calls)| calls.iter().map(move |call| (kind, call.placement())));
        let (registered, network_note) =
            registered::choose(communicator, options, protocol, file.is_some(), forms);
        let slot_bytes = communicator.slot_bytes(protocol, connections.into(), registered.is_some());
        let wire =
            Wire { protocol, slot_bytes, flag_mask: (1 << communicator.config.hooks().ll_flag_bits) - 1 };

        let zero_copy = may_zero_copy && (file.is_none() || nodes == 1) && protocol == Protocol::Simple;
        let scheduler = Scheduler {
            communicator,
            wired: communicator.selector.channels(options),
            wire,
            channels,
            transfer_channels,
            zero_copy,
            registered,
        };
        let addresses = calls.iter().map(|call| addresses(&scheduler, call)).collect::<Result<Vec<_>>>()?;
        let schedule = match file {
            Some(file) => scheduler.of_file(file, calls)?,
            None => scheduler.of_kinds(&kinds, rank)?,
        };
        // What the schedule says of FIFOs would not hold for zero-copy transfers.
        let form = schedule.note.clone().filter(|_| registered.is_none());
        let notes = form.into_iter().chain(network_note).chain(notes);
        let note = notes.reduce(|first, next| format!("{first}; {next}"));
        let mut parts = Vec::new();
        if uses_switch && rank == 0 {
            let schedule = scheduler.of_kinds(&kinds, ranks)?;
            parts.push(RankPlan { schedule, calls: addresses.clone(), zero_copy_transfers: BTreeMap::new() });
        }
        parts.insert(0, RankPlan { schedule, calls: addresses, zero_copy_transfers: BTreeMap::new() });

        let mut names: Vec<&str> = kinds.keys().map(|(algorithm, _)| algorithm.name()).collect();
        names.dedup();
        let algorithm = file.map_or(names.join("+"), |file| format!("msccl:{}", file.name()));
        Ok(Self {
            algorithm,
            wire,
            threads,
            note,
            parts,
            buffers: Vec::new(),
            input_access: input_access(calls, file),
            uses_switch,
        })
    }
}

/// A file that runs in place may use the input as scratch, even on a rank that has no output.
fn input_access(calls: &[Matched], file: Option<&MscclFile>) -> Vec<Access> {
    let access = |call: &Matched| match (file, call.placement()) {
        (Some(_), Placement::In) => Access::Write,
        _ => Access::Read,
    };
    calls.iter().map(access).collect()
}

/// For each collective, the most that any rank asks of it.
fn call_totals<'a>(by_rank: impl IntoIterator<Item = &'a [CheckedCall]>, zero_copy: bool) -> Vec<CallTotals> {
    let mut most: BTreeMap<Collective, CallTotals> = BTreeMap::new();
    for calls in by_rank {
        let mut sums: BTreeMap<Collective, (u64, u32)> = BTreeMap::new();
        // A receive is some rank's send over again.
        for call in calls.iter().filter(|call| !matches!(call.pairing, Pairing::ReceiveFrom(_))) {
            let collective = call.signature.collective;
            let larger = call.spans().map(|span| span.bytes).max();
            let (bytes, calls) = sums.entry(collective).or_default();
            (*bytes, *calls) = (bytes.saturating_add(larger.unwrap_or(0)), *calls + 1);
            let totals =
                most.entry(collective).or_insert(CallTotals { zero_copy, ..CallTotals::empty(collective) });
            (totals.bytes, totals.calls) = (totals.bytes.max(*bytes), totals.calls.max(*calls));
            totals.in_place |= call.in_place;
        }
    }
    most.into_values().collect()
}

/// This rank's calls by kind. Even a rank without sends has the kind of the others', since those take channels.
fn sort_into_kinds<'a>(
    calls: &'a [Matched],
    algorithms: &BTreeMap<Collective, Algorithm>,
) -> BTreeMap<CallKind, Vec<&'a Matched<'a>>> {
    let pooled = |collective: Collective| {
        if collective.is_point_to_point() { Collective::SendRecv } else { collective }
    };
    let members =
        |kind| Vec::from_iter(calls.iter().filter(|call| pooled(call.own.signature.collective) == kind));
    let kind = |(&collective, &algorithm)| ((algorithm, pooled(collective)), members(pooled(collective)));
    algorithms.iter().map(kind).collect()
}

/// Pairs this rank's calls with the other ranks', and finds where they disagree.
fn match_calls(requests: &[GroupRequest], rank: u32) -> Result<Vec<Matched<'_>>> {
    let own = &requests[rank as usize];
    if let Some(other) = requests.iter().position(|request| request.options != own.options) {
        return Err(Error::Invalid(format!(
            "rank {rank} asks for {}, and rank {other} for {}",
            own.options, requests[other].options
        )));
    }
    // A call's counterpart is the one with the same place in the matching queue of the other rank.
    #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
    enum Queue {
        Collectives,
        To(u32),
        From(u32),
    }
    let queue_of = |call: &CheckedCall| match call.pairing {
        Pairing::SendTo(peer) => Queue::To(peer),
        Pairing::ReceiveFrom(peer) => Queue::From(peer),
        _ => Queue::Collectives,
    };
    let mut queues: BTreeMap<(u32, Queue), Vec<&CheckedCall>> = BTreeMap::new();
    for (request, other) in requests.iter().zip(0..) {
        request.calls.iter().for_each(|call| queues.entry((other, queue_of(call))).or_default().push(call));
    }
    let mut positions: BTreeMap<Queue, usize> = BTreeMap::new();
    let mut matched = Vec::new();
    for (index, call) in own.calls.iter().enumerate() {
        let queue = queue_of(call);
        let position = *positions.entry(queue).and_modify(|position| *position += 1).or_default();
        let (others, their_queue) = match queue {
            Queue::Collectives => (0..requests.len() as u32, queue),
            Queue::To(peer) => (peer..peer + 1, Queue::From(rank)),
            Queue::From(peer) => (peer..peer + 1, Queue::To(rank)),
        };
        let mut by_rank = vec![None; requests.len()];
        for other in others {
            let theirs = queues.get(&(other, their_queue)).and_then(|calls| calls.get(position).copied());
            let found = match (theirs, &call.pairing) {
                (None, _) => Some("nothing to match it".to_string()),
                (Some(theirs), _) if theirs.signature != call.signature => Some(theirs.signature.to_string()),
                (
                    Some(CheckedCall { pairing: Pairing::Counts { receives, .. }, .. }),
                    Pairing::Counts { sends, .. },
                ) => {
                    let (sent, expected) = (sends[other as usize], receives[rank as usize]);
                    (sent != expected).then(|| format!("a receive count of {expected} for the {sent} sent"))
                }
                _ => None,
            };
            if let Some(found) = found {
                return Err(Error::Invalid(format!(
                    "rank {rank}, call {index} is {}, and rank {other} has {found}",
                    call.signature
                )));
            }
            by_rank[other as usize] = theirs;
        }
        matched.push(Matched { index, own: call, by_rank });
    }
    Ok(matched)
}

/// The MSCCL file to run, if any. Like MSCCL, `auto` gives files only single calls.
fn choose_file<'a>(
    files: &'a [MscclFile],
    options: &Options,
    selector: &Selector,
    calls: &[Matched],
) -> Option<&'a MscclFile> {
    let [call] = calls else { return None };
    let (Signature { collective, dtype, op, root, .. }, ranks) =
        (call.own.signature, call.by_rank.len() as u32);
    let bytes = call.own.signature.block_bytes() * collective.most_blocks(ranks);
    let selects = |file: &&MscclFile| {
        call.placements()
            .all(|placement| file.selects(collective, ranks, placement, root, bytes, dtype.bytes(), op))
    };
    files
        .iter()
        .filter(|file| matches!(call.own.pairing, Pairing::None) && selector.admits(file, options))
        .find(selects)
}

struct Scheduler<'a> {
    communicator: &'a Communicator,
    wired: &'a Channels,
    wire: Wire,
    channels: u32,
    transfer_channels: Option<u32>,
    zero_copy: bool,
    registered: Option<Registered>,
}

impl Scheduler<'_> {
    fn shape(&self, call: &Matched, rank: u32, channels: u32) -> Shape {
        let signature = call.own.signature;
        Shape {
            collective: signature.collective,
            rank,
            ranks: self.communicator.ranks(),
            root: signature.root,
            block_bytes: signature.block_bytes(),
            element_bytes: signature.dtype.bytes(),
            placement: call.placement(),
            protocol: self.wire.protocol,
            channels,
            slot_bytes: self.wire.slot_bytes,
        }
    }

    fn of_file(&self, file: &MscclFile, calls: &[Matched]) -> Result<Schedule> {
        let mut schedule = Schedule::default();
        for call in calls {
            let refuse = |cause| Err(Error::Unsupported(format!("the MSCCL file {} {cause}", file.name())));
            if call.placements().min() != call.placements().max() {
                return refuse("cannot run in place on some ranks only");
            }
            if matches!(call.own.signature.op, Some(ReduceOp::Avg | ReduceOp::PreMulSum))
                && !file.supports_scaling()
            {
                return refuse("cannot scale its inputs");
            }
            schedule.append(
                file.schedule(&self.shape(call, self.communicator.rank(), self.channels), self.zero_copy)?
                    .for_call(call.index),
            );
        }
        Ok(schedule)
    }

    /// Each kind gets channels of its own, and its calls share those by size.
    fn of_kinds(&self, kinds: &BTreeMap<CallKind, Vec<&Matched>>, rank: u32) -> Result<Schedule> {
        let mut schedule = Schedule::default();
        let pool = (self.channels / kinds.len().max(1) as u32).max(1);
        for ((&(algorithm, collective), calls), position) in kinds.iter().zip(0..) {
            let builder = |shape, first_channel, scales| Builder {
                registered: self.registered.map(|terms| Registered { scales, ..terms }),
                channel_pool: position * pool..(position + 1) * pool,
                first_channel,
                ..Builder::new(shape, self.wired, self.zero_copy)
            };
            if let Some(first) = calls.first().filter(|_| collective == Collective::SendRecv) {
                let mut transfers = Transfers::default();
                calls.iter().for_each(|call| call.add_transfers(rank, &mut transfers));
                let shape = self.shape(first, rank, self.transfer_channels.unwrap_or(pool));
                schedule.append(builder(shape, 0, false).transfers(&transfers)?);
                continue;
            }
            let bytes = |call: &Matched| u128::from(call.own.signature.block_bytes());
            let total_bytes = calls.iter().map(|call| bytes(call)).sum::<u128>().max(1);
            let mut first_channel = 0;
            for call in calls {
                let share = (bytes(call) * u128::from(pool)).div_ceil(total_bytes).max(1) as u32;
                let own = builder(self.shape(call, rank, share), first_channel, call.own.scalar.is_some())
                    .build(algorithm)?;
                first_channel += own.channels;
                schedule.append(own.for_call(call.index));
            }
        }
        Ok(schedule)
    }

    /// The buffers that this rank may address, whose memory is added to `kept`.
    fn addresses(&self, call: &Matched, kept: &mut Vec<Arc<Memory>>) -> Result<CallAddresses> {
        let (rank, wiring) = (self.communicator.rank(), &self.communicator.wiring);
        let mut list = |span_of: fn(&CheckedCall) -> Option<BufferRange>| {
            let address = |(theirs, other): (&Option<&CheckedCall>, u32)| {
                let reachable =
                    other == rank || self.zero_copy && wiring.node_of(other) == wiring.node_of(rank);
                // A send to the rank itself has its own input and the matching receive's output.
                let span = span_of(call.own).filter(|_| other == rank).or(theirs.and_then(span_of));
                let Some(span) = span.filter(|_| reachable) else { return Ok(None) };
                let memory = Memory::import(span.handle, self.communicator.device())?;
                memory.check_holds(span.offset, span.bytes)?;
                let address = Address { base: 0, offset: memory.address() + span.offset };
                kept.push(memory);
                Ok(Some(address))
            };
            call.by_rank.iter().zip(0..).map(address).collect::<Result<Vec<_>>>()
        };
        let Signature { dtype, op, .. } = call.own.signature;
        Ok(CallAddresses {
            inputs: list(|call| call.input)?,
            outputs: list(|call| call.output)?,
            scalars: call.by_rank.iter().filter_map(|&theirs| theirs?.scalar).collect(),
            reduction: op.map(|op| Reduction { dtype, op }),
        })
    }
}

impl Matched<'_> {
    /// The placement on each rank that has both buffers.
    fn placements(&self) -> impl Iterator<Item = Placement> {
        let both = self.by_rank.iter().flatten().filter(|call| call.input.is_some() && call.output.is_some());
        both.map(|call| if call.in_place { Placement::In } else { Placement::Out })
    }

    /// In place if it is so on any rank.
    fn placement(&self) -> Placement {
        self.placements().max().unwrap_or(Placement::Out)
    }

    fn add_transfers(&self, rank: u32, transfers: &mut Transfers) {
        let Signature { collective, dtype, root, .. } = self.own.signature;
        let block = self.own.signature.block_bytes();
        // The offset in the input, the offset in the output and the length of what `from` gives `to`.
        let between =
            |from: u32, to: u32| match (collective, self.by_rank[from as usize], self.by_rank[to as usize]) {
                (Collective::Gather, ..) => (to == root).then_some((0, u64::from(from) * block, block)),
                (Collective::Scatter, ..) => (from == root).then_some((u64::from(to) * block, 0, block)),
                (
                    _,
                    Some(CheckedCall { pairing: Pairing::Counts { sends, .. }, .. }),
                    Some(CheckedCall { pairing: Pairing::Counts { receives, .. }, .. }),
                ) => {
                    let before = |counts: &[u64], peer: u32| {
                        counts[..peer as usize].iter().sum::<u64>() * dtype.bytes()
                    };
                    let count = if from == rank { sends[to as usize] } else { receives[from as usize] };
                    Some((before(sends, to), before(receives, from), count * dtype.bytes()))
                }
                _ => match self.own.pairing {
                    Pairing::SendTo(peer) if (from, to) == (rank, peer) => Some((0, 0, block)),
                    Pairing::ReceiveFrom(peer) if (from, to) == (peer, rank) && peer != rank => {
                        Some((0, 0, block))
                    }
                    _ => None,
                },
            };
        for peer in 0..self.by_rank.len() as u32 {
            let transfer = |(input_offset, output_offset, bytes)| Transfer {
                peer,
                call: self.index,
                input_offset,
                output_offset,
                bytes,
            };
            transfers.sends.extend(between(rank, peer).map(transfer));
            transfers.receives.extend(between(peer, rank).filter(|_| peer != rank).map(transfer));
        }
    }
}
