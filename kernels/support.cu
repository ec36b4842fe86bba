// Small kernels around the collectives: filling and comparing buffers, holding a stream, posting to the host, reading the clock.
#include "ptx.cuh"

// A table of `period` elements that repeats, starting at element `phase`, with every bit flipped by `flip`.
struct Pattern {
  u64 address;
  u64 elements;
  u64 table_address;
  u64 flip;
  u32 period;
  u32 phase;
  u16 element_bytes;
  // The count of differences that it adds to.
  u16 tally;
  u32 blocks;
};

// Small buffers would each cost a launch, so one takes several. Their blocks follow each other.
struct Patterns {
  Pattern each[16];
};

// Calls `visit(element, wanted value)` for this thread's share of the buffer.
template <class T, class Visit> DEVICE void each_element(const Pattern& pattern, u32 block, Visit visit) {
  const u64 first = (u64)block * blockDim.x + threadIdx.x, stride = (u64)pattern.blocks * blockDim.x;
  const u32 advance = stride % pattern.period;
  u32 position = (first + pattern.phase) % pattern.period;
  for (u64 i = first; i < pattern.elements; i += stride) {
    visit(((T*)pattern.address)[i], (T)(((const T*)pattern.table_address)[position] ^ pattern.flip));
    position += advance;
    if (position >= pattern.period) position -= pattern.period;
  }
}

// The same for whichever pattern this block serves, whose tally it returns.
template <class Visit> DEVICE u32 each_own_element(const Patterns& patterns, Visit visit) {
  u32 at = 0, block = blockIdx.x;
  while (block >= patterns.each[at].blocks) block -= patterns.each[at++].blocks;
  const Pattern pattern = patterns.each[at];
  if (pattern.element_bytes == 1) each_element<u8>(pattern, block, visit);
  else if (pattern.element_bytes == 2) each_element<u16>(pattern, block, visit);
  else if (pattern.element_bytes == 4) each_element<u32>(pattern, block, visit);
  else each_element<u64>(pattern, block, visit);
  return pattern.tally;
}

extern "C" __global__ void fill(const __grid_constant__ Patterns patterns) {
  each_own_element(patterns, [](auto& element, auto wanted) { element = wanted; });
}

// The tallies are in host memory, so a block adds to one only once.
extern "C" __global__ void compare(const __grid_constant__ Patterns patterns, u64* tallies) {
  __shared__ u64 in_block;
  if (threadIdx.x == 0) in_block = 0;
  __syncthreads();
  u64 found = 0;
  const u32 tally = each_own_element(patterns, [&](auto& element, auto wanted) { found += element != wanted; });
  if (found) atomicAdd(&in_block, found);
  __syncthreads();
  if (threadIdx.x == 0 && in_block) atomicAdd(tallies + tally, in_block);
}

struct Post {
  Pack* to;
  const Pack* from;
  u64 packs;
  u64 mailbox_address;
  u64 ticket;
};

// Copies to the host, tells it so, and holds the stream until the host has emptied the mailbox.
extern "C" __global__ void post(const Post it) {
  for (u64 i = threadIdx.x; i < it.packs; i += blockDim.x) it.to[i] = it.from[i];
  fence_system();
  __syncthreads();
  if (threadIdx.x != 0) return;
  fence_system();
  store_relaxed(it.mailbox_address, it.ticket);
  while (load_relaxed(it.mailbox_address) != 0) {}
}

// Writes the time at which the kernel before it ended.
extern "C" __global__ void mark(u64 address) {
  wait_for_earlier_kernels();
  store_relaxed(address, clock_ns());
}

// Holds its stream until the host writes `ticket`, or for `limit_ns` at most.
extern "C" __global__ void hold(u64 address, u64 ticket, u64 limit_ns) {
  for (u64 began = clock_ns(); load_relaxed(address) < ticket && clock_ns() - began < limit_ns;) {}
}

// Writes the time to `address` over and over, until the word after it is set or `limit_ns` have passed.
extern "C" __global__ void tell_time(u64 address, u64 limit_ns) {
  // The clock's tick is the least of a few of its steps.
  u64 tick_ns = ~0ull, before = clock_ns();
  for (u32 steps = 0; steps < 16;) {
    const u64 now = clock_ns();
    if (now != before) {
      tick_ns = min(tick_ns, now - before);
      before = now;
      ++steps;
    }
  }
  store_relaxed(address + 16, tick_ns);
  for (u64 began = clock_ns(), now = began; now - began < limit_ns && !load_relaxed(address + 8); now = clock_ns()) {
    store_relaxed(address, clock_ns());
  }
  // Taken after the host's word was seen, which bounds the clocks' offset from the other side.
  store_relaxed(address, clock_ns());
}
