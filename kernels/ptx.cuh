// Loads, stores, fences and barriers, each with its memory order and scope written out.
#pragma once

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

#define DEVICE __device__ __forceinline__

constexpr u32 WARP = 32;
constexpr u32 ALL_THREADS = 0xffffffffu;

// The 16 bytes that a thread moves at once.
struct alignas(16) Pack {
  u32 word[4];
};

DEVICE u64 clock_ns() {
  u64 now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now) :: "memory");
  return now;
}

// Volatile, because polls are relaxed and L1 may hold what a slot contained eight messages ago.
DEVICE Pack load_pack(u64 address) {
  Pack pack;
  asm volatile("ld.volatile.global.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(pack.word[0]), "=r"(pack.word[1]), "=r"(pack.word[2]), "=r"(pack.word[3])
               : "l"(address) : "memory");
  return pack;
}

DEVICE void store_pack(u64 address, const Pack& pack) {
  asm volatile("st.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(address), "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
               : "memory");
}

// For lines that a receiver is already polling.
DEVICE void store_pack_volatile(u64 address, const Pack& pack) {
  asm volatile("st.volatile.global.v4.u32 [%0], {%1, %2, %3, %4};"
               :: "l"(address), "r"(pack.word[0]), "r"(pack.word[1]), "r"(pack.word[2]), "r"(pack.word[3])
               : "memory");
}

DEVICE u64 load_relaxed(u64 address) {
  u64 value;
  asm volatile("ld.relaxed.sys.global.u64 %0, [%1];" : "=l"(value) : "l"(address) : "memory");
  return value;
}

DEVICE void store_relaxed(u64 address, u64 value) {
  asm volatile("st.relaxed.sys.global.u64 [%0], %1;" :: "l"(address), "l"(value) : "memory");
}

DEVICE void fence_gpu() { asm volatile("fence.acq_rel.gpu;" ::: "memory"); }
DEVICE void fence_system() { asm volatile("fence.acq_rel.sys;" ::: "memory"); }

// Starts a copy of 16 bytes to shared memory. Any number can be in flight.
DEVICE void stage_pack(u32 shared_address, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(shared_address), "l"(from) : "memory");
}

DEVICE void wait_for_staging() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// From Hopper on, a kernel may be started before the one ahead of it in the stream has ended. This waits until
// that one has, and its writes can be seen.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, if it was launched for that, and get as far as its own wait.
DEVICE void hand_over() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE void exit_thread() { asm volatile("exit;" ::: "memory"); }

// A barrier in shared memory. Unlike a named barrier, it lets some warps arrive while others wait, a
// block can have any number, and a waiter can give up.
struct Barrier {
  u64 state;

  DEVICE u32 address() const { return (u32)__cvta_generic_to_shared(&state); }

  DEVICE void init(u32 arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" :: "r"(address()), "r"(arrivals) : "memory");
  }

  // Arrives once for the whole warp, and releases its writes to the block.
  DEVICE void arrive() {
    __syncwarp();
    if (threadIdx.x % WARP == 0) {
      asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" :: "r"(address()) : "memory");
    }
  }

  // Whether the barrier has completed for the `round`-th time, counting from 0.
  DEVICE bool passed(u32 round) const {
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address()), "r"(round & 1) : "memory");
    return done;
  }

  // The same, after sleeping for a short while until it does.
  DEVICE bool passes_soon(u32 round) const {
#if __CUDA_ARCH__ >= 900
    u32 done;
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
                 : "=r"(done) : "r"(address()), "r"(round & 1) : "memory");
    return done;
#else
    return passed(round);
#endif
  }
};
