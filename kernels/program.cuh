// The flat program as the kernel reads it. `schedule/flat.rs` and `executor/cuda/image.rs` write it, and
// define the upper-case constants that are used here without a definition.
#pragma once
#include "ptx.cuh"

// Becomes one word of a step, once its pass and its port's count are known.
struct alignas(16) Item {
  u64 address;
  u64 first;
  u32 stride;
  u32 per_pass;
  u32 extra;
  u16 port;
  u8 kind;
  // The entry of the launch's addresses that is added to its own.
  u8 base;
};

// An operand, a post or a wait. The top bits of the address hold tags and a port.
struct alignas(16) Word {
  u64 tagged;
  u64 value;

  DEVICE u64 address() const { return tagged & ((1ull << PORT_SHIFT) - 1); }
  DEVICE u32 port() const { return (tagged >> PORT_SHIFT) & (MAX_PORTS - 1); }
  DEVICE bool flagged() const { return tagged & TAG_FLAGGED; }
  DEVICE bool scaled() const { return tagged & TAG_SCALED; }
};

// The first word of a step. Its moves follow, then its posts, then its waits.
struct alignas(16) StepHead {
  u16 words;
  u16 moves;
  u16 first_post;
  u16 posts;
  u32 lag;
  u16 fence;
  u16 extra_percent;
};

// The first word of a move. Its sources follow, then its destinations.
struct alignas(16) MoveHead {
  u32 bytes;
  u16 sources;
  u16 destinations;
  u16 form;
  u16 divide;
  u32 reduction;
};

// Stands before a loop's items, in the room of one.
struct alignas(16) LoopHead {
  u32 passes;
  u32 steps;
  u32 items;
  u32 unused[5];
};

// A count that outlives the launch, and the counter that is polled against it.
struct alignas(16) Port {
  u64 count_address;
  u64 poll_address;
  u64 advance;
  u64 stall_code;
};

// Offsets count bytes, from the block's image or from shared memory, which begins with a copy of it.
struct alignas(16) LaneHead {
  u32 first_warp;
  u32 workers;
  u32 steps;
  u32 ports;
  u32 ports_offset;
  u32 items_offset;
  u32 items_staged;
  u32 counts_offset;
  u32 index;
  u32 traced_steps;
  u64 trace_address;
};

// The lanes' heads follow it.
struct alignas(16) BlockHead {
  u8 lane_of_warp[32];
};

// When a step's waits ended and when it was posted, in ticks since its lane started.
struct alignas(16) Stamps {
  u32 dependency;
  u32 receive;
  u32 credit;
  u32 end;
  // The longest that any warp polled flags, and when the last one stopped.
  u32 polled;
  u32 arrival;
  u32 late_port;
  u32 unused;
};

// A place in a lane's queue. The step's words follow it.
struct alignas(16) Entry {
  // The prefetch warp has written the words; the step's waits are over; the workers have moved its data.
  Barrier resolved, cleared, moved, unused;
  Stamps stamps;
};

struct Arguments {
  u64 image_address;
  u32 block_stride;
  u32 staged_bytes;
  // In host memory: the flag that ends every wait, and this rank's heartbeat and stall reports.
  u64 abort_address;
  u64 status_address;
  // In device memory, so that a launch queued behind an aborted one can leave at no cost to the others.
  u64 dead_address;
  u32 flag_mask;
  u32 slot_bytes;
  u16 ranks;
  // Whether the next kernel in the stream fits beside this one.
  u16 hands_over;
  // Each lane's queue follows the staged bytes.
  u16 lanes_per_block;
  u16 entry_bytes;
  // Otherwise a relocatable program hands over after this many steps, unless that is 0.
  u64 hands_over_after;
};

// The further argument of a relocatable program. `executor/relocation.rs` describes it.
struct Relocation {
  u64 addresses[LAUNCH_ADDRESSES];
  u64 shape;
  u16 rank;
  u16 exchanging_ranks;
  u16 count;
  u16 is_unaligned;
};
