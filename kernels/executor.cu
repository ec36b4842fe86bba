// Runs one rank's flat program. A block holds one or more lanes, and a lane is a prefetch warp, a signal warp and
// workers.
//
// The host defines PROTOCOL, REDUCTIONS and TRACED for each variant, and RELOCATABLE for some.
#include "signal.cuh"
#include "protocol.cuh"
#include "prefetch.cuh"
#include "worker.cuh"

extern __shared__ Word shared_words[];

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) execute(
#ifdef RELOCATABLE
    const __grid_constant__ Arguments arguments, const __grid_constant__ Relocation relocation) {
#else
    const __grid_constant__ Arguments arguments) {
#endif
  const char* image = (const char*)arguments.image_address + (u64)blockIdx.x * arguments.block_stride;
  // Taking a value from the warp's first thread keeps it in a register, and says that branches on it are uniform.
  const u32 shared = __shfl_sync(ALL_THREADS, (u32)__cvta_generic_to_shared(shared_words), 0);
  const u32 warp = __shfl_sync(ALL_THREADS, threadIdx.x / WARP, 0);
  for (u32 offset = threadIdx.x * 16; offset < arguments.staged_bytes; offset += blockDim.x * 16) {
    stage_pack(shared + offset, image + offset);
  }
  const u32 queues = shared + arguments.staged_bytes;
  for (u32 entry = warp; entry < arguments.lanes_per_block * QUEUE_DEPTH; entry += blockDim.x / WARP) {
    if (thread_in_warp() == 0) in_shared<Entry>(queues + entry * arguments.entry_bytes)->resolved.init(1);
  }
  if (threadIdx.x == 0) stopped = 0;
#ifdef RELOCATABLE
  if (warp == 1) take_own_addresses(relocation);
#endif
  wait_for_staging();
  __syncthreads();

  const volatile u8& slot = in_shared<BlockHead>(shared)->lane_of_warp[warp];
  if (slot >= arguments.lanes_per_block) return;
  const auto lane_at = [&](u32 at) {
    const u32 head = shared + sizeof(BlockHead) + at * sizeof(LaneHead);
    return Lane{arguments, shared, head, queues + at * QUEUE_DEPTH * arguments.entry_bytes};
  };
  const auto role_in = [&](const Lane& lane) { return __shfl_sync(ALL_THREADS, warp - lane.head().first_warp, 0); };
  const Lane early_lane = lane_at(slot);
  const u32 early_role = role_in(early_lane);
  if (early_role == 2) early_lane.init_barriers(PROTOCOL::RESOLVES_EARLY);

  // All of the above overlaps the kernel before. What that one may have written is read by different warps at once.
  wait_for_earlier_kernels();
  // Only now, so that no more than two kernels of a stream are ever resident.
  if (arguments.hands_over) hand_over();
  if ((TRACED || SLOWED) && threadIdx.x == 2 * WARP) start_ns = clock_ns();
  bool is_dead = false;
  if (early_role == 0) early_lane.open_ports();
  if (warp == 1) {
    is_dead = load_relaxed(arguments.dead_address) != 0;
#ifdef RELOCATABLE
    if (relocation.exchanging_ranks != 0) is_dead = !take_peers_addresses(arguments, relocation, is_dead);
#endif
  }
  if (__syncthreads_or(is_dead)) return;

  // Worked out afresh: kept across the barrier, they make LL128's traced workers spill.
  const Lane lane = lane_at(slot);
  const u32 role = role_in(lane);
  if (role == 0) {
    const PrefetchWarp<PROTOCOL> prefetch_warp = {lane, lane.counts(), lane.posted(), thread_in_warp()};
    if (lane.head().items_staged) prefetch_warp.run(in_shared<Item>(shared + lane.head().items_offset));
    else prefetch_warp.run((const Item*)(image + lane.head().items_offset));
  } else if (role == 1) {
    lane.advance_ports();
    SignalWarp<PROTOCOL>{lane, thread_in_warp()}.run();
  } else {
    Worker<PROTOCOL>{lane, lane.head().workers, role - 2, 0, {}}.run<REDUCTIONS>();
  }
}
