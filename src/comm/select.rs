//! The rule behind `auto`: a few thresholds on size, which all ranks apply to the same figures.

use crate::collective::{Algorithm, Backend, Collective, Protocol};

/// Up to this size, a GPU gains more from LL's missing fences than it loses to the flags.
const MAX_LL_BYTES: u64 = 256 << 10;
/// Up to this size, fewer hops matter more than a ring's even load on the links.
const MAX_FEW_HOPS_BYTES: u64 = 256 << 10;
/// All-pairs connections grow with the square of this.
const MAX_DIRECT_RANKS: u32 = 16;
const GPU_CHANNELS: u32 = 16;

/// `bytes` is the larger buffer.
pub fn algorithm(collective: Collective, bytes: u64, ranks: u32, nodes: u32) -> Algorithm {
    let serves = |algorithm: &Algorithm| algorithm.refusal(collective, None, nodes).is_none();
    let all_pairs = (nodes == 1 && ranks <= MAX_DIRECT_RANKS).then_some(Algorithm::Direct);
    let few_hops = [Algorithm::Tree, Algorithm::Pat].into_iter().filter(|_| bytes <= MAX_FEW_HOPS_BYTES);
    all_pairs.into_iter().chain(few_hops).chain([Algorithm::Ring]).find(serves).unwrap_or(Algorithm::Direct)
}

/// The host needs no fence, so flags gain it nothing.
pub fn protocol(backend: Backend, bytes: u64, uses_switch: bool) -> Protocol {
    if backend == Backend::Cuda && bytes <= MAX_LL_BYTES && !uses_switch {
        Protocol::Ll
    } else {
        Protocol::Simple
    }
}

/// `blocks` is the most that a rank may have on its GPU. On the host, a rank's lanes share one thread.
pub fn channels(blocks: Option<u32>) -> u32 {
    blocks.map_or(1, |blocks| blocks.clamp(1, GPU_CHANNELS))
}
