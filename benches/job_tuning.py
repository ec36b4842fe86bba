"""Records a PyTorch job, tunes for it, and runs it again with the written files. Prints a row for each case.

    python benches/job_tuning.py COLLBENCH LIBNCCL TRAIN_PY SCRATCH ddp:node fsdp:sockets:--budget=60s

A case is a kind of job, `node` or `sockets`, and any flags for the search. The ranks share one GPU under MPS.
`TRAIN_PY KIND --steps N [--records DIR]` runs one rank, and on rank 0 prints "median step X ms".
"""

import argparse
import json
import math
import multiprocessing
import os
import re
import runpy
import socket
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

RANKS, NODES, JOB_TIMEOUT_S = 4, 2, 45
STEPS = {"node": 80, "sockets": 25}
SHAPES = {"node": ["--channels", "8,16,24"], "sockets": ["--virtual-nodes", str(NODES)]}
SHARED_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_RUNTIME_CONNECT": "0",
    "NCCL_NVLS_ENABLE": "0",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
}
# All ranks' kernels must be resident together. The limit is in a file so that the advice can replace it.
SITE_CONF = "NCCL_MAX_NCHANNELS=24\n"
# Ranks are forked from a process that has imported these, which saves seconds in each run.
PRELOADED = ["__main__", "torch", "torch._dynamo", "torch.distributed.fsdp"]
# Student's t, from one degree of freedom.
STUDENT_95 = [12.71, 4.30, 3.18, 2.78, 2.57, 2.45, 2.36, 2.31, 2.26]


def interval(differences: list[float]) -> str:
    """Their mean, and its 95% interval."""
    mean, error = statistics.mean(differences), statistics.stdev(differences) / math.sqrt(len(differences))
    reach = STUDENT_95[len(differences) - 2] * error
    return f"{mean:.2f} ({mean - reach:.2f} to {mean + reach:.2f})"


def run_rank(command: list[str], environment: dict[str, str], output: Path) -> None:
    os.environ.update(environment)
    with output.open("a") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
    sys.argv = command
    runpy.run_path(command[0], run_name="__main__")


@dataclass
class Case:
    kind: str
    network: str
    folder: Path
    args: argparse.Namespace

    def step_ms(self, name: str, settings: dict[str, str], record: bool = False) -> float:
        """Runs the job once. Its logs go to the folder `name`."""
        folder, output = self.folder / name, self.folder / f"{name}.txt"
        folder.mkdir()
        flags = ["--records", str(folder)] if record else ["--steps", str(STEPS[self.network])]
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(RANKS), **settings}
        shared |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": str(folder / "nccl.%p.log")}
        ranks = []
        for rank in range(RANKS):
            own = {**shared, "RANK": str(rank), "LOCAL_RANK": "0"}
            if self.network == "sockets":
                own |= {"NCCL_HOSTID": f"node-{rank * NODES // RANKS}", "NCCL_NET": "Socket", "NCCL_MNNVL_ENABLE": "0"}
            command = [str(self.args.train_py), self.kind, *flags]
            ranks.append(multiprocessing.Process(target=run_rank, args=(command, own, output), daemon=True))
            ranks[-1].start()
        began = time.monotonic()
        for process in ranks:
            process.join(max(0, began + JOB_TIMEOUT_S - time.monotonic()))
            process.kill()
        found = re.search(r"median step ([\d.]+) ms", output.read_text())
        if not found:
            sys.exit(f"the job failed: see {folder}")
        print(f"{folder}: {found[1]} ms a step, {time.monotonic() - began:.1f} s in all", file=sys.stderr)
        return float(found[1])

    def tune(self, settings: dict[str, str], flags: list[str]) -> Path:
        command = [self.args.collbench, "sweep", "--tune", "--engine", "nccl", "--nccl-lib", self.args.libnccl]
        command += ["--ranks", str(RANKS), "--workload", self.folder / "records", "--buffers", "plain"]
        command += [*SHAPES[self.network], *flags, "--out", self.folder / "run"]
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"} | settings
        subprocess.run(command, env=environment, stdout=sys.stderr, check=False)
        return self.folder / "run" / "tuned"

    def row(self, flags: list[str]) -> str:
        self.folder.mkdir(parents=True)
        (self.folder / "nccl.conf").write_text(SITE_CONF)
        defaults = {**SHARED_GPU, "NCCL_CONF_FILE": str(self.folder / "nccl.conf")}
        self.step_ms("records", defaults, record=True)
        began = time.monotonic()
        files = self.tune(defaults, flags)
        search_s, advice = time.monotonic() - began, json.loads((files / "tune.json").read_text())
        tuned = {**SHARED_GPU, **advice["env"], "NCCL_CONF_FILE": str(files / "nccl.conf")}
        tuned["NCCL_TUNER_PLUGIN"] = str(files / "libnccl-tuner-collbench.so")
        times: dict[str, list[float]] = {"defaults": [], "tuned": []}
        for run in range(self.args.runs):
            # The two go first in turn, so that a host which drifts favours neither.
            for name, settings in [("defaults", defaults), ("tuned", tuned)][:: -1 if run % 2 else 1]:
                times[name].append(self.step_ms(f"{name}-{run}", settings))
        before_ms, after_ms = (statistics.mean(each) for each in times.values())
        saved = interval([before - after for before, after in zip(*times.values(), strict=True)])
        predicted = "{saved_ms_per_step:.2f} ({saved_ms_low:.2f} to {saved_ms_high:.2f})".format(**advice)
        advised = [f"{name}={value}" for name, value in advice["env"].items()]
        advised += [f"{advice['max_nchannels']} channels"] if advice["max_nchannels"] else []
        advised += [
            f"{rule['algorithm']} {rule['protocol']}" for rule in advice["rules"] if rule["algorithm"] != "auto"
        ]
        cells = [self.kind, self.network, f"{search_s:.0f} s", ", ".join(advised), f"{before_ms:.2f}"]
        return " | ".join([*cells, saved, predicted, f"{before_ms / after_ms:.2f}x"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ["collbench", "libnccl", "train_py", "scratch"]:
        parser.add_argument(name, type=lambda path: Path(path).resolve())
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--runs", type=int, choices=range(2, 11), default=8, help="of the job each way, in turns")
    args = parser.parse_args()
    # The last keeps an import from starting CUDA, which a forked process could then not use.
    os.environ.update(LD_PRELOAD=str(args.libnccl), OMP_NUM_THREADS="1", PYTORCH_NVML_BASED_CUDA_CHECK="1")
    multiprocessing.set_start_method("forkserver")
    multiprocessing.set_forkserver_preload(PRELOADED)
    print("| Job | Network | Search | Advice | Step, ms | Saved | Predicted | Gain |")
    for kind, network, *flags in (case.split(":") for case in args.cases):
        print(f"| {Case(kind, network, args.scratch / f'{kind}-{network}', args).row(flags)} |", flush=True)


if __name__ == "__main__":
    main()
