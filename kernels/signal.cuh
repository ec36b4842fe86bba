// The signal warp: it pays for the fence and moves the counters, while the workers go on to the next step.
#pragma once
#include "lane.cuh"
#include "relocation.cuh"

// The host's time-out counts from the last beat. Launches count too, so that short ones also beat.
constexpr u32 STEPS_PER_HEARTBEAT = 256;

template <class Protocol> struct SignalWarp {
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

  DEVICE void record(const Entry& entry, u32 step) const {
    if (thread != 0 || step >= lane.head().traced_steps) return;
    Stamps stamps = entry.stamps;
    stamps.end = ticks();
    Stamps* trace = (Stamps*)lane.head().trace_address;
    trace[1 + step] = stamps;
    if (step == 0) *(u64*)trace = start_ns;
  }

  // Returns the first step that the fence does not cover. It takes most of a microsecond, so it also serves
  // the later steps that have already moved their data.
  DEVICE u32 fence(u32 step, u32 steps) const {
    u32 covered = step + 1;
    for (; covered < min(steps, step + QUEUE_DEPTH); covered++) {
      const Entry& entry = lane.entry(covered);
      if (!entry.moved.passed(covered / QUEUE_DEPTH)) break;
      if (Protocol::RESOLVES_EARLY && !entry.cleared.passed(covered / QUEUE_DEPTH)) break;
    }
    fence_system();
    return covered;
  }

  DEVICE void post(const Word& word, bool mine) const {
    if (Protocol::FLAGS_WRAP) clean(word, mine && word.flagged() && ((u32)word.value & lane.arguments.flag_mask) < FIFO_SLOTS);
    if (mine && !word.flagged()) store_relaxed(word.address(), word.value);
  }

  DEVICE void run() const {
    volatile u32& posted = lane.posted();
    const Counts& own = lane.counts()[OWN_PORT];
    for (u32 step = 0, fenced = 0, steps = lane.head().steps; step < steps; step++) {
      Entry& entry = lane.entry(step);
      lane.wait(entry.resolved, step);
      const StepHead head = *(const StepHead*)lane.words(entry);
      const Word* posts = lane.words(entry) + head.first_post;
      const Word first = thread < head.posts ? posts[thread] : Word{};
      const bool beats = ((u32)(own.base >> 32) + step + 1) % STEPS_PER_HEARTBEAT == 0;
      if (Protocol::RESOLVES_EARLY) lane.wait(entry.cleared, step);
      lane.wait(entry.moved, step);
      if (IS_RELOCATABLE && step + 1 == lane.arguments.hands_over_after) hand_over();
      const u64 began_ns = SLOWED ? clock_ns() : 0;
      if (head.fence != FENCE_NONE && step >= fenced) {
        if (head.fence == FENCE_SYSTEM) fenced = fence(step, steps);
        else fence_gpu();
      }
      if (SLOWED) linger(began_ns, 0, head.extra_percent);
      post(first, thread < head.posts);
#pragma unroll 1
      for (u32 done = WARP; done < head.posts; done += WARP) {
        post(posts[min(done + thread, head.posts - 1u)], done + thread < head.posts);
      }
      if (TRACED) record(entry, step);
      if (beats && thread == 0) store_relaxed(lane.arguments.status_address, clock_ns());
      __syncwarp();
      if (thread == 0) posted = step + 1;
    }
  }
};
