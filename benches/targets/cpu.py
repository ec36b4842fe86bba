"""The parts that run on two cores. The machine may be noisy, so the two sides take turns and medians are compared."""

import itertools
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
    """Both kinds of buffers take turns in one sweep. Each gets its best of the default FIFO and one of 1 MiB slots."""
    common = "--backend cpu --ranks 2 --virtual-nodes 2 --protocols simple --channels 1 --sizes 64M --trace off"
    common += " --buffers plain,registered --cell-time 500ms"
    cells = {"ring": "allreduce,allgather,broadcast", "direct": "sendrecv"}
    fifos = {"default": {}, "long": {"NCCL_BUFFSIZE": str(8 << 20)}}
    results = []
    for transport, words in {"tcp": "TCP", "fabric": "libfabric's tcp provider"}.items():
        rows = []
        for algorithm, fifo in itertools.product(cells, fifos):
            name = f"zero-copy-{transport}-{algorithm}-{fifo}"
            if not (bench.out / f"{name}.csv").exists():
                flags = f"{common} --transport {transport} --algorithms {algorithm} --collectives {cells[algorithm]}"
                bench.sweep(name, flags, on_two_cores(), {"FI_PROVIDER": "tcp", **fifos[fifo]})
            rows += bench.rows(name)
        if any(("zero copy" in row["note"]) != (row["buffers"] == "registered") for row in rows):
            raise RuntimeError(f"a cell on {words} did not take the path that it stands for")
        best_us = best_times_us(rows, "collective buffers")
        for collective in ",".join(cells.values()).split(","):
            staged_ms, direct_ms = (best_us[f"{collective} {buffers}"] / 1000 for buffers in ("plain", "registered"))
            figure = f"{staged_ms / direct_ms:.2f}× ({direct_ms:.1f} ms against {staged_ms:.1f})"
            what = f"CPU {collective} of 64 MiB on {words}: zero copy against staging"
            results.append(Result(what, figure, "1×", staged_ms >= direct_ms))
    return results
