// The prefetch warp: it runs ahead of the workers, works out each step's addresses and does its waiting.
#pragma once
#include "lane.cuh"
#include "relocation.cuh"

DEVICE bool reached(u64 counter, u64 wanted) { return (i64)(counter - wanted) >= 0; }

template <class Protocol> struct PrefetchWarp {
  const Lane& lane;
  Counts* const counts;
  volatile u32& posted;
  const u32 thread;

  DEVICE Word resolve(const Item& item, u32 pass) const {
    const u64 number = counts[item.port].base + item.first + (u64)pass * item.per_pass;
    const u32 position = item.kind == ITEM_PLAIN ? pass : (u32)number % FIFO_SLOTS;
    const u64 base = IS_RELOCATABLE ? launch_addresses[item.base] : 0;
    return {base + item.address + (u64)position * item.stride, item.kind == ITEM_NOTICE ? number << 32 | item.extra : number};
  }

  // Each thread polls for its own item, if that is a wait that the last value seen does not settle.
  DEVICE void await(const Item& item, u64 wanted, bool mine, Stamps& stamps) const {
    u64& last_seen = counts[item.port].seen;
    u64 seen = last_seen;
    const bool polls_for_it = mine && item.kind >= ITEM_WAIT_LANE && !reached(seen, wanted);
    bool pending = polls_for_it;
    for (u32 polls = 0; __any_sync(ALL_THREADS, pending);) {
      if (lane.is_aborted(polls)) lane.give_up(pending, item.port, false);
      if (pending) seen = load_relaxed(item.address);
      if (TRACED && pending && reached(seen, wanted)) {
        (item.kind == ITEM_WAIT_LANE ? stamps.dependency : item.kind == ITEM_WAIT_DATA ? stamps.receive : stamps.credit) = ticks();
        if (item.kind == ITEM_WAIT_DATA) stamps.late_port = item.port;
      }
      pending = pending && !reached(seen, wanted);
    }
    if (polls_for_it) last_seen = seen;
  }

  // Returns the step's length in items.
  DEVICE u32 prepare(const Item* items, u32 pass, u32 step) const {
    const StepHead head = *(const StepHead*)items;
    Entry& entry = lane.entry(step);
    for (u32 tries = 1; step - posted >= QUEUE_DEPTH; tries++) {
      if (tries % 64 == 0 && stopped) exit_thread();
    }
    if (TRACED) {
      if (thread == 0) entry.stamps = {};
      __syncwarp();
    }
    // The workers overlap steps, unless this one touches what a recent one did.
    if (head.lag - 1 < step) lane.wait(lane.entry(step - head.lag).moved, step - head.lag);
    Word* words = lane.words(entry);
    // The waits come last, so in most steps a thread holds the one that it polls for.
    const u32 last = (head.words - 1) / WARP * WARP, own = min(last + thread, head.words - 1u);
#pragma unroll 1
    for (u32 i = thread; i < last; i += WARP) words[i] = resolve(load_item(items + i), pass);
    const Item item = load_item(items + own);
    const Word word = words[own] = resolve(item, pass);
    if (Protocol::RESOLVES_EARLY) entry.resolved.arrive();
#pragma unroll 1
    for (u32 i = (head.first_post + head.posts) / WARP * WARP + thread; i - thread < last; i += WARP) {
      await(load_item(items + i), words[i].value, true, entry.stamps);
    }
    await(item, word.value, own == last + thread, entry.stamps);
    (Protocol::RESOLVES_EARLY ? entry.cleared : entry.resolved).arrive();
    return head.words;
  }

  static DEVICE Item load_item(const Item* item) {
    union { uint4 halves[2]; Item whole; } loaded = {{((const uint4*)item)[0], ((const uint4*)item)[1]}};
    return loaded.whole;
  }

  DEVICE void run(const Item* items) const {
    for (u32 step = 0, steps = lane.head().steps; step < steps;) {
      const LoopHead loop = *(const LoopHead*)items++;
      for (u32 pass = 0; pass < loop.passes; pass++) {
        const Item* item = items;
        for (u32 end = step + loop.steps; step < end; step++) item += prepare(item, pass, step);
      }
      items += loop.items;
    }
  }
};
