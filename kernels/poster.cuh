// The poster warp: it pays for the fence and moves the counters, while the workers go on to the next step.
#pragma once
#include "lane.cuh"

// The host's time-out counts from the last beat. Launches count too, so that short ones also beat.
constexpr u32 STEPS_PER_HEARTBEAT = 256;

struct Poster {
  const Lane& lane;
  const u32 thread;

  // LL's flags come round again. Each slot is zeroed once in every period, so that none is old enough to match.
  DEVICE void clean(const Word& post, bool due) const {
    for (u32 slots = __ballot_sync(ALL_THREADS, due); slots != 0; slots &= slots - 1) {
      u64 slot = __shfl_sync(ALL_THREADS, post.address(), __ffs(slots) - 1);
      for (u32 offset = thread * 16; offset < lane.arguments.slot_bytes; offset += WARP * 16) store_pack(slot + offset, {});
      fence_system();
      __syncwarp();
    }
  }

  DEVICE void record(u32 step) const {
    if (thread != 0 || step >= lane.head.traced_steps) return;
    Stamps stamps = lane.stamps(step);
    stamps.end = ticks();
    Stamps* trace = (Stamps*)lane.head.trace_address;
    trace[1 + step] = stamps;
    if (step == 0) *(u64*)trace = start_ns;
  }

  template <bool CLEANS> DEVICE void run() const {
    u32 launches = 0;
    for (u32 step = 0, steps = lane.head.steps; step < steps; step++) {
      const Word* entry = lane.entry(step);
      lane.wait(lane.queue.ready, step);
      if (step == 0) launches = shared_at<Counts>(lane.head.counts_offset)[OWN_PORT].base >> 32;
      const StepHead head = *(const StepHead*)entry;
      lane.wait(lane.queue.moved, step);
      if (head.fence == FENCE_SYSTEM) fence_system();
      else if (head.fence == FENCE_DEVICE) fence_gpu();
#pragma unroll 1
      for (u32 first = 0; first < head.posts; first += WARP) {
        bool mine = first + thread < head.posts;
        const Word post = entry[head.first_post + (mine ? first + thread : 0)];
        if (CLEANS) clean(post, mine && post.flagged() && (post.value & lane.arguments.flag_mask) < FIFO_SLOTS);
        if (mine && !post.flagged()) store_relaxed(post.address(), post.value);
      }
      if (TRACED) record(step);
      if (thread == 0 && (launches + step + 1) % STEPS_PER_HEARTBEAT == 0) {
        store_relaxed(lane.arguments.status_address, clock_ns());
      }
      lane.queue.posted[step % QUEUE_DEPTH].arrive();
    }
  }
};
