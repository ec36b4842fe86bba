"""The parts that run on two cores. The machine may be noisy, so the two sides take turns and medians are compared."""

import json
import os
import shutil
import socket
import statistics
import subprocess
import tempfile
from pathlib import Path

from bench import Bench, Result, best_times_us

TURNS = 5
ZERO_COPY_TURNS = 3


def on_two_cores() -> list[str]:
    return ["taskset", "-c", ",".join(str(core) for core in sorted(os.sched_getaffinity(0))[:2])]


def open_mpi(tool: str) -> str:
    return shutil.which(f"{tool}.openmpi") or tool


def against_open_mpi(bench: Bench) -> list[Result]:
    sizes = {"64 KiB": 64 << 10, "64 MiB": 64 << 20}
    launcher = [*on_two_cores(), open_mpi("mpirun"), "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    launcher += ["--bind-to", "core:overload-allowed", "--mca", "pml", "ob1", "--mca", "btl", "self,vader"]
    flags = "--backend cpu --algorithms auto --channels auto --sizes 64K,64M --trace off --cell-time 200ms"

    def measure() -> list[dict[str, float]]:
        with tempfile.TemporaryDirectory() as scratch:
            program, source = f"{scratch}/mpi_allreduce", Path(__file__).with_name("mpi_allreduce.c")
            subprocess.run([open_mpi("mpicc"), "-O2", source, "-o", program], check=True)
            turns = []
            for turn in range(TURNS):
                bench.sweep(f"cpu-allreduce-{turn}", flags, prefix=launcher)
                turns.append(
                    {str(it): float(subprocess.check_output([*launcher, program, str(it)])) for it in sizes.values()}
                )
            return turns

    theirs = bench.kept("open-mpi-us", measure)
    ours = [best_times_us(bench.rows(f"cpu-allreduce-{turn}"), "bytes") for turn in range(TURNS)]
    results = []
    for name, size in sizes.items():
        our_us, their_us = (statistics.median(turn[str(size)] for turn in side) for side in (ours, theirs))
        figure = f"{their_us / our_us:.2f}× ({our_us:,.1f} µs against {their_us:,.1f})"
        results.append(
            Result(f"CPU all-reduce of {name} on 2 ranks, against Open MPI", figure, "1.5×", their_us >= 1.5 * our_us)
        )
    return results


def iperf3_gb_s() -> float:
    """The mean rate of the two directions, both busy at once as in a send/receive between two ranks."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        common = [*on_two_cores(), "iperf3", "-p", str(probe.getsockname()[1])]
    with subprocess.Popen([*common, "-s", "-1", "-B", "127.0.0.1", "--forceflush"], stdout=subprocess.PIPE) as server:
        try:
            next(line for line in server.stdout or [] if b"listening" in line)
            report = json.loads(subprocess.check_output([*common, "-c", "127.0.0.1", "--bidir", "-t", "1", "-J"]))
        finally:
            server.kill()
    rates: list[float] = [
        report["end"][key]["bits_per_second"] for key in ("sum_received", "sum_received_bidir_reverse")
    ]
    return statistics.mean(rates) / 8e9


def against_iperf3(bench: Bench) -> list[Result]:
    flags = "--backend cpu --ranks 2 --virtual-nodes 2 --collectives sendrecv --algorithms auto --channels auto"

    def measure() -> list[float]:
        turns = []
        for turn in range(TURNS):
            bench.sweep(
                f"cpu-proxy-{turn}", f"{flags} --sizes 64M --trace off --cell-time 500ms", prefix=on_two_cores()
            )
            turns.append(iperf3_gb_s())
        return turns

    theirs = statistics.median(bench.kept("iperf3-gb-s", measure))
    ours = statistics.median(float(bench.rows(f"cpu-proxy-{turn}")[0]["algbw_gb_s"]) for turn in range(TURNS))
    figure = f"{ours / theirs:.0%} ({ours:.2f} GB/s each way against {theirs:.2f})"
    return [Result("CPU send/receive of 64 MiB through the proxy, against iperf3", figure, "70%", ours >= 0.7 * theirs)]


def zero_copy_gain(bench: Bench) -> list[Result]:
    """Registered buffers against FIFOs of the default size and of one whose slots are as long as a parcel."""
    flags = "--backend cpu --ranks 2 --virtual-nodes 2 --collectives allreduce,allgather,broadcast,sendrecv"
    flags += " --algorithms ring,direct --protocols simple --channels 1 --sizes 64M --trace off --cell-time 200ms"
    sides = {
        "registered": ("registered", {}),
        "staged": ("plain", {}),
        "long-slots": ("plain", {"NCCL_BUFFSIZE": str(8 << 20)}),
    }

    def times_us(transport: str, side: str, turn: int) -> dict[str, float]:
        name, (buffers, settings) = f"zero-copy-{transport}-{side}-{turn}", sides[side]
        if not (bench.out / f"{name}.csv").exists():
            arguments = f"{flags} --transport {transport} --buffers {buffers}"
            bench.sweep(name, arguments, on_two_cores(), {"FI_PROVIDER": "tcp", **settings})
        rows = [row for row in bench.rows(name) if (row["algorithm"] == "ring") != (row["collective"] == "sendrecv")]
        if any(("zero copy" in row["note"]) != (side == "registered") for row in rows):
            raise RuntimeError(f"{name} did not take the path that it stands for")
        return best_times_us(rows, "collective")

    results = []
    for transport, words in {"tcp": "TCP", "fabric": "libfabric's tcp provider"}.items():
        turns = [{side: times_us(transport, side, turn) for side in sides} for turn in range(ZERO_COPY_TURNS)]
        for collective in turns[0]["registered"]:
            median_ms = {side: statistics.median(turn[side][collective] for turn in turns) / 1000 for side in sides}
            ours, theirs = median_ms["registered"], min(median_ms["staged"], median_ms["long-slots"])
            figure = f"{theirs / ours:.2f}× ({ours:.1f} ms against {theirs:.1f})"
            results.append(Result(f"Zero copy at 64 MiB on {words}: {collective}", figure, "1×", theirs >= ours))
    return results
