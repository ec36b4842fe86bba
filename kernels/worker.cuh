// The worker warps: they take each step's moves in tiles, and never wait for each other.
#pragma once
#include "lane.cuh"
#include "polling.cuh"
#include "protocol.cuh"
#include "reduce.cuh"
#include "relocation.cuh"

// The first `bytes` of a pack, from an address that may be unaligned.
__device__ __noinline__ Pack load_ragged(u64 address, u32 bytes) {
  Pack pack = {};
  if ((address | bytes) % 4 == 0) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) if (4 * i < bytes) pack.word[i] = ((const volatile u32*)address)[i];
  } else {
#pragma unroll
    for (u32 i = 0; i < 16; i++) if (i < bytes) pack.word[i / 4] |= (u32)((const volatile u8*)address)[i] << i % 4 * 8;
  }
  return pack;
}

__device__ __noinline__ void store_ragged(u64 address, u32 bytes, Pack pack) {
  if ((address | bytes) % 4 == 0) {
#pragma unroll
    for (u32 i = 0; i < 4; i++) if (4 * i < bytes) ((u32*)address)[i] = pack.word[i];
  } else {
#pragma unroll
    for (u32 i = 0; i < 16; i++) if (i < bytes) ((u8*)address)[i] = pack.word[i / 4] >> i % 4 * 8;
  }
}

// What a tile may assume: that it is all inside the move, that its packs are aligned and whole, or nothing.
enum class Fit { full, aligned, ragged };

