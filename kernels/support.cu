// Small kernels around the collectives: filling and comparing buffers, holding a stream, reading the clock.
#include "ptx.cuh"

// A table of `period` elements that repeats, starting at element `phase`, with every bit flipped by `flip`.
struct Pattern {
  u64 address;
  u64 elements;
  u64 table_address;
  u64 flip;
  u32 period;
  u32 phase;
  u32 element_bytes;
  u32 unused;
};

// Calls `visit(element, wanted value)` for this thread's share of the buffer.
template <class T, class Visit> DEVICE void each_element(const Pattern& pattern, Visit visit) {
  const u64 first = (u64)blockIdx.x * blockDim.x + threadIdx.x, stride = (u64)gridDim.x * blockDim.x;
  const u32 advance = stride % pattern.period;
  u32 position = (first + pattern.phase) % pattern.period;
  for (u64 i = first; i < pattern.elements; i += stride) {
    visit(((T*)pattern.address)[i], (T)(((const T*)pattern.table_address)[position] ^ pattern.flip));
    position += advance;
    if (position >= pattern.period) position -= pattern.period;
  }
}

template <class Visit> DEVICE void each_element_of_any_size(const Pattern& pattern, Visit visit) {
  if (pattern.element_bytes == 1) each_element<u8>(pattern, visit);
  else if (pattern.element_bytes == 2) each_element<u16>(pattern, visit);
  else if (pattern.element_bytes == 4) each_element<u32>(pattern, visit);
  else each_element<u64>(pattern, visit);
}

extern "C" __global__ void fill(Pattern pattern) {
  each_element_of_any_size(pattern, [](auto& element, auto wanted) { element = wanted; });
}

extern "C" __global__ void compare(Pattern pattern, u64* differences) {
  u64 found = 0;
  each_element_of_any_size(pattern, [&](auto& element, auto wanted) { found += element != wanted; });
  if (found) atomicAdd(differences, found);
}

// Holds its stream until the host writes `ticket`, or for `limit_ns` at most.
extern "C" __global__ void hold(u64 address, u64 ticket, u64 limit_ns) {
  for (u64 began = clock_ns(); load_relaxed(address) < ticket && clock_ns() - began < limit_ns;) {}
}

// Writes the time to `address` over and over, until the word after it is set or `limit_ns` have passed.
extern "C" __global__ void tell_time(u64 address, u64 limit_ns) {
  for (u64 began = clock_ns(), now = began; now - began < limit_ns && !load_relaxed(address + 8); now = clock_ns()) {
    store_relaxed(address, clock_ns());
  }
}
