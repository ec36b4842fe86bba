"""The parts that need a GPU. Where NCCL takes part, one sweep interleaves the two engines."""

import ctypes
import statistics
import tempfile
import time
from collections import defaultdict

from bench import Bench, Result, best_times_us, speedups

SIZES = "--sizes 1K..256M:x8"
LARGEST_BYTES = 256 << 20
TRACING_TURNS = 5


def judged(what: str, ratios: dict[str, float], mean_target: float, least_target: float) -> list[Result]:
    mean, worst = statistics.geometric_mean(ratios.values()), min(ratios, key=lambda key: ratios[key])
    under = sum(ratio < least_target for ratio in ratios.values())
    return [
        Result(f"{what}: geometric mean of {len(ratios)}", f"{mean:.2f}×", f"{mean_target}×", mean >= mean_target),
        Result(f"{what}: the least ({worst})", f"{ratios[worst]:.2f}×, {under} under", f"{least_target}×", under == 0),
    ]


def like_for_like(bench: Bench) -> list[Result]:
    axes = f"--collectives allreduce,allgather,reducescatter --algorithms ring,tree --channels 2,8 {SIZES}"
    flags = f"{bench.both_engines()} {axes} --dtypes f32,bf16"
    rows = [row for ranks in (2, 8) for row in bench.rows(f"like-{ranks}-ranks", f"{flags} --ranks {ranks}")]
    return judged("Like for like", speedups(rows, "collective algorithm protocol channels ranks dtype bytes"), 1.5, 0.9)


def best_against_best(bench: Bench) -> list[Result]:
    axes = "--collectives allreduce,allgather,reducescatter,alltoall --algorithms auto,ring,tree,pat,direct"
    flags = f"{bench.both_engines()} {axes} --ranks 8 --channels 4,8,16 --buffers plain,symmetric {SIZES}"
    return judged("Best against best", speedups(bench.rows("best", flags), "collective bytes"), 2, 1)


def copy_time_us(size_bytes: int) -> float:
    """The median time of the driver's own copy within the GPU."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(name: str, *arguments: object) -> None:
        if code := getattr(cuda, name)(*arguments):
            raise RuntimeError(f"{name} failed with code {code}")

    context, source, target = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_uint64()
    call("cuInit", 0)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), 0)
    call("cuCtxSetCurrent", context)
    for buffer in (source, target):
        call("cuMemAlloc_v2", ctypes.byref(buffer), ctypes.c_size_t(size_bytes))
    samples_us, copies = [], 10
    for _ in range(7):
        began = time.perf_counter()
        for _ in range(copies):
            call("cuMemcpyDtoDAsync_v2", target, source, ctypes.c_size_t(size_bytes), None)
        call("cuCtxSynchronize")
        samples_us.append((time.perf_counter() - began) * 1e6 / copies)
    call("cuDevicePrimaryCtxRelease_v2", 0)
    return statistics.median(samples_us)


def memory_floor(bench: Bench) -> list[Result]:
    flags = "--engine native --ranks 8 --algorithms direct --protocols simple --channels 16 --sizes 256M"
    flags += " --launch graph --trace off"
    time_us = best_times_us(bench.rows("floor", flags), "bytes")[str(LARGEST_BYTES)]
    floor_us = bench.kept("floor-copy-us", lambda: copy_time_us(8 * LARGEST_BYTES))
    share = floor_us / time_us
    figure = f"{share:.0%} ({time_us:,.0f} µs, and {floor_us:,.0f} for the copy)"
    return [Result("All-reduce of 256 MiB on 8 ranks, against the memory floor", figure, "85%", share >= 0.85)]


def per_multiprocessor(bench: Bench) -> list[Result]:
    flags = f"{bench.both_engines()} --ranks 2 --algorithms ring,tree,direct --channels 1,2,4 --sizes 256M"
    rows = bench.rows("per-sm", flags)
    best, ring = (
        speedups(some, "channels").values() for some in (rows, [it for it in rows if it["algorithm"] == "ring"])
    )
    figures = [", ".join(f"{ratio:.2f}×" for ratio in ratios) for ratios in (best, ring)]
    what = "Bandwidth on 1, 2 and 4 SMs at 256 MiB on 2 ranks, each side's best"
    return [Result(what, f"{figures[0]} (ring alone: {figures[1]})", "1.5×", min(best) >= 1.5)]


def tracing_cost(bench: Bench) -> list[Result]:
    flags = "--engine native --ranks 8 --algorithms ring,tree --channels 8 --sizes 1K,4M,32M,256M"
    flags += " --launch graph --cell-time 250ms"
    times_us: dict[tuple[str, str, str], list[float]] = defaultdict(list)
    for turn in range(TRACING_TURNS):
        for mode in ("off", "timed"):
            for row in bench.rows(f"tracing-{mode}-{turn}", f"{flags} --trace {mode}"):
                times_us[mode, row["bytes"], row["cell"]].append(float(row["time_us"]))

    results = []
    for what, sizes_bytes, limit in [
        ("at 1 KiB", [1 << 10], 0.04),
        ("at 4 MiB", [4 << 20], 0.015),
        ("from 32 MiB", [32 << 20, LARGEST_BYTES], 0.015),
    ]:
        costs = [
            statistics.median(traced_us) / statistics.median(times_us["off", size, cell]) - 1
            for (mode, size, cell), traced_us in times_us.items()
            if mode == "timed" and int(size) in sizes_bytes
        ]
        figure = f"{statistics.median(costs):.1%} (the most of {len(costs)} cells: {max(costs):.1%})"
        results.append(Result(f"Timing every step, {what}", figure, f"{limit:.1%}", max(costs) < limit))
    return results


def sweep_time(bench: Bench) -> list[Result]:
    flags = "--engine native --ranks 8 --algorithms ring,tree --channels 1..16 --sizes 1K..16M --placements out,in"

    def measure() -> dict[str, list[float]]:
        with tempfile.TemporaryDirectory() as cache:
            # The driver keeps a cache of its own.
            empty = {"COLLBENCH_CACHE": cache, "CUDA_CACHE_DISABLE": "1"}
            cold = bench.first_row_seconds(flags, empty)
            return {"cold": [cold], "warm": [bench.sweep(f"sweep-{run}", flags, environment=empty) for run in (1, 2)]}

    seconds = bench.kept("sweep-seconds", measure)
    first, second = (best_times_us(bench.rows(f"sweep-{run}"), "cell") for run in (1, 2))
    close = sum(abs(second[cell] / time_us - 1) <= 0.05 for cell, time_us in first.items())
    warm, cold = seconds["warm"], seconds["cold"][0]
    return [
        Result(
            f"{len(first)} cells, checked and traced",
            " and ".join(f"{it:.1f} s" for it in warm),
            "7 s",
            max(warm) <= 7,
        ),
        Result("Of those, within 5% in the second run", f"{close / len(first):.0%}", "90%", close >= 0.9 * len(first)),
        Result("Their first row, with a cold kernel cache", f"{cold:.1f} s", "5 s", cold < 5),
    ]
