//! Checks one rank's arguments, and puts them in the form in which the other ranks are told of them.

use std::collections::BTreeSet;

use collbench_core::collective::ReduceOp;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::call::{Call, Pairing, Signature};
use super::{Communicator, Options};
use crate::device::{Access, Buffer, Device, MemoryHandle, place_name};

const MAX_GROUP_CALLS: usize = 2048;

/// Most groups are one call, and running that takes nothing from the heap.
pub type Few<T> = SmallVec<[T; 1]>;

#[derive(Serialize, Deserialize)]
pub struct GroupRequest {
    pub options: String,
    pub calls: Vec<CheckedCall>,
}

/// A call whose arguments are sound.
#[derive(Clone, Serialize, Deserialize)]
pub struct CheckedCall {
    pub signature: Signature,
    pub pairing: Pairing,
    pub input: Option<BufferRange>,
    pub output: Option<BufferRange>,
    pub in_place: bool,
    /// The bits by which the input is multiplied, if the operation scales.
    pub scalar: Option<u64>,
}

/// The part of an allocation that a call uses.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct BufferRange {
    pub handle: MemoryHandle,
    pub offset: u64,
    pub bytes: u64,
    pub address: u64,
}

impl GroupRequest {
    pub fn new(calls: &[Call], options: &Options, communicator: &Communicator) -> Result<Self> {
        options.check().map_err(|cause| Error::invalid(format!("rank {}", communicator.rank()), cause))?;
        Ok(Self { options: options.describe(), calls: check_calls(calls, communicator)?.into_vec() })
    }

    /// The ranges that it reads and writes. `calls` are those that it was made from, and each uses its input as
    /// `input_access` says.
    pub fn buffers(&self, calls: &[Call], input_access: &[Access]) -> Result<Vec<(Buffer, Access)>> {
        let all = self.calls.iter().zip(calls).zip(input_access).flat_map(|((checked, call), &access)| {
            [(checked.input, &call.input, access), (checked.output, &call.output, Access::Write)]
        });
        let used = all.filter_map(|(span, buffer, access)| Some((span?, buffer.as_ref()?, access)));
        used.map(|(span, buffer, access)| Ok((buffer.slice(0, span.bytes)?, access))).collect()
    }
}

pub fn check_calls(calls: &[Call], communicator: &Communicator) -> Result<Few<CheckedCall>> {
    let (rank, ranks) = (communicator.rank(), communicator.ranks());
    if calls.len() > MAX_GROUP_CALLS {
        return Err(Error::Invalid(format!(
            "rank {rank}: a group of {} calls is over the limit of {MAX_GROUP_CALLS}",
            calls.len()
        )));
    }
    let check = |(index, call): (usize, &Call)| {
        check(call, rank, ranks, communicator.device())
            .map_err(|cause| Error::invalid(place(rank, index, call.signature), cause))
    };
    calls.iter().enumerate().map(check).collect()
}

/// Refuses a group in which a call writes memory that another of this rank's uses. Returns what each call writes.
pub fn check_own_apart(
    own: &[CheckedCall],
    rank: u32,
    input_access: &[Access],
) -> Result<Vec<(usize, BufferRange)>> {
    let mut written = Vec::new();
    for (index, (call, &access)) in own.iter().zip(input_access).enumerate() {
        let spans = call.output.into_iter().chain(call.input.filter(|_| access == Access::Write));
        written.extend(spans.map(|span| (index, span)));
    }
    for (index, call) in own.iter().enumerate() {
        let clashes = |&&(writer, span): &&(usize, BufferRange)| {
            writer != index && call.spans().any(|used| used.overlaps(span))
        };
        if let Some(&(writer, _)) = written.iter().find(clashes) {
            let cause = format!("it and call {writer} use the same memory, and one writes it");
            return Err(Error::invalid(place(rank, index, call.signature), cause));
        }
    }
    Ok(written)
}

/// Refuses a group in which a call of `rank` writes memory that another call uses, on any rank.
pub fn check_apart(requests: &[GroupRequest], rank: u32, input_access: &[Access]) -> Result<()> {
    let written = check_own_apart(&requests[rank as usize].calls, rank, input_access)?;
    // Other ranks may have other address spaces, so only ranges of one allocation can be compared.
    let handles = BTreeSet::from_iter(written.iter().map(|(_, span)| span.handle));
    let is_written = |used: BufferRange| {
        handles.contains(&used.handle)
            && written.iter().any(|&(_, span)| span.handle == used.handle && span.overlaps(used))
    };
    for (request, other) in requests.iter().zip(0..).filter(|&(_, other)| other != rank) {
        if request.calls.iter().flat_map(CheckedCall::spans).any(is_written) {
            return Err(Error::Invalid(format!("rank {rank} writes memory that rank {other} uses too")));
        }
    }
    Ok(())
}

