// How long a worker warp polls flags in a step.
#pragma once
#include "lane.cuh"

// Whatever is done between a message's arrival and its use holds up the whole pipeline. So the clock is read raw,
// and the sums stay in registers until the step ends. LL128's deep tile has room for these three and no more.
struct Polling {
  static constexpr bool IS_TIMED = TRACED || SLOWED;
  static constexpr u32 UNDER_WAY = 1u << 31;

  u32 total_ticks = 0;
  u32 last_end_ticks = 0;
  // Of the message that came last, and with UNDER_WAY between `begin` and `end`.
  u32 port = OWN_PORT;

  static DEVICE u32 raw_ticks(u64 time_ns) { return time_ns >> TICK_SHIFT; }

  // Starts a wait, or goes on with it for another message.
  DEVICE void begin() {
    if (!IS_TIMED || port & UNDER_WAY) return;
    total_ticks -= raw_ticks(clock_ns());
    port = UNDER_WAY;
  }

  DEVICE void received(u32 from_port) {
    if (IS_TIMED) port = from_port | UNDER_WAY;
  }

  DEVICE void end() {
    if (!IS_TIMED || !(port & UNDER_WAY)) return;
    last_end_ticks = raw_ticks(clock_ns());
    total_ticks += last_end_ticks;
    port &= ~UNDER_WAY;
  }

  DEVICE void add_to(Stamps& stamps) const {
    if (port == OWN_PORT || thread_in_warp() != 0) return;
    atomicMax(&stamps.polled, total_ticks);
    atomicMax(&stamps.arrival, last_end_ticks - raw_ticks(start_ns));
    stamps.late_port = port;
  }
};
