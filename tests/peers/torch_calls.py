"""Checks PyTorch's calls on whichever libnccl is loaded. All ranks use GPU 0.

LD_PRELOAD=libnccl.so torchrun --master-addr 127.0.0.1 --nproc-per-node 4 torch_calls.py
"""

import os
import time

import torch
import torch.distributed as dist

GPU = torch.device("cuda", 0)
torch.cuda.set_device(GPU)
dist.init_process_group("nccl", device_id=GPU)
RANK, RANKS = dist.get_rank(), dist.get_world_size()
EVERYONE = range(RANKS)


def values(rank, count, dtype=torch.int32):
    """Small enough for their sums to be exact in every type."""
    return ((torch.arange(count, device=GPU) * 7 + rank * 3) % 11).to(dtype)


def total(ranks, count, dtype=torch.int32):
    return sum(values(rank, count, dtype) for rank in ranks)


def same(found, expected):
    assert torch.equal(found, expected), f"rank {RANK}: {(found != expected).sum()} of {found.numel()} differ"


def collectives():
    for dtype in (torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64):
        for count in (1, 777, 100_003, 3_000_001):
            # One element in, so that the buffer is not aligned.
            own = torch.cat([values(0, 1, dtype), values(RANK, count, dtype)])[1:]
            dist.all_reduce(own)
            same(own, total(EVERYONE, count, dtype))
            whole = torch.empty(RANKS * count, device=GPU, dtype=dtype)
            dist.all_gather_into_tensor(whole, values(RANK, count, dtype))
            same(whole, torch.cat([values(rank, count, dtype) for rank in EVERYONE]))
            dist.reduce_scatter_tensor(own, values(RANK, RANKS * count, dtype))
            same(own, total(EVERYONE, RANKS * count, dtype).chunk(RANKS)[RANK])
            dist.all_to_all_single(whole, values(RANK, RANKS * count, dtype))
            same(whole, torch.cat([values(rank, RANKS * count, dtype).chunk(RANKS)[RANK] for rank in EVERYONE]))
            own = values(RANK, count, dtype)
            dist.broadcast(own, 1)
            same(own, values(1, count, dtype))
    own = values(RANK, 999, torch.float32) * RANKS
    dist.all_reduce(own, dist.ReduceOp.AVG)
    torch.testing.assert_close(own, total(EVERYONE, 999, torch.float32))
    names = [None] * RANKS
    dist.all_gather_object(names, "x" * RANK)
    assert names == ["x" * rank for rank in EVERYONE]
    dist.barrier()


def uneven_all_to_all():
    def count(source, target):
        return (source * 5 + target) % 3 * 70_001

    received = [torch.empty(count(rank, RANK), device=GPU, dtype=torch.int32) for rank in EVERYONE]
    dist.all_to_all(received, [values(RANK + rank, count(RANK, rank)) for rank in EVERYONE])
    for rank in EVERYONE:
        same(received[rank], values(RANK + rank, count(rank, RANK)))


def sends_and_receives():
    before, after = (RANK - 1) % RANKS, (RANK + 1) % RANKS
    received = values(RANK, 5_000_000)
    if RANK > 0:
        dist.recv(received, before)
    if after > 0:
        dist.send(received, after)
    same(received, values(0, 5_000_000))
    shift = [dist.P2POp(dist.isend, values(RANK, 5_000_000), after), dist.P2POp(dist.irecv, received, before)]
    for work in dist.batch_isend_irecv(shift):
        work.wait()
    same(received, values(before, 5_000_000))


def coalesced_calls():
    buffers = [values(RANK, count) for count in range(1, 400_000, 9_973)]
    with dist._coalescing_manager(device=GPU):
        for buffer in buffers:
            dist.all_reduce(buffer)
    for buffer in buffers:
        same(buffer, total(EVERYONE, buffer.numel()))


def groups_and_splits():
    halves = [list(range(first, RANKS, 2)) for first in (0, 1)]
    made = [dist.new_group(half) for half in halves][RANK % 2]
    buffers = [values(RANK, 1_000_000) for _ in range(2)]
    groups = [made, dist.split_group(split_ranks=halves)]
    for work in [dist.all_reduce(it, group=group, async_op=True) for it, group in zip(buffers, groups, strict=True)]:
        work.wait()
    for buffer in buffers:
        same(buffer, total(halves[RANK % 2], 1_000_000))


def graphs():
    own, whole = values(RANK, 54_321), values(RANK, RANKS * 54_321)
    graph = torch.cuda.CUDAGraph()
    # The all-gather's first call of this size is the captured one.
    with torch.cuda.graph(graph):
        dist.all_reduce(own)
        dist.all_gather_into_tensor(whole, own + RANK)
    for turn in range(5):
        own.copy_(values(RANK + turn, 54_321))
        graph.replay()
        between = values(RANK, 10)
        dist.all_reduce(between)
        same(between, total(EVERYONE, 10))
        same(whole, torch.cat([total(range(turn, turn + RANKS), 54_321) + rank for rank in EVERYONE]))


def calls_that_follow_each_other_in_a_graph():
    """Each kernel starts beside the one before, and reads its result. A product in between fills the GPU."""
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        in_window = values(RANK, 1 << 20)
    dist.group.WORLD._get_backend(GPU).register_mem_pool(pool, symm=True)
    square = torch.ones(4096, 4096, device=GPU, dtype=torch.bfloat16)
    square @ square
    counts = [3, 256, 5000, 30_001, 256, 1 << 20, 70_000, 3]
    for own in (values(RANK, 1 << 20), in_window):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for count in counts:
                dist.all_reduce(own[:count])
                dist.all_reduce(own[:count])
                if count == 5000:
                    square @ square
        for turn in range(20):
            own.copy_(values(RANK + turn, 1 << 20))
            graph.replay()
            expected = total(range(turn, turn + RANKS), 1 << 20)
            sums = sum(2 * (torch.arange(1 << 20, device=GPU) < count) for count in counts)
            same(own, (expected * RANKS ** (sums - 1)).int())
    dist.group.WORLD._get_backend(GPU).deregister_mem_pool(pool)


def abort():
    """The last rank never comes. The others' kernels must end all the same, and the job go on."""
    group = dist.new_group()
    dist.all_reduce(values(RANK, 8), group=group)
    torch.cuda.synchronize()
    if RANK < RANKS - 1:
        dist.all_reduce(values(RANK, 8), group=group, async_op=True)
    time.sleep(0.3)
    dist.distributed_c10d._abort_process_group(group)
    torch.cuda.synchronize()
    own = values(RANK, 8)
    dist.all_reduce(own)
    same(own, total(EVERYONE, 8))


CHECKS = [collectives, uneven_all_to_all, sends_and_receives, coalesced_calls, groups_and_splits, graphs]
for check in [*CHECKS, calls_that_follow_each_other_in_a_graph, abort]:
    began = time.monotonic()
    check()
    if RANK == 0:
        os.write(1, f"{check.__name__}: passed in {time.monotonic() - began:.1f} s\n".encode())
dist.destroy_process_group()