// ROWS rows of a move, with the loads of SOURCES sources in flight before the first is used.
//
// The commonest moves have a FORM that fixes the number of sources, and whether the last one is flagged.
template <class Protocol, class Reduce, int ROWS, int SOURCES, Fit FIT, int FORM> struct Tile {
  static constexpr bool EXACT = FORM >= FORM_COPY;
  static constexpr bool LAST_FLAGGED = FORM == FORM_COPY_FLAGGED || FORM == FORM_PAIR_FLAGGED;
  typedef Pack Loaded[ROWS][Protocol::WORDS];
  typedef Pack Payload[ROWS][Protocol::PACKS];

  const Lane& lane;
  const MoveHead& move;
  u32 first_row;
  u32 step;
  Polling& polling;

  DEVICE bool inside(int row, u32 offset) const {
    return FIT == Fit::full || (first_row + row) * Protocol::ROW_BYTES + offset < move.bytes;
  }

  DEVICE u32 pack_bytes(int row, int pack) const {
    return min(16u, move.bytes - (first_row + row) * Protocol::ROW_BYTES - Protocol::payload_offset(pack));
  }

  DEVICE u64 first_pack(const Word& operand, int row) const {
    return operand.address() + (first_row * Protocol::ROW_BYTES + Protocol::payload_offset(0)) + row * Protocol::ROW_BYTES;
  }

  // LL128's frames begin anywhere in a cache line, and a thread's two packs lie in neighbouring lines. A thread
  // whose first is in an odd line takes them the other way round, so that one instruction has all of each line.
  DEVICE bool is_crossed(const Word& operand, int row) const {
    return Protocol::PACKS == 2 && FIT == Fit::full && (u32)first_pack(operand, row) & 128;
  }

  // Calls `visit(row, turn, address)` for each of this thread's packs of plain memory.
  template <class Visit> DEVICE void each_pack(const Word& operand, Visit visit) const {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
      for (int turn = 0; turn < Protocol::PACKS; turn++) {
        const int pack = turn ^ is_crossed(operand, row);
        if (Protocol::has_pack(pack) && inside(row, Protocol::payload_offset(pack))) {
          visit(row, turn, first_pack(operand, row) + pack * 128);
        }
      }
    }
  }

  // One of a row's packs, in order of turns if they are in order of place, and the other way round.
  template <int COUNT> DEVICE Pack uncrossed(const Word& operand, int row, int at, const Pack (&packs)[COUNT]) const {
    Pack pack;
#pragma unroll
    for (int i = 0; i < 4; i++) pack.word[i] = is_crossed(operand, row) ? packs[COUNT - 1 - at].word[i] : packs[at].word[i];
    return pack;
  }

  // Likewise for its words of a flagged message, whose last frame is always whole.
  template <class Visit> DEVICE void each_word(const Word& operand, Visit visit) const {
    u64 start = operand.address() + (first_row * Protocol::WIRE_ROW_BYTES + Protocol::wire_offset(0));
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
#pragma unroll
      for (int word = 0; word < Protocol::WORDS; word++) {
        if (inside(row, Protocol::frame_offset())) visit(row, word, start + (row * Protocol::WIRE_ROW_BYTES + word * 128));
      }
    }
  }

  DEVICE void load_words(const Word& source, Loaded& loaded) const {
    each_word(source, [&](int row, int word, u64 address) { loaded[row][word] = load_pack(address); });
  }

  DEVICE void load(const Word& source, bool flagged, Loaded& loaded) const {
    if constexpr (Protocol::FLAGGED) {
      if (flagged) return load_words(source, loaded);
    }
    each_pack(source, [&](int row, int turn, u64 address) {
      loaded[row][turn] = FIT == Fit::ragged ? load_ragged(address, pack_bytes(row, turn)) : load_pack(address);
    });
  }

  DEVICE bool arrived(const Word& source, const Loaded& loaded) const {
    u64 flag = Protocol::flag(source.value, lane.arguments.flag_mask);
    bool all = true;
    each_word(source, [&](int row, int word, u64) { all &= Protocol::arrived(loaded[row][word], flag); });
    return __all_sync(ALL_THREADS, all);
  }

  DEVICE void poll(const Word& source, Loaded& loaded) const {
    if (arrived(source, loaded)) return;
    u32 polls = 0;
    if (!Protocol::RELOADS) polling.begin();
    do {
      if (lane.is_aborted(polls)) lane.give_up(true, source.port(), true);
      load_words(source, loaded);
      // With a reload to come, both ends of the wait can read the clock while loads are in flight.
      if (Protocol::RELOADS) polling.begin();
    } while (!arrived(source, loaded));
    polling.received(source.port());
  }

  DEVICE void accumulate(const Word& source, bool flagged, Loaded& loaded, bool first, Payload& sum) const {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      if constexpr (Protocol::FLAGGED) {
        if (flagged) {
          Protocol::decode(loaded[row]);
        } else {
          const Pack first = uncrossed(source, row, 0, loaded[row]);
          loaded[row][1] = uncrossed(source, row, 1, loaded[row]);
          loaded[row][0] = first;
        }
      }
#pragma unroll
      for (int pack = 0; pack < Protocol::PACKS; pack++) {
        Pack value = loaded[row][pack];
        if constexpr (Reduce::SCALES) {
          if (source.scaled()) value = Reduce::scale(value, source.value);
        }
        sum[row][pack] = first ? value : Reduce::combine(sum[row][pack], value);
      }
    }
  }

  // Adds up to SOURCES sources to `sum`, or starts it.
  DEVICE void gather(const Word* sources, u32 count, bool first, Payload& sum) const {
    // Registers that are only sometimes written would count as live throughout the kernel, and spill.
    Loaded loaded[SOURCES] = {};
    auto each_source = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < SOURCES; i++) {
        if (!EXACT && i > 0 && i >= count) break;
        const Word source = sources[i];
        visit(i, source, EXACT ? LAST_FLAGGED && i == SOURCES - 1 : source.flagged());
      }
    };
    each_source([&](int i, Word source, bool flagged) { load(source, flagged, loaded[i]); });
    if constexpr (Protocol::FLAGGED) {
      each_source([&](int i, Word source, bool flagged) { if (flagged) poll(source, loaded[i]); });
      if constexpr (Protocol::RELOADS) {
        each_source([&](int i, Word source, bool flagged) { if (flagged) load_words(source, loaded[i]); });
      }
      if (!EXACT || LAST_FLAGGED) polling.end();
    }
    each_source([&](int i, Word source, bool flagged) { accumulate(source, flagged, loaded[i], first && i == 0, sum); });
  }

  DEVICE void store(const Word& destination, const Payload& sum) const {
    if constexpr (Protocol::FLAGGED) {
      if (destination.flagged()) {
        u64 flag = Protocol::flag(destination.value, lane.arguments.flag_mask);
        // The threads of a line must store it in one instruction.
        __syncwarp();
        return each_word(destination, [&](int row, int word, u64 address) {
          store_pack_volatile(address, Protocol::encode(sum[row], word, flag));
        });
      }
    }
    each_pack(destination, [&](int row, int turn, u64 address) {
      if (FIT == Fit::ragged) store_ragged(address, pack_bytes(row, turn), sum[row][turn]);
      else store_pack(address, uncrossed(destination, row, turn, sum[row]));
    });
  }

  DEVICE void run(const Word* operands) const {
    // Read now what will be needed the moment that the data is here. A deep tile has no registers to spare.
    const Word* destinations = operands + (EXACT ? SOURCES : move.sources);
    const Word sources[2] = {operands[0], operands[EXACT ? SOURCES - 1 : 0]};
    Word destination = FIT == Fit::full ? Word{} : destinations[0];
    Payload sum = {};
    if (Protocol::RESOLVES_EARLY) lane.wait(lane.entry(step).cleared, step);
    if constexpr (EXACT) {
      gather(sources, SOURCES, true, sum);
    } else {
      u32 done = 0;
#pragma unroll 1
      do {
        gather(operands + done, move.sources - done, done == 0, sum);
        done += SOURCES;
      } while (done < move.sources);
    }
    if constexpr (Reduce::DIVIDES) {
      if (move.divide) {
#pragma unroll
        for (auto& row : sum) {
#pragma unroll
          for (Pack& pack : row) pack = Reduce::divide(pack, lane.arguments.ranks);
        }
      }
    }
    if (FIT == Fit::full) destination = destinations[0];
#pragma unroll 1
    for (u32 left = move.destinations; left > 0; left--) {
      const Word next = *++destinations;
      store(destination, sum);
      destination = next;
    }
  }
};

