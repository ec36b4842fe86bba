//! Plans a launch from this rank's calls alone, for buffers that each launch names anew.
//!
//! The peers' calls are taken to be the same. Every choice follows from what they would then share.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::Result;
use collbench_core::collective::{Algorithm, Collective, DataType, Protocol, ReduceOp};
use collbench_schedule::Loop;
use collbench_schedule::flat::Reduction;
use collbench_schedule::lower::{Address, CallAddresses, Link};

use super::{KernelPlan, Matched, Scheduler, Way, call_totals, choose_file};
use crate::communicator::call::{Pairing, Signature};
use crate::communicator::launches::CallShape;
use crate::communicator::request::CheckedCall;
use crate::communicator::select::Selection;
use crate::communicator::{Communicator, Options};
use crate::executor::relocation::FIRST_PEER_ADDRESS;
use crate::transport::Usage;

/// A rank's channels are shared out among this many peers, so that transfers with them run at once.
const PEERS_AT_ONCE: u32 = 4;
/// Beyond this many ranks, a pair gets few channels, because each is a FIFO at both ends.
const MAX_WIDE_RANKS: u32 = 16;
const NARROW_CHANNELS: u32 = 2;

pub struct RelocatablePlan {
    pub kernel: KernelPlan,
    pub usage: Usage,
    /// Whether it works on the peers' buffers, whose addresses each launch must exchange.
    pub exchanges_addresses: bool,
    /// The name and the checksum of the MSCCL file that it runs.
    pub file: Option<(String, u32)>,
}

impl RelocatablePlan {
    /// `calls` are all collectives or all transfers between pairs. `shapes` has their buffers.
    pub fn new(
        calls: &[CheckedCall],
        shapes: &[CallShape],
        may_exchange: bool,
        communicator: &Communicator,
    ) -> Result<Self> {
        let (rank, ranks, options) = (communicator.rank(), communicator.ranks(), Options::default());
        let (matched, is_in_windows) = (as_on_all_ranks(calls, ranks), shapes[0].places.is_some());
        let (way, usage) = match calls[0].signature.collective.is_point_to_point() {
            true => (way_of_transfers(communicator), Usage::Transfers),
            false if is_in_windows => (way_in_windows(calls, &matched, communicator)?, Usage::Collectives),
            false => (way_of_collectives(calls, &matched, may_exchange, communicator)?, Usage::Collectives),
        };
        let (exchanges_addresses, file) =
            (way.may_zero_copy && !is_in_windows, way.file.map(|it| (it.name().into(), it.checksum())));
        // A peer's call may be in place although this one is not.
        let in_place =
            Vec::from_iter(exchanges_addresses.then(|| CheckedCall { in_place: true, ..calls[0].clone() }));
        let matched = if exchanges_addresses { as_on_all_ranks(&in_place, ranks) } else { matched };
        let addresses = |_: &Scheduler, call: &Matched| {
            let CallShape { signature: Signature { dtype, op, .. }, input, output, scalar, .. } =
                shapes[call.index];
            let list = |own: Option<Address>, entry: usize| {
                let exchanged = |other| Address { base: (entry + 2 * other as usize) as u8, offset: 0 };
                let of = |other| {
                    if exchanges_addresses { Some(exchanged(other)) } else { own.filter(|_| other == rank) }
                };
                (0..ranks).map(of).collect()
            };
            let in_windows = |side| communicator.windows.addresses(&shapes[call.index], side);
            Ok(CallAddresses {
                inputs: in_windows(0).unwrap_or_else(|| list(input, FIRST_PEER_ADDRESS)),
                outputs: in_windows(1).unwrap_or_else(|| list(output, FIRST_PEER_ADDRESS + 1)),
                scalars: scalar.map_or(Vec::new(), |scalar| vec![scalar; ranks as usize]),
                reduction: op.map(|op| Reduction { dtype, op }),
            })
        };
        let mut kernel = KernelPlan::of(&matched, way, &options, communicator, addresses)?;
        // A peer's addresses say that it has begun, which is all that a first handshake is for.
        for lane in kernel.parts[0].schedule.lanes.iter_mut().filter(|_| exchanges_addresses) {
            let is_handshake = |first: &Loop| first.steps.iter().all(|step| step.moves.is_empty());
            lane.loops.drain(..usize::from(lane.loops.first().is_some_and(is_handshake)));
        }
        let kernel = KernelPlan { buffers: communicator.windows.memory(shapes), ..kernel };
        Ok(Self { kernel, usage, exchanges_addresses, file })
    }

