#!/usr/bin/env python3
"""Measures collbench against its speed targets, and prints the figures of docs/performance.md.

Raw rows go to the output folder. What is already there is not measured again, so a published folder gives its
table on any machine. The part `nccl` needs nvcc, and the CPU parts Open MPI with its headers, iperf3 and libfabric.
"""

import argparse
from pathlib import Path

import agreement
import cpu
import gpu
from bench import Bench

PARTS = {
    "like": gpu.like_for_like,
    "best": gpu.best_against_best,
    "floor": gpu.memory_floor,
    "per-sm": gpu.per_multiprocessor,
    "tracing": gpu.tracing_cost,
    "sweep": gpu.sweep_time,
    "nccl": agreement.against_plain_program,
    "mpi": cpu.against_open_mpi,
    "proxy": cpu.against_iperf3,
    "zero-copy": cpu.zero_copy_gain,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for raw rows")
    parser.add_argument("--collbench", default="collbench", help="the binary, built for release")
    parser.add_argument("--nccl-lib", help="NCCL 2.30 or later, if that is not the one installed")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    arguments = parser.parse_args()
    arguments.out.mkdir(parents=True, exist_ok=True)
    bench = Bench(arguments.collbench, arguments.nccl_lib, arguments.out)
    print("| What | Measured | Target | Met |\n|---|---|---|---|", flush=True)
    for part in arguments.parts:
        for result in PARTS[part](bench):
            print(
                f"| {result.what} | {result.figure} | {result.target} | {'yes' if result.is_met else '**no**'} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