template <class Protocol> struct Worker {
  const Lane& lane;
  const u32 workers;
  // Tiles are dealt round the warps, and the deal goes on from one move and one step to the next.
  u32 turn;
  u32 step;
  Polling polling;

  // Deals tiles from `first_row` on, until they cover `bytes` of the move.
  template <class Reduce, int ROWS, int SOURCES, Fit FIT, int FORM>
  DEVICE void deal(const MoveHead& move, const Word* operands, u32 first_row, u32 bytes) {
    const u32 tiles = (bytes + ROWS * Protocol::ROW_BYTES - 1) / (ROWS * Protocol::ROW_BYTES);
#pragma unroll 1
    for (; turn < tiles; turn += workers) {
      Tile<Protocol, Reduce, ROWS, SOURCES, FIT, FORM>{lane, move, first_row + turn * ROWS, step, polling}.run(operands);
    }
    turn -= tiles;
  }

  DEVICE u32 step_moves() const { return ((const StepHead*)lane.words(lane.entry(step)))->moves; }

  // A short step ends sooner when it is spread over all the warps, with a row or two for each.
  DEVICE bool is_spread(const MoveHead& move) const {
    return (u64)move.bytes * ((step_moves() + 1) / 2) <= workers * Protocol::ROW_BYTES;
  }

  template <class Reduce, int SOURCES, int FORM> DEVICE void deal_exact(const MoveHead& move, const Word* operands) {
    constexpr u32 DEEP_BYTES = Protocol::DEEP_ROWS * Protocol::ROW_BYTES;
    u32 deep_bytes = 0;
    if (move.bytes >= DEEP_BYTES && !is_spread(move)) {
      deep_bytes = move.bytes / DEEP_BYTES * DEEP_BYTES;
      deal<Reduce, Protocol::DEEP_ROWS, SOURCES, Fit::full, FORM>(move, operands, 0, deep_bytes);
    }
    deal<Reduce, 1, SOURCES, Fit::aligned, FORM>(move, operands, deep_bytes / Protocol::ROW_BYTES, move.bytes - deep_bytes);
  }

  template <class Reduce> DEVICE void run_move(const MoveHead& move, const Word* operands) {
    if constexpr (Protocol::FLAGGED) {
      if (move.form == FORM_PAIR_FLAGGED) return deal_exact<Reduce, 2, FORM_PAIR_FLAGGED>(move, operands);
      if (move.form == FORM_COPY_FLAGGED) return deal_exact<Reduce, 1, FORM_COPY_FLAGGED>(move, operands);
    } else {
      if (move.form == FORM_PAIR) return deal_exact<Reduce, 2, FORM_PAIR>(move, operands);
    }
    if (move.form == FORM_COPY) return deal_exact<Reduce, 1, FORM_COPY>(move, operands);
    if (move.form == FORM_RAGGED) return deal<Reduce, 1, 1, Fit::ragged, FORM_RAGGED>(move, operands, 0, move.bytes);
    deal<Reduce, Protocol::BROAD_ROWS, Protocol::BROAD_SOURCES, Fit::aligned, FORM_ALIGNED>(move, operands, 0, move.bytes);
  }

  template <class Reduce, class... Others>
  DEVICE void dispatch(u32 reduction, const MoveHead& move, const Word* operands) {
    if constexpr (sizeof...(Others) > 0) {
      if (reduction > 0) return dispatch<Others...>(reduction - 1, move, operands);
    }
    run_move<Reduce>(move, operands);
  }

  // Passes over a short move that deals this warp no tile. A step to many peers has mostly such moves, and
  // dispatching one takes longer than its share of the work.
  DEVICE bool passes_over(const MoveHead& move) {
    const u32 rows = (move.bytes + Protocol::ROW_BYTES - 1) / Protocol::ROW_BYTES;
    const bool has_row_tiles = rows < Protocol::DEEP_ROWS && (Protocol::BROAD_ROWS == 1 || move.form != FORM_ALIGNED);
    if (!has_row_tiles || turn < rows) return false;
    turn -= rows;
    return true;
  }

  template <class... Reductions> DEVICE void run() {
    for (const u32 steps = lane.head().steps; step < steps; step++) {
      Entry& entry = lane.entry(step);
      const Word* word = lane.words(entry) + 1;
      lane.wait(entry.resolved, step);
      u32 moves = step_moves();
      MoveHead move = *(const MoveHead*)word;
      polling = {};
      if (SLOWED && Protocol::RESOLVES_EARLY) lane.wait(entry.cleared, step);
      const u64 began_ns = SLOWED ? clock_ns() : 0;
#pragma unroll 1
      for (bool is_first = true; moves > 0; is_first = false) {
        if (IS_RELOCATABLE && is_unaligned) move.form = FORM_RAGGED;
        // A ring's steps have one move, and cannot spare the time to ask.
        if (is_first || !passes_over(move)) dispatch<Reductions...>(move.reduction, move, word + 1);
        if (--moves == 0) break;
        word += 1 + move.sources + move.destinations;
        move = *(const MoveHead*)word;
      }
      if (TRACED && Protocol::FLAGGED) polling.add_to(entry.stamps);
      if (SLOWED) linger(began_ns, polling.total_ticks, ((const StepHead*)lane.words(entry))->extra_percent);
      entry.moved.arrive();
    }
  }
};
