// What the warps of one lane share: a queue of resolved steps, and a way to give up together.
#pragma once
#include "program.cuh"

// Reading the abort flag crosses to the host, so a poll does it only this rarely.
constexpr u32 POLLS_PER_ABORT_CHECK = 1024;

struct Queue {
  // The scout has resolved an entry, the workers have moved its data, and the poster is done with it.
  Barrier ready[QUEUE_DEPTH], moved[QUEUE_DEPTH], posted[QUEUE_DEPTH];
  Stamps stamps[TRACED ? QUEUE_DEPTH : 1];
};

// A port's count when the launch began, and the last value seen of its polled counter.
struct alignas(16) Counts {
  u64 base;
  u64 seen;
};

__shared__ Queue queues[MAX_LANES_PER_BLOCK];
__shared__ volatile u32 stopped;
__shared__ u64 start_ns;
extern __shared__ Word shared_words[];

template <class T> DEVICE T* shared_at(u32 offset) { return (T*)((char*)shared_words + offset); }

DEVICE u32 ticks() { return (u32)min((clock_ns() - start_ns) >> TICK_SHIFT, 0xffffffffull); }

struct Lane {
  const Arguments& arguments;
  const LaneHead& head;
  Queue& queue;

  DEVICE Word* entry(u32 step) const {
    return shared_at<Word>(head.queue_offset) + step % QUEUE_DEPTH * head.entry_words;
  }

  DEVICE const Port& port(u32 index) const { return shared_at<Port>(head.ports_offset)[index]; }
  DEVICE Stamps& stamps(u32 step) const { return queue.stamps[step % QUEUE_DEPTH]; }

  // Waits for another warp of the lane. Only a poll can be stuck, and it sets `stopped` when it gives up.
  DEVICE void wait(const Barrier (&barriers)[QUEUE_DEPTH], u32 step) const {
    while (!barriers[step % QUEUE_DEPTH].passed(step / QUEUE_DEPTH)) {
      if (stopped) exit_thread();
    }
  }

  // Counts a failed poll of `port_index` by the whole warp. After an abort, reports it and exits.
  DEVICE void polled(u32& polls, u32 port_index, bool by_worker) const {
    if (++polls % POLLS_PER_ABORT_CHECK != 0) return;
    if (!__any_sync(ALL_THREADS, load_relaxed(arguments.abort_address) != 0)) return;
    store_relaxed(arguments.status_address + 8 * (1 + 2 * head.index + by_worker), port(port_index).stall_code);
    store_relaxed(arguments.dead_address, 1);
    stopped = 1;
    exit_thread();
  }
};
