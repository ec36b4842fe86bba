"""Measures `collbench watch` on a real PyTorch job of 4 ranks, which share one GPU under MPS.

    python benches/watch/trials.py COLLBENCH TRAIN OUT [--inspector LIBRARY] [--sweep RUN --tuned DIR] TRIAL...

TRAIN is a script whose functions `data_parallel(KIND)` and `mixed()` each return a training step. A trial is one of
these, where KIND is `ddp`, `fsdp` or `mixed`:

    overhead:KIND   step time without a plugin, watched, and with each other plugin; eager and in a CUDA graph
    late:KIND       20 runs with a rank that is 10% of a step late, and 20 healthy ones
    hang:KIND       a pause of all ranks and then a hang, for each kind of fault. It does not use MPS
    rules:KIND      the calls against --sweep, with the tuner plugin in --tuned and without it
    nodes:KIND      the proxy's steps, with each rank as a node of its own

Each trial leaves its records, and what the watchers said, in a folder of OUT.
"""

import argparse
import http.client
import json
import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import TypeVar

from ranks import RANKS, Job, Rank, ask_all, end_all

WARM_UP_STEPS, TURN_STEPS, TURNS = 12, 5, {"eager": 50, "graph": 24}
JOBS_AT_ONCE, LATE_RUNS, LATE_STEPS, LATE_SHARE = 4, 20, 70, 0.1
THRESHOLD_S, PAUSE_S, LONGEST_HANG_S = 2, 4, 8
FAULTS = ["skip", "swap", "stop", "graph"]
START = time.monotonic()

Item = TypeVar("Item")


class Watcher:
    """`collbench watch` around a shell, which hands its variables to ranks that are already running."""

    def __init__(self, collbench: Path, out: Path, *flags: str) -> None:
        self.out, self.log = out, out.with_suffix(".txt")
        shell = 'echo "$NCCL_PROFILER_PLUGIN"; echo "$COLLBENCH_WATCH_FOLDER"; read -r code; exit "$code"'
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        command = [str(collbench), "watch", f"--listen={self.port}", f"--out={out}", *flags, "--", "sh", "-c", shell]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True
            )
        assert self.process.stdout
        names = ["NCCL_PROFILER_PLUGIN", "COLLBENCH_WATCH_FOLDER"]
        self.variables = {name: self.process.stdout.readline().strip() for name in names}

    def said(self) -> str:
        return self.log.read_text()

    def metrics(self) -> str:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=5)
        connection.request("GET", "/metrics")
        return connection.getresponse().read().decode()

    def end(self, code: int = 0) -> str:
        self.process.communicate(f"{code}\n")
        if len(list(self.out.glob("rank-*"))) != RANKS:
            raise RuntimeError(f"the watcher did not see every rank: {self.said()}")
        return self.said()


def overhead(options: argparse.Namespace, kind: str, out: Path) -> None:
    """Every plugin has a job. They take short turns, and each turn is set against the plain job's."""
    watcher = Watcher(options.collbench, out / "watch")
    plugins = {"none": {}, "watch": watcher.variables}
    plugins |= {path.stem: {"NCCL_PROFILER_PLUGIN": str(path)} for path in options.plugin}
    if options.inspector:
        # Its ranks would race to make the folder, and the losers would write nothing.
        (out / "inspector").mkdir()
        # As in its README.
        plugins["inspector"] = {
            "NCCL_PROFILER_PLUGIN": str(options.inspector),
            "NCCL_INSPECTOR_ENABLE": "1",
            "NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS": "500",
            "NCCL_INSPECTOR_DUMP_DIR": str(out / "inspector"),
        }
    jobs = {name: Job(options.train) for name in shuffled(list(plugins))}
    for name, job in jobs.items():
        job.ask_to_join(kind, plugins[name])
    ask_all([*jobs.values()])
    for launch in ["eager"] if kind == "fsdp" else TURNS:
        for job in jobs.values():
            if launch == "graph":
                ask_all([job], Rank.capture)
            job.run(WARM_UP_STEPS)
        turns: dict[str, list[list[float]]] = {name: [] for name in jobs}
        for _ in range(TURNS[launch]):
            for name in shuffled(list(jobs)):
                turns[name].append(jobs[name].run(TURN_STEPS))
        (out / f"{launch}.json").write_text(json.dumps(turns))
        steps_s = {name: [statistics.median(turn) for turn in own] for name, own in turns.items()}
        say(f"{launch}: a plain step takes {statistics.median(steps_s['none']) * 1e3:.3f} ms")
        for name in list(plugins)[1:]:
            added = [100 * (own / plain - 1) for own, plain in zip(steps_s[name], steps_s["none"], strict=True)]
            say(f"{launch}: {name} adds {median_with_interval(added)}%")
    end_all()
    watcher.end()


