// How each protocol lays payload out in a FIFO slot, seen from one thread.
//
// A warp handles a row at a time. A thread has PACKS packs of the row's payload, and WORDS 16-byte words
// of its image in the slot. Under LL and LL128, eight threads share a frame of two 128-byte lines, and
// each of them holds one word of each line.
#pragma once
#include "lane.cuh"

struct Simple {
  static constexpr bool FLAGGED = false, FLAGS_WRAP = false;
  // The prefetch warp waits for every message, so the workers get a step before that and decode it meanwhile.
  // Under the other protocols the prefetch warp is far ahead, and hands a step over once, when it is cleared.
  static constexpr bool RESOLVES_EARLY = true;
  static constexpr int PACKS = 1, WORDS = 1;
  static constexpr u32 ROW_BYTES = 512;
  // Rows at once for two sources; and rows and sources at once for more.
  static constexpr int DEEP_ROWS = 8, BROAD_ROWS = 2, BROAD_SOURCES = 8;

  static DEVICE u32 payload_offset(int) { return thread_in_warp() * 16; }
  static DEVICE bool has_pack(int) { return true; }
};

template <u32 FRAME_BYTES> struct Framed {
  static constexpr bool FLAGGED = true, RESOLVES_EARLY = false;
  static constexpr int WORDS = 2;
  static constexpr u32 ROW_BYTES = 4 * FRAME_BYTES, WIRE_ROW_BYTES = 1024;
  static constexpr int DEEP_ROWS = 4, BROAD_ROWS = 1, BROAD_SOURCES = 4;

  static DEVICE u32 frame_offset() { return thread_in_warp() / 8 * FRAME_BYTES; }
  static DEVICE u32 payload_offset(int pack) { return frame_offset() + pack * 128 + threadIdx.x % 8 * 16; }
  static DEVICE u32 wire_offset(int word) { return thread_in_warp() / 8 * 256 + word * 128 + threadIdx.x % 8 * 16; }
};

// Every word is data, flag, data, flag. It needs only that an aligned 8-byte store is seen whole.
struct Ll : Framed<128> {
  static constexpr int PACKS = 1;
  static constexpr bool RELOADS = false, FLAGS_WRAP = true;

  static DEVICE bool has_pack(int) { return true; }

  // The top bit keeps a flag apart from a zeroed slot.
  static DEVICE u64 flag(u64 number, u32 mask) { return ((u32)number & mask) | 0x80000000u; }

  static DEVICE bool arrived(const Pack& word, u64 flag) {
    return word.word[1] == (u32)flag && word.word[3] == (u32)flag;
  }

  static DEVICE Pack encode(const Pack (&packs)[PACKS], int word, u64 flag) {
    return {{packs[0].word[2 * word], (u32)flag, packs[0].word[2 * word + 1], (u32)flag}};
  }

  static DEVICE void decode(Pack (&words)[WORDS]) {
    words[0] = {{words[0].word[0], words[0].word[2], words[1].word[0], words[1].word[2]}};
  }
};

// The last 8 bytes of every line are the flag, so the eighth thread splits one pack between two lines. It
// needs a path on which a warp's 128-byte store is seen whole.
struct Ll128 : Framed<240> {
  static constexpr int PACKS = 2;
  // A line's data may have been read a moment before its flag.
  static constexpr bool RELOADS = true, FLAGS_WRAP = false;

  static DEVICE bool holds_flag() { return threadIdx.x % 8 == 7; }
  static DEVICE bool has_pack(int pack) { return pack == 0 || !holds_flag(); }
  static DEVICE u64 flag(u64 number, u32) { return number; }

  static DEVICE bool arrived(const Pack& word, u64 flag) {
    return !holds_flag() || (word.word[2] == (u32)flag && word.word[3] == (u32)(flag >> 32));
  }

  static DEVICE Pack encode(const Pack (&packs)[PACKS], int word, u64 flag) {
    Pack half = {{packs[0].word[2 * word], packs[0].word[2 * word + 1], (u32)flag, (u32)(flag >> 32)}};
    Pack result;
#pragma unroll
    for (int i = 0; i < 4; i++) result.word[i] = holds_flag() ? half.word[i] : packs[word].word[i];
    return result;
  }

  static DEVICE void decode(Pack (&words)[WORDS]) {
    words[0].word[2] = holds_flag() ? words[1].word[0] : words[0].word[2];
    words[0].word[3] = holds_flag() ? words[1].word[1] : words[0].word[3];
  }
};