    /// Every link that transfers with `peers` could use. A pair makes all of its connections at once, so that it
    /// does not matter how each side groups its calls.
    pub fn links_with(peers: &BTreeSet<u32>, communicator: &Communicator) -> Result<BTreeMap<Link, bool>> {
        let signature = Signature {
            collective: Collective::SendRecv,
            count: 1 << 30,
            dtype: DataType::U8,
            op: None,
            root: 0,
        };
        let call = |pairing| CheckedCall {
            signature,
            pairing,
            input: None,
            output: None,
            in_place: false,
            scalar: None,
        };
        let calls = Vec::from_iter(
            peers.iter().flat_map(|&peer| [Pairing::SendTo(peer), Pairing::ReceiveFrom(peer)].map(call)),
        );
        let (matched, way) = (as_on_all_ranks(&calls, communicator.ranks()), way_of_transfers(communicator));
        let plan = KernelPlan::of(&matched, way, &Options::default(), communicator, |_, _| {
            Ok(CallAddresses::default())
        });
        Ok(plan?.parts[0].schedule.links())
    }
}

fn as_on_all_ranks(calls: &[CheckedCall], ranks: u32) -> Vec<Matched<'_>> {
    calls
        .iter()
        .enumerate()
        .map(|(index, own)| Matched { index, own, by_rank: vec![Some(own); ranks as usize] })
        .collect()
}

/// Neither end knows the rest of the other's group, so nothing may depend on sizes.
fn way_of_transfers(communicator: &Communicator) -> Way<'static> {
    let (ranks, channels) = (communicator.ranks(), communicator.outline().channels);
    let selection = Selection {
        algorithms: [(Collective::SendRecv, Algorithm::Direct)].into(),
        protocol: Protocol::Simple,
        channels,
        threads: None,
        notes: Vec::new(),
    };
    let each = if ranks <= MAX_WIDE_RANKS { channels / (ranks - 1).clamp(1, PEERS_AT_ONCE) } else { 0 };
    let transfer_channels = Some(each.max(NARROW_CHANNELS).min(channels));
    Way { file: None, selection, may_zero_copy: false, transfer_channels }
}

fn way_in_windows<'a>(
    calls: &[CheckedCall],
    matched: &[Matched],
    communicator: &'a Communicator,
) -> Result<Way<'a>> {
    let (selector, options) = (&communicator.selector, Options::default());
    let file = choose_file(&communicator.config.msccl_files, &options, selector, matched);
    let selection = match file {
        Some(file) => Selection::of_file(file, &options),
        None => selector.select(&call_totals([calls], true), &options)?,
    };
    Ok(Way { file, selection, may_zero_copy: true, transfer_channels: None })
}

fn way_of_collectives<'a>(
    calls: &[CheckedCall],
    matched: &[Matched],
    may_exchange: bool,
    communicator: &'a Communicator,
) -> Result<Way<'a>> {
    let (selector, options, signature) = (&communicator.selector, Options::default(), calls[0].signature);
    let way =
        |file, selection, may_zero_copy| Ok(Way { file, selection, may_zero_copy, transfer_channels: None });
    // Only a root knows whether its call is in place.
    let file = choose_file(&communicator.config.msccl_files, &options, selector, matched);
    if let Some(file) = file.filter(|_| !signature.collective.has_root()) {
        return way(Some(file), Selection::of_file(file, &options), false);
    }
    let select = |zero_copy| {
        let mut totals = call_totals([calls], zero_copy);
        totals.iter_mut().for_each(|totals| totals.in_place = true);
        selector.select(&totals, &options)
    };
    // An all-to-all that is in place on a peer would need FIFOs, and the peers' scalars are unknown.
    let can_exchange = calls.len() == 1
        && signature.count > 0
        && matches!(
            signature.collective,
            Collective::AllReduce | Collective::AllGather | Collective::ReduceScatter
        )
        && signature.op != Some(ReduceOp::PreMulSum);
    if may_exchange && can_exchange {
        let selection = select(true)?;
        if (selection.algorithms[&signature.collective], selection.protocol)
            == (Algorithm::Direct, Protocol::Simple)
        {
            return way(None, selection, true);
        }
    }
    way(None, select(false)?, false)
}
