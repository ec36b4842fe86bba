"""Compares the NCCL engine's times with those of a plain C program that shares no code with it."""

import os
import subprocess
import tempfile
from pathlib import Path

from bench import Bench, Result, best_times_us

SIZES_BYTES = [1 << 10, 64 << 10, 512 << 10, 4 << 20, 32 << 20, 256 << 20]
TOLERANCE = 0.15
# The plain program stays on one set of buffers, and runs at least 30 operations without lining the ranks up.
PLAIN_METHOD = "--rotate off --batch 30"
# Each sweep's ranks, algorithms, protocols and channels.
SWEEPS = [(2, "ring", "ll,simple", 8), (8, "ring", "ll,ll128,simple", 8), (8, "tree,auto", "auto", 16)]
SHARED_GPU = {
    "CUDA_DEVICE_MAX_CONNECTIONS": "32",
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
}


def plain_times_us(nccl_lib: str | None) -> dict[str, float]:
    linking = ["-l:libnccl.so.2"]
    if nccl_lib:
        folder = Path(nccl_lib) if Path(nccl_lib).is_dir() else Path(nccl_lib).parent
        linking += [f"-I{folder}/../include", f"-L{folder}", f"-Xlinker=-rpath={folder},--disable-new-dtags"]
    times_us = {}
    with tempfile.TemporaryDirectory() as scratch:
        program, source = f"{scratch}/nccl_allreduce", Path(__file__).with_name("nccl_allreduce.c")
        subprocess.run(["nvcc", "-O2", source, *linking, "-o", program], check=True)
        for ranks, algorithms, protocols, channels in SWEEPS:
            for algorithm in algorithms.split(","):
                for protocol in protocols.split(","):
                    chosen = {"NCCL_ALGO": algorithm, "NCCL_PROTO": protocol}
                    chosen |= {f"NCCL_{limit}_NCHANNELS": str(channels) for limit in ("MIN", "MAX")}
                    environment = os.environ | SHARED_GPU | {name: it for name, it in chosen.items() if it != "auto"}
                    command = [program, str(ranks), *map(str, SIZES_BYTES)]
                    lines = subprocess.check_output(command, env=environment, timeout=60).split()
                    for size, line in zip(SIZES_BYTES, lines, strict=True):
                        times_us[f"{ranks} {algorithm} {protocol} {size}"] = float(line)
    return times_us


def swept_times_us(bench: Bench, name: str, method: str) -> dict[str, float]:
    library = f" --nccl-lib {bench.nccl_lib}" if bench.nccl_lib else ""
    common = f"--engine nccl{library} --launch graph --trace off --sizes {','.join(map(str, SIZES_BYTES))}"
    rows = []
    for ranks, algorithms, protocols, channels in SWEEPS:
        axes = f"--ranks {ranks} --algorithms {algorithms} --protocols {protocols} --channels {channels}"
        rows += bench.rows(f"nccl-{name}-{ranks}-ranks-{channels}-channels", f"{common} {axes} {method}")
    return best_times_us((row for row in rows if row["channels"] != "auto"), "ranks algorithm protocol bytes")


def against_plain_program(bench: Bench) -> list[Result]:
    same_us, default_us = swept_times_us(bench, "alike", PLAIN_METHOD), swept_times_us(bench, "default", "")
    plain_us = bench.kept("nccl-plain-us", lambda: plain_times_us(bench.nccl_lib))

    def furthest(times_us: dict[str, float]) -> tuple[float, str]:
        gaps = {cell: times_us[cell] / time_us - 1 for cell, time_us in plain_us.items()}
        cell = max(gaps, key=lambda cell: abs(gaps[cell]))
        return gaps[cell], f"{gaps[cell]:+.0%} ({cell})"

    gap, words = furthest(same_us)
    what = f"NCCL's times against a plain program's: the furthest of {len(plain_us)}"
    return [Result(what, f"{words}; by default, {furthest(default_us)[1]}", f"{TOLERANCE:.0%}", abs(gap) <= TOLERANCE)]