def late(options: argparse.Namespace, kind: str, out: Path) -> None:
    """Each run has a new watcher, new communicators and a new model. The jobs start together, and run in turn."""
    jobs = [Job(options.train) for _ in range(JOBS_AT_ONCE)]
    named = false_alarms = 0
    step_s = 0.0
    for first in range(0, 2 * LATE_RUNS, len(jobs)):
        batch = dict(zip(range(first, 2 * LATE_RUNS), shuffled(jobs), strict=False))
        watchers = {run: Watcher(options.collbench, out / f"run-{run}") for run in batch}
        for run, job in batch.items():
            job.ask_to_join(kind, watchers[run].variables)
        ask_all([*batch.values()])
        late_ranks = {run: run // 2 % RANKS if run % 2 else None for run in batch}
        for run, job in batch.items():
            own_s = statistics.median(job.run(LATE_STEPS, late_ranks[run], LATE_SHARE * step_s))
            step_s = step_s if run % 2 else own_s
            say(f"run {run}: late rank {late_ranks[run]}, step {own_s * 1e3:.3f} ms")
        ask_all([*batch.values()], Rank.leave)
        for run, watcher in watchers.items():
            said = watcher.end()
            named += re.findall(r"Rank (\d+) is late", said) == [str(late_ranks[run])]
            false_alarms += late_ranks[run] is None and "Rank" in said
        say(f"named alone: {named} of {(max(batch) + 1) // 2} late ranks. False alarms: {false_alarms}")


def hang(options: argparse.Namespace, kind: str, out: Path) -> None:
    """Rank N has fault N: it skips a step, makes another call, is stopped, or skips a graph's replay."""
    jobs = [Job(options.train, has_mps=False) for _ in FAULTS]
    flags = ["--hang-after", f"{THRESHOLD_S}s"]
    watchers = [Watcher(options.collbench, out / fault, *flags) for fault in FAULTS]
    for fault, job, watcher in zip(FAULTS, jobs, watchers, strict=True):
        # It can be captured at once, and steps are slow without MPS.
        job.ask_to_join("mixed" if fault == "graph" else kind, watcher.variables)
    ask_all(jobs)
    ask_all([jobs[FAULTS.index("graph")]], Rank.capture)
    say("all ranks pause")
    time.sleep(PAUSE_S)
    alarms = sum("stuck" in watcher.said() for watcher in watchers)
    say(f"{alarms} of {len(jobs)} watchers took a pause of {PAUSE_S} s for a hang")
    stopped = FAULTS.index("stop")
    pid = jobs[stopped].processes[stopped].pid
    assert pid
    os.kill(pid, signal.SIGSTOP)
    start = time.monotonic()
    for rank, fault in enumerate(FAULTS):
        jobs[rank].ask(Rank.hang, fault, rank)
    waiting = dict(enumerate(FAULTS))
    while waiting and time.monotonic() < start + LONGEST_HANG_S:
        time.sleep(0.05)
        for rank in [rank for rank in waiting if f"stuck on rank {rank}." in watchers[rank].said()]:
            say(f"{waiting.pop(rank)}: named {time.monotonic() - start - THRESHOLD_S:.2f} s after the threshold")
    for fault in waiting.values():
        say(f"{fault}: not named")
    end_all()
    for watcher in watchers:
        watcher.end(1)


def rules(options: argparse.Namespace, kind: str, out: Path) -> None:
    flags = ["--sweep", str(options.sweep), "--rules", str(options.tuned / "nccl_tuner.conf")]
    tuners = {"tuned": {"NCCL_TUNER_PLUGIN": str(options.tuned / "libnccl-tuner-collbench.so")}, "untuned": {}}
    jobs = {name: Job(options.train) for name in tuners}
    watchers = {name: Watcher(options.collbench, out / name, *flags) for name in tuners}
    for name, job in jobs.items():
        job.ask_to_join(kind, watchers[name].variables | tuners[name])
    ask_all([*jobs.values()])
    for job in jobs.values():
        job.run(LATE_STEPS)
    ask_all([*jobs.values()], Rank.leave)
    for name, watcher in watchers.items():
        say(f"{name}:\n{watcher.end()}")


def nodes(options: argparse.Namespace, kind: str, out: Path) -> None:
    job, watcher = Job(options.train), Watcher(options.collbench, out / "watch")
    job.ask_to_join(kind, watcher.variables | {"NCCL_HOSTID": "node%r"})
    job.answer()
    job.run(WARM_UP_STEPS)
    ask_all([job], Rank.leave)
    # The metrics are renewed twice a second.
    time.sleep(0.6)
    (out / "metrics.prom").write_text(metrics := watcher.metrics())
    say("\n".join(["rank 0:", *re.findall(r'^collbench_job_proxy.*rank="0".*', metrics, re.MULTILINE)]))
    watcher.end()


def median_with_interval(values: list[float]) -> str:
    """The interval is the bootstrap's, for 95%."""
    medians = [statistics.median(random.choices(values, k=len(values))) for _ in range(2000)]
    low, *_, high = statistics.quantiles(medians, n=40)
    return f"{statistics.median(values):.2f} ({low:.2f} to {high:.2f})"


def shuffled(items: list[Item]) -> list[Item]:
    return random.sample(items, len(items))


def say(text: str) -> None:
    print(f"{time.monotonic() - START:5.1f} s  {text}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ["collbench", "train", "out"]:
        parser.add_argument(name, type=absolute)
    parser.add_argument("trials", nargs="+")
    parser.add_argument("--inspector", type=absolute, help="NCCL's Inspector plugin")
    parser.add_argument("--plugin", type=absolute, action="append", default=[], help="another profiler plugin")
    parser.add_argument("--sweep", type=absolute, help="a sweep of NCCL on this machine")
    parser.add_argument("--tuned", type=absolute, help="what `collbench tune --out` wrote")
    options = parser.parse_args()
    trials = {trial.__name__: trial for trial in [overhead, late, hang, rules, nodes]}
    has_failed = False
    for number, trial in enumerate(options.trials):
        name, kind = trial.split(":")
        (out := options.out / f"{number}-{name}-{kind}").mkdir(parents=True)
        say(trial)
        try:
            trials[name](options, kind, out)
        except (EOFError, OSError, RuntimeError) as error:
            say(f"{trial} failed: {error!r}")
            has_failed = True
        end_all()
    sys.exit(has_failed)


def absolute(path: str) -> Path:
    return Path(path).absolute()


if __name__ == "__main__":
    main()
