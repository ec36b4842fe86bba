// The scout warp: it runs ahead of the workers, works out each step's addresses and does its waiting.
#pragma once
#include "lane.cuh"

DEVICE bool reached(u64 counter, u64 wanted) { return (i64)(counter - wanted) >= 0; }

struct Scout {
  const Lane& lane;
  Counts* const counts;
  const u32 thread;

  // Takes the ports' counts, and leaves them as the next launch must find them.
  DEVICE void open_ports() const {
    for (u32 i = thread; i < lane.head.ports; i += WARP) {
      const Port port = lane.port(i);
      Counts found = {};
      if (port.count_address) found.base = load_relaxed(port.count_address);
      if (port.poll_address) found.seen = load_acquire(port.poll_address);
      counts[i] = found;
    }
    __syncwarp();
    for (u32 i = thread; i < lane.head.ports; i += WARP) {
      const Port port = lane.port(i);
      if (port.advance) *(u64*)port.count_address = counts[i].base + port.advance;
    }
  }

  DEVICE Word resolve(const Item& item, u32 pass) const {
    u64 number = counts[item.port].base + item.first + (u64)pass * item.per_pass;
    u32 position = item.kind == ITEM_PLAIN ? pass : (u32)number % FIFO_SLOTS;
    return {item.address + (u64)position * item.stride, item.kind == ITEM_NOTICE ? number << 32 | item.extra : number};
  }

  // Each thread polls for its own item, if that is a wait that the last value seen does not settle.
  DEVICE void await(const Item& item, const Word& word, bool pending, u32 step) const {
    u32 polls = 0;
    while (u32 waiting = __ballot_sync(ALL_THREADS, pending)) {
      lane.polled(polls, __shfl_sync(ALL_THREADS, (u32)item.port, __ffs(waiting) - 1), false);
      if (!pending) continue;
      u64 seen = load_acquire(word.address());
      if (!reached(seen, word.value)) continue;
      pending = false;
      counts[item.port].seen = seen;
      if (TRACED) {
        Stamps& stamps = lane.stamps(step);
        (item.kind == ITEM_WAIT_LANE ? stamps.dependency : item.kind == ITEM_WAIT_DATA ? stamps.receive : stamps.credit) = ticks();
        if (item.kind == ITEM_WAIT_DATA) stamps.late_port = item.port;
      }
    }
  }

  DEVICE void prepare(const Item* items, const StepHead& head, u32 pass, u32 step) const {
    if (step >= QUEUE_DEPTH) lane.wait(lane.queue.posted, step - QUEUE_DEPTH);
    if (TRACED) {
      if (thread == 0) lane.stamps(step) = {};
      __syncwarp();
    }
    Word* entry = lane.entry(step);
#pragma unroll 1
    for (u32 first = 0; first < head.words; first += WARP) {
      u32 i = min(first + thread, head.words - 1u);
      const Item item = items[i];
      const Word word = resolve(item, pass);
      bool mine = i == first + thread;
      if (mine) entry[i] = word;
      await(item, word, mine && item.kind >= ITEM_WAIT_LANE && !reached(counts[item.port].seen, word.value), step);
    }
    // The workers overlap steps, unless this one touches what a recent one did.
    if (head.lag > 0 && head.lag <= step) lane.wait(lane.queue.moved, step - head.lag);
    lane.queue.ready[step % QUEUE_DEPTH].arrive();
  }

  DEVICE void run(const Item* items) const {
    if (thread < QUEUE_DEPTH) {
      lane.queue.moved[thread].init(lane.head.workers);
      lane.queue.posted[thread].init(1);
    }
    open_ports();
    for (u32 step = 0, steps = lane.head.steps; step < steps;) {
      const LoopHead loop = *(const LoopHead*)items++;
      for (u32 pass = 0; pass < loop.passes; pass++) {
        const Item* item = items;
        for (u32 end = step + loop.steps; step < end; step++) {
          const StepHead head = *(const StepHead*)item;
          prepare(item, head, pass, step);
          item += head.words;
        }
      }
      items += loop.items;
    }
  }
};
