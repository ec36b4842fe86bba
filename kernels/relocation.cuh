// The addresses of a relocatable program's buffers: this rank's from the launch, and its peers' from their blocks.
#pragma once
#include "lane.cuh"

#ifdef RELOCATABLE
constexpr bool IS_RELOCATABLE = true;
#else
constexpr bool IS_RELOCATABLE = false;
#endif

__shared__ u64 launch_addresses[LAUNCH_ADDRESSES];
// Whether any of them is off a pack's boundary, so that every move is ragged.
__shared__ u32 is_unaligned;

// Thread `r` gives this rank's buffers to the same block of rank `r`, and waits for that one's. Returns false after
// an abort. The words of a rank with another call never match, so its buffers are never touched.
DEVICE bool exchange_addresses(const Arguments& arguments, const Relocation& relocation, bool is_dead, u64 (&theirs)[2]) {
  constexpr u64 ADDRESS_MASK = (1ull << EXCHANGE_TAG_SHIFT) - 1;
  const u32 peer = thread_in_warp(), rank = relocation.rank;
  const auto slot = [&](u32 to, u32 from) {
    return relocation.addresses[FIRST_PEER_ADDRESS + 2 * to] + (blockIdx.x * MAX_EXCHANGING_RANKS + from) * EXCHANGE_SLOT_BYTES;
  };
  // A rank's slot for itself holds the tag of its last exchange.
  const u64 tag = (load_relaxed(slot(rank, rank)) | ADDRESS_MASK) + 1;
  const u64 words[3] = {tag | relocation.shape, tag | relocation.addresses[1], tag | relocation.addresses[2]};
  if (__any_sync((1u << relocation.exchanging_ranks) - 1, is_dead)) return false;
  __syncwarp((1u << relocation.exchanging_ranks) - 1);
#pragma unroll
  for (int i = 0; i < 3; i++) store_relaxed(slot(peer, rank) + 8 * i, words[i]);
  for (u32 polls = 1;; polls++) {
    const u64 shape = load_relaxed(slot(rank, peer));
#pragma unroll
    for (int i = 0; i < 2; i++) theirs[i] = load_relaxed(slot(rank, peer) + 8 + 8 * i) ^ tag;
    if (shape == words[0] && (theirs[0] | theirs[1]) <= ADDRESS_MASK) return true;
    if (polls % POLLS_PER_ABORT_CHECK == 0 && load_relaxed(arguments.abort_address) != 0) break;
  }
  // The code of `Awaited::Data` from the peer.
  store_relaxed(arguments.status_address + 8 * (1 + 2 * peer), 1ull << 56 | peer);
  store_relaxed(arguments.dead_address, 1);
  return false;
}

// One warp runs each of these.
DEVICE void take_own_addresses(const Relocation& relocation) {
  for (u32 i = thread_in_warp(); i < relocation.count; i += WARP) launch_addresses[i] = relocation.addresses[i];
  if (thread_in_warp() == 0) is_unaligned = relocation.is_unaligned;
}

// Returns false after an abort.
DEVICE bool take_peers_addresses(const Arguments& arguments, const Relocation& relocation, bool is_dead) {
  u64 theirs[2] = {};
  if (thread_in_warp() >= relocation.exchanging_ranks) return !is_dead;
  const bool is_alive = exchange_addresses(arguments, relocation, is_dead, theirs);
  for (int i = 0; i < 2; i++) launch_addresses[FIRST_PEER_ADDRESS + 2 * thread_in_warp() + i] = theirs[i];
  if ((theirs[0] | theirs[1]) % sizeof(Pack) != 0) is_unaligned = 1;
  return is_alive;
}
