"""Times PyTorch's all-reduce on the loaded libnccl, plain and in a window, beside its symmetric-memory kernels.

    LD_PRELOAD=libnccl.so torchrun --nproc-per-node 4 benches/torch_allreduce.py [--dtype float32] [--sizes 1024 ...]

All ranks use GPU 0, so they need MPS. Each figure is microseconds for one call, of 50 in a CUDA graph.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from os import environ

import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory

CALLS, REPLAYS = 50, 9
GPU = torch.device("cuda", 0)


def microseconds(call: Callable[[], object]) -> float:
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(CALLS):
            call()
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    return float(statistics.median(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) * 1000 / CALLS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtype", nargs="+", default=["bfloat16"])
    parser.add_argument(
        "--sizes", nargs="+", type=int, default=[size << 10 for size in (1, 8, 64, 512, 2048, 4096, 32768)]
    )
    arguments = parser.parse_args()
    environ["TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES"] = "1"
    torch.cuda.set_device(GPU)
    dist.init_process_group("nccl", device_id=GPU)
    world, room = dist.group.WORLD, partial(torch.zeros, max(arguments.sizes), dtype=torch.uint8, device=GPU)

    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        in_window = room()
    world._get_backend(GPU).register_mem_pool(pool, symm=True)
    shared = symmetric_memory.empty(max(arguments.sizes), dtype=torch.uint8, device=GPU).zero_()
    symmetric_memory.rendezvous(shared, world.group_name)
    on_shared = {"reduce_op": "sum", "group_name": world.group_name}
    ways = {
        "plain": (dist.all_reduce, room()),
        "window": (dist.all_reduce, in_window),
        "one-shot": (partial(torch.ops.symm_mem.one_shot_all_reduce, **on_shared), shared),
        "two-shot": (partial(torch.ops.symm_mem.two_shot_all_reduce_, **on_shared), shared),
    }
    for dtype in arguments.dtype:
        rows = {
            name: [microseconds(partial(call, memory[:size].view(getattr(torch, dtype)))) for size in arguments.sizes]
            for name, (call, memory) in ways.items()
        }
        gains = [min(one, two) / ours for ours, one, two in zip(*list(rows.values())[1:], strict=True)]
        if dist.get_rank() == 0:
            print(f"{dtype:9}", *(f"{size:9}" for size in arguments.sizes))
            for name, row in {**rows, "gain": gains}.items():
                print(f"{name:9}", *(f"{value:9.2f}" for value in row))
            print(f"The window's gain is {statistics.geometric_mean(gains):.2f} in the geometric mean.", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
