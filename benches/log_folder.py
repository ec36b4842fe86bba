#!/usr/bin/env python3
"""Times `collbench explain` on a made-up log for each pair of 142 nodes, which form two sets.

benches/log_folder.py [COLLBENCH]
"""

import itertools
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

NODES = 142
SIZES = [2**power for power in range(25, 35)]


def test(program: str, hosts: tuple[int, int], blocks: int, bus_factor: float, busbw: float) -> str:
    lines = [
        f"# Collective test starting: {program}",
        f"# nThread 1 nGpus 1 minBytes {SIZES[0]} maxBytes {SIZES[-1]} step: 2(factor) warmup iters: 5 iters: 20",
    ]
    for rank in range(16):
        place = f"on gpu{hosts[rank // 8]:03} device  {rank % 8} [0000:{rank % 8:02}:00]"
        lines.append(f"#  Rank {rank:2} Group  0 Pid 338393 {place} NVIDIA H100 80GB HBM3")
    lines.append("#  size  count  type  redop  root" + "  time  algbw  busbw  #wrong" * 2)
    for size in SIZES:
        line = f"{size:12}  {size // 4 // blocks:12}     float     sum      -1"
        for _ in range(2):
            algbw = busbw / bus_factor * random.gauss(1, 0.005)
            line += f"  {size / algbw / 1e3:9.2f}  {algbw:6.2f}  {algbw * bus_factor:6.2f}       0"
        lines.append(line)
    return "\n".join([*lines, "# Out of bounds values : 0 OK\n"])


with tempfile.TemporaryDirectory() as folder:
    random.seed(1)
    for a, b in itertools.combinations(range(NODES), 2):
        alltoall = test("alltoall_perf", (a, b), 16, 15 / 16, 80 if a % 2 == b % 2 else 40)
        Path(folder, f"{a}-{b}.log").write_text(alltoall + test("all_reduce_perf", (a, b), 1, 30 / 16, 360))
    program = sys.argv[1] if len(sys.argv) > 1 else "target/release/collbench"
    start = time.monotonic()
    text = subprocess.run([program, "explain", folder], check=True, capture_output=True, text=True).stdout
    print(f"{time.monotonic() - start:.1f} s: {text.splitlines()[0]}")
