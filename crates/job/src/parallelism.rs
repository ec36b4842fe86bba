//! Which kind of parallelism some groups look like: by their description, or else by their calls.

use collbench_core::collective::Collective;
use serde::Serialize;

use crate::{GroupCalls, GroupShape};

/// Smaller calls carry losses, norms and flags, in every kind of group.
pub const BULK_BYTES: u64 = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Parallelism {
    Tensor,
    Data,
    Pipeline,
    Expert,
}

pub fn guess(shape: &GroupShape, world: u32, steps: Option<u32>) -> Option<Parallelism> {
    shape.description.as_deref().and_then(by_description).or_else(|| by_calls(shape, world, steps))
}

/// Megatron's, DeepSpeed's and device meshes' names. One that joins two kinds, such as `TENSOR_AND_DATA`, says nothing.
pub fn by_description(description: &str) -> Option<Parallelism> {
    let description = description.to_lowercase();
    let words = Vec::from_iter(description.split(|each: char| !each.is_ascii_alphabetic()));
    let has = |names: &[&str]| names.iter().any(|name| words.contains(name));
    let kinds = [
        (Parallelism::Data, has(&["data", "dp", "ddp", "fsdp", "hsdp"])),
        (Parallelism::Tensor, has(&["tensor", "tp"])),
        (Parallelism::Pipeline, has(&["pipeline", "pipe", "pp", "embedding"])),
    ];
    match Vec::from_iter(kinds.into_iter().filter(|(_, is_named)| *is_named))[..] {
        _ if has(&["and"]) => None,
        [] => has(&["expert", "ep"]).then_some(Parallelism::Expert),
        [(kind, _)] => Some(kind),
        _ => None,
    }
}

fn by_calls(shape: &GroupShape, world: u32, steps: Option<u32>) -> Option<Parallelism> {
    use Collective::*;
    // A batch of sends often has no size. Broadcasts only hand out the first weights.
    let bytes = |calls: &GroupCalls| calls.bytes.or((calls.collective == SendRecv).then_some(BULK_BYTES));
    let bulk =
        shape.calls.iter().filter(|calls| bytes(calls) >= Some(BULK_BYTES) && !calls.collective.has_root());
    let most = bulk.max_by_key(|calls| bytes(calls).unwrap_or_default().saturating_mul(calls.calls))?;
    // Gradients travel beside computation, in a few buckets. Activations hold up the next layer, every time.
    let holds_up_layers =
        most.exposed_us.zip(most.total_us).zip(steps).map(|((exposed_us, total_us), steps)| {
            exposed_us > 0.9 * total_us && most.calls >= 4 * u64::from(steps)
        });
    let is_innermost = shape.ranks < world && shape.stride == Some(1);
    match (most.collective, holds_up_layers) {
        (SendRecv, _) => Some(Parallelism::Pipeline),
        (AllToAll | AllToAllV, _) => Some(Parallelism::Expert),
        (AllReduce, Some(true)) if shape.stride == Some(1) => Some(Parallelism::Tensor),
        (_, Some(true)) | (AllReduce, None) if is_innermost => Some(Parallelism::Tensor),
        // Sharded weights and sharded sequences look the same.
        (_, None) if is_innermost => None,
        // Without their members, groups may be innermost, or of two kinds.
        _ if shape.ranks < world && shape.stride.is_none() => None,
        _ => Some(Parallelism::Data),
    }
}