impl CheckedCall {
    /// Its input and its output, where it has them.
    pub fn spans(&self) -> impl Iterator<Item = BufferRange> {
        self.input.into_iter().chain(self.output)
    }
}

impl BufferRange {
    fn overlaps(self, other: Self) -> bool {
        self.address.max(other.address) < (self.address + self.bytes).min(other.address + other.bytes)
    }
}

pub fn place(rank: u32, index: usize, signature: Signature) -> String {
    format!("rank {rank}, call {index} ({})", signature.collective)
}

fn check(call: &Call, rank: u32, ranks: u32, device: &Device) -> Result<CheckedCall, String> {
    let Signature { collective, count, dtype, op, root } = call.signature;
    let in_range = |what, value| {
        if value < ranks { Ok(()) } else { Err(format!("{what} {value} is outside 0 to {}", ranks - 1)) }
    };
    in_range("root", root)?;
    let (input_blocks, output_blocks) = collective.blocks(ranks);
    let (mut counts, mut used) = (
        [input_blocks, output_blocks].map(|blocks| count.checked_mul(blocks)),
        collective.buffers_used(rank == root),
    );
    match &call.pairing {
        Pairing::None => {}
        Pairing::SendTo(peer) | Pairing::ReceiveFrom(peer) => {
            in_range("peer", *peer)?;
            used = (call.input.is_some(), call.output.is_some());
        }
        Pairing::Counts { sends, receives }
            if sends.len() == ranks as usize && receives.len() == ranks as usize =>
        {
            counts = [sends, receives]
                .map(|each| each.iter().try_fold(0u64, |sum, &count| sum.checked_add(count)));
        }
        Pairing::Counts { .. } => {
            return Err(format!("it needs a send count and a receive count for each of {ranks} ranks"));
        }
    }
    let [input_bytes, output_bytes] = counts.map(|count| count?.checked_mul(dtype.bytes()));
    let (input_bytes, output_bytes) =
        input_bytes.zip(output_bytes).ok_or("its size in bytes overflows 64 bits")?;
    let input = used.0.then(|| span("input", call.input.as_ref(), input_bytes, device)).transpose()?;
    let output = used.1.then(|| span("output", call.output.as_ref(), output_bytes, device)).transpose()?;

    // Empty buffers cannot overlap, but they can still start at the same address.
    let is_empty = count == 0 && matches!(call.pairing, Pairing::None);
    let in_place =
        input.zip(output).is_some_and(|(a, b)| a.overlaps(b) || is_empty && a.address == b.address);
    if let Some((input, output)) = input.zip(output).filter(|_| in_place) {
        let (input_block, output_block) = collective.in_place_blocks(rank);
        let block_bytes = call.signature.block_bytes();
        let aligned =
            input.address + output_block * block_bytes == output.address + input_block * block_bytes;
        if !aligned || matches!(call.pairing, Pairing::Counts { .. }) {
            return Err("its input and output overlap, but not as an in-place call's do".into());
        }
    }
    let scalar = match (op, call.scalar) {
        (Some(ReduceOp::PreMulSum), None) => return Err("premulsum needs a scalar".into()),
        (Some(ReduceOp::PreMulSum), Some(scalar)) => Some(scalar),
        (_, Some(_)) => return Err("only premulsum takes a scalar".into()),
        (Some(ReduceOp::Avg), None) if !dtype.is_integer() => Some(1.0 / f64::from(ranks)),
        (_, None) => None,
    };
    let scalar = scalar.map(|scalar| dtype.repeated_bits(scalar));
    Ok(CheckedCall {
        signature: call.signature,
        pairing: call.pairing.clone(),
        input,
        output,
        in_place,
        scalar,
    })
}

fn span(what: &str, buffer: Option<&Buffer>, bytes: u64, device: &Device) -> Result<BufferRange, String> {
    let buffer = buffer.ok_or_else(|| format!("the root needs an {what}"))?;
    if buffer.ordinal() != device.ordinal() {
        return Err(format!("its {what} is on {}, and the rank on {device:?}", place_name(buffer.ordinal())));
    }
    if buffer.bytes() < bytes {
        return Err(format!("its {what} has {} bytes, and needs {bytes}", buffer.bytes()));
    }
    let (memory, offset) = buffer.memory();
    Ok(BufferRange { handle: memory.handle(), offset, bytes, address: buffer.address() })
}
