//! Cuts a group of calls into launches, and each launch into its shape and its addresses.

use std::collections::BTreeMap;
use std::sync::Arc;

use collbench_core::collective::Collective;
use collbench_core::{Error, Result};
use collbench_schedule::flat::LAUNCH_ADDRESSES;
use collbench_schedule::lower::Address;

use super::call::{Pairing, Signature};
use super::request::{CheckedCall, Few, place};
use super::windows::Place;
use crate::executor::Relocation;
use crate::job::Sequence;

/// Each may bring two addresses.
const MAX_LAUNCH_CALLS: usize = (LAUNCH_ADDRESSES - 1) / 2;

/// All that decides a call's part in a program.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct CallShape {
    pub signature: Signature,
    pub pairing: Pairing,
    pub input: Option<Address>,
    pub output: Option<Address>,
    pub scalar: Option<u64>,
    /// Where its input and its output lie, if it runs in windows.
    pub places: Option<[Place; 2]>,
}

impl CallShape {
    pub fn is_in_place(&self) -> bool {
        self.input.zip(self.output).is_some_and(|(input, output)| input.base == output.base)
    }
}

/// The positions of each launch's calls. Collectives come first, in their order, and then sends and receives.
pub fn split(calls: &[CheckedCall], rank: u32, ranks: u32) -> Result<Few<Few<usize>>> {
    let mut launches: Few<Few<usize>> = Few::new();
    // The k-th send and the k-th receive over each distance. All ranks take these in one order, so none waits in
    // one launch for what a peer has put into a later one.
    let mut transfers: BTreeMap<(u32, usize), [Option<usize>; 2]> = BTreeMap::new();
    let mut counts: BTreeMap<(u32, usize), usize> = BTreeMap::new();
    let stands_alone = |index: usize| calls[index].signature.collective.is_point_to_point();
    for (index, call) in calls.iter().enumerate() {
        let (distance, side) = match call.pairing {
            Pairing::SendTo(peer) => ((peer + ranks - rank) % ranks, 0),
            Pairing::ReceiveFrom(peer) => ((rank + ranks - peer) % ranks, 1),
            _ => {
                match launches.last_mut() {
                    Some(last)
                        if last.len() < MAX_LAUNCH_CALLS
                            && !stands_alone(last[0])
                            && !stands_alone(index) =>
                    {
                        last.push(index)
                    }
                    _ => launches.push([index].into()),
                }
                continue;
            }
        };
        let earlier = counts.entry((distance, side)).or_default();
        transfers.entry((distance, *earlier)).or_default()[side] = Some(index);
        *earlier += 1;
    }
    for (_, pair) in transfers.range(..(1, 0)) {
        let signatures = pair.map(|index| Some(calls[index?].signature));
        if let Some(&index) = pair.iter().flatten().next().filter(|_| signatures[0] != signatures[1]) {
            let cause =
                "a transfer of a rank to itself needs a send and a receive of the same count and type";
            return Err(Error::invalid(place(rank, index, calls[index].signature), cause));
        }
    }
    let pairs = Vec::from_iter(transfers.into_values());
    launches.extend(
        pairs.chunks(MAX_LAUNCH_CALLS).map(|pairs| pairs.iter().flatten().flatten().copied().collect()),
    );
    Ok(launches)
}

/// The shapes of one launch's calls, and the addresses that those refer to.
pub fn shapes<'a>(calls: impl Iterator<Item = &'a CheckedCall>, rank: u32) -> (Few<CallShape>, Relocation) {
    let (mut shapes, mut relocation) = (Few::<CallShape>::new(), Relocation::default());
    for call in calls {
        let [input, output] = [call.input, call.output].map(|span| Some(span?.address));
        // The buffers of an in-place call share an entry, so that the lowering sees where they overlap.
        let shared = input.min(output).filter(|_| call.in_place).map(|start| (relocation.push(start), start));
        let [input, output] = [input, output].map(|address| {
            let address = address?;
            let (base, start) = shared.unwrap_or_else(|| (relocation.push(address), address));
            Some(Address { base, offset: address - start })
        });
        // A send to the rank itself copies into the output of the receive that follows it.
        if let Some(send) = shapes.last_mut().filter(|_| call.pairing == Pairing::ReceiveFrom(rank)) {
            send.output = output;
        }
        let CheckedCall { signature, scalar, .. } = *call;
        shapes.push(CallShape {
            signature,
            pairing: call.pairing.clone(),
            input,
            output,
            scalar,
            places: None,
        });
    }
    (shapes, relocation)
}

/// The sequences in which a call takes a place, each with the number of elements that its peers must agree on.
pub fn sequences(signature: Signature, pairing: &Pairing, rank: u32, ranks: u32) -> Vec<(Sequence, u64)> {
    let Signature { collective, count, root, .. } = signature;
    let mut transfers = Vec::new();
    let mut with = |from: u32, to: u32, count: u64| {
        let is_own = from != to && from.max(to) < ranks && [from, to].contains(&rank);
        transfers.extend(is_own.then_some((Sequence::Transfers { from, to }, count)));
    };
    match pairing {
        &Pairing::SendTo(peer) => with(rank, peer, count),
        &Pairing::ReceiveFrom(peer) => with(peer, rank, count),
        Pairing::Counts { sends, receives } => {
            (0..).zip(sends.iter().zip(receives)).for_each(|(peer, (&sent, &received))| {
                with(rank, peer, sent);
                with(peer, rank, received);
            })
        }
        Pairing::None if collective == Collective::Gather => {
            (0..ranks).for_each(|from| with(from, root, count))
        }
        Pairing::None if collective == Collective::Scatter => (0..ranks).for_each(|to| with(root, to, count)),
        Pairing::None => {}
    }
    let of_all = (collective != Collective::SendRecv).then_some((Sequence::Collectives, count));
    of_all.into_iter().chain(transfers).collect()
}

/// What the peers' calls must match. `file` is the name and the checksum of an MSCCL file that runs them.
pub fn describe(
    shapes: &[CallShape],
    file: Option<&(String, u32)>,
    rank: u32,
    ranks: u32,
) -> Vec<(Sequence, Arc<str>)> {
    let file =
        file.map_or(String::new(), |(name, checksum)| format!(" by msccl:{name} (checksum {checksum:08x})"));
    let mut described = Vec::new();
    for shape in shapes {
        let places = shape.places.map_or(String::new(), |places| {
            let [input, output] =
                places.map(|Place { window, offset }| format!("byte {offset} of window {}", window.0));
            format!(" from {input} to {output}")
        });
        for (sequence, count) in sequences(shape.signature, &shape.pairing, rank, ranks) {
            let is_grouped = sequence == Sequence::Collectives && shapes.len() > 1;
            let group = if is_grouped { format!(" in a group of {}", shapes.len()) } else { String::new() };
            described.push((
                sequence,
                format!("{}{places}{file}{group}", Signature { count, ..shape.signature }).into(),
            ));
        }
    }
    described
}
