// Runs one rank's flat program. A block holds one or more lanes, and a lane is a scout, a poster and workers.
//
// The host defines PROTOCOL, REDUCTIONS and TRACED for each variant.
#include "poster.cuh"
#include "scout.cuh"
#include "worker.cuh"

template <class Protocol> constexpr bool FLAGS_WRAP = false;
template <> constexpr bool FLAGS_WRAP<Ll> = true;

extern "C" __global__ void __launch_bounds__(MAX_THREADS, 1) execute(const __grid_constant__ Arguments arguments) {
  const char* image = (const char*)arguments.image_address + (u64)blockIdx.x * arguments.block_stride;
  if (threadIdx.x == blockDim.x - 1) {
    if (TRACED) start_ns = clock_ns();
    stopped = load_relaxed(arguments.dead_address);
  }
  if (threadIdx.x < MAX_LANES_PER_BLOCK * QUEUE_DEPTH) queues[threadIdx.x / QUEUE_DEPTH].ready[threadIdx.x % QUEUE_DEPTH].init(1);
#pragma unroll 4
  for (u32 i = threadIdx.x; i < arguments.staged_bytes / 16; i += blockDim.x) {
    shared_at<uint4>(0)[i] = __ldg((const uint4*)image + i);
  }
  __syncthreads();

  // Taking the warp's number from its first thread tells the compiler that the branches below are uniform.
  const u32 warp = __shfl_sync(ALL_THREADS, threadIdx.x / WARP, 0);
  const u32 slot = shared_at<BlockHead>(0)->lane_of_warp[warp];
  if (slot >= MAX_LANES_PER_BLOCK || stopped) return;
  const Lane lane = {arguments, shared_at<LaneHead>(sizeof(BlockHead))[slot], queues[slot]};
  const u32 role = warp - lane.head.first_warp;
  if (role == 0) {
    const char* items = (lane.head.items_staged ? shared_at<char>(0) : image) + lane.head.items_offset;
    Scout{lane, shared_at<Counts>(lane.head.counts_offset), thread_in_warp()}.run((const Item*)items);
  } else if (role == 1) {
    Poster{lane, thread_in_warp()}.run<FLAGS_WRAP<PROTOCOL>>();
  } else {
    Worker<PROTOCOL>{lane, lane.head.workers, role - 2, 0, 0}.run<REDUCTIONS>();
  }
}
