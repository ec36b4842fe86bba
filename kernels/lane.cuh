// What the warps of one lane share: a queue of resolved steps, and a way to give up together.
#pragma once
#include "program.cuh"

// Only kernels with a planted slowdown hold code for one.
#ifndef SLOWED
#define SLOWED false
#endif

// Reading the abort flag crosses to the host, so a poll does it only this rarely.
constexpr u32 POLLS_PER_ABORT_CHECK = 1024;

// A port's count when the launch began, and the last value seen of its polled counter.
struct alignas(16) Counts {
  u64 base;
  u64 seen;
};

__shared__ volatile u32 stopped;
__shared__ u64 start_ns;

DEVICE u32 thread_in_warp() { return threadIdx.x % WARP; }

template <class T> DEVICE T* in_shared(u32 address) { return (T*)__cvta_shared_to_generic(address); }

DEVICE u32 ticks() { return (u32)min((clock_ns() - start_ns) >> TICK_SHIFT, 0xffffffffull); }

// Stays busy for `extra_percent` of the time since `began_ns`, less the `idle_ticks` of it that were waits.
DEVICE void linger(u64 began_ns, u32 idle_ticks, u32 extra_percent) {
  const u64 now = clock_ns();
  const u64 busy_ns = now - min(now, began_ns + ((u64)idle_ticks << TICK_SHIFT));
  for (const u64 until = now + busy_ns * extra_percent / 100; clock_ns() < until;) {}
  __syncwarp();
}

// It holds addresses in shared memory as numbers. The compiler would otherwise work each one out again
// wherever it is used, from a special register that is slow to read.
struct Lane {
  const Arguments& arguments;
  u32 shared_address;
  u32 head_address;
  u32 queue_address;

  DEVICE const LaneHead& head() const { return *in_shared<LaneHead>(head_address); }
  DEVICE const Port& port(u32 index) const { return in_shared<Port>(shared_address + head().ports_offset)[index]; }
  DEVICE Counts* counts() const { return in_shared<Counts>(shared_address + head().counts_offset); }
  DEVICE Entry& entry(u32 step) const { return *in_shared<Entry>(queue_address + step % QUEUE_DEPTH * arguments.entry_bytes); }
  static DEVICE Word* words(Entry& entry) { return (Word*)(&entry + 1); }

  // The steps that the signal warp is done with. It lives in the `seen` of the port that polls nothing.
  DEVICE volatile u32& posted() const { return *(volatile u32*)&counts()[OWN_PORT].seen; }

  // The barriers whose counts follow from the program.
  DEVICE void init_barriers(bool resolves_early) const {
    if (thread_in_warp() >= QUEUE_DEPTH) return;
    entry(thread_in_warp()).moved.init(head().workers);
    if (resolves_early) entry(thread_in_warp()).cleared.init(1);
  }

  DEVICE void open_ports() const {
#pragma unroll 1
    for (u32 i = thread_in_warp(); i < head().ports; i += WARP) {
      const Port each = port(i);
      Counts found = {};
      if (each.count_address) found.base = load_relaxed(each.count_address);
      if (each.poll_address) found.seen = load_relaxed(each.poll_address);
      counts()[i] = found;
    }
  }

  // Leaves the counts as the next launch must find them. This launch has read them by now.
  DEVICE void advance_ports() const {
#pragma unroll 1
    for (u32 i = thread_in_warp(); i < head().ports; i += WARP) {
      const Port each = port(i);
      if (each.advance) store_relaxed(each.count_address, counts()[i].base + each.advance);
    }
  }

  // Waits for another warp of the lane. Only a poll can be stuck, and it sets `stopped` when it gives up.
  static DEVICE void wait(const Barrier& barrier, u32 step) {
    for (u32 tries = 1; !barrier.passes_soon(step / QUEUE_DEPTH); tries++) {
      if (tries % 64 == 0 && stopped) exit_thread();
    }
  }

  // Counts a failed poll, and says whether it is time to give up.
  DEVICE bool is_aborted(u32& polls) const {
    return ++polls % POLLS_PER_ABORT_CHECK == 0 && load_relaxed(arguments.abort_address) != 0;
  }

  // Ends the warp and the lane. If `stuck`, this thread reports the port that it was polling.
  DEVICE void give_up(bool stuck, u32 port_index, bool by_worker) const {
    if (stuck) store_relaxed(arguments.status_address + 8 * (1 + 2 * head().index + by_worker), port(port_index).stall_code);
    store_relaxed(arguments.dead_address, 1);
    stopped = 1;
    exit_thread();
  }
};
