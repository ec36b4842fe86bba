"""A PyTorch job whose ranks are forked from this process, which saves each run the import of PyTorch.

The ranks share GPU 0, and do what the benchmark asks of them, one method of `Rank` at a time.
"""

import gc
import multiprocessing
import os
import runpy
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch._dynamo  # An optimizer would import it in every rank.
import torch.distributed as dist

RANKS = 4
LONGEST_ANSWER_S = 15
# Blocks that wait for each other must all be on the GPU, and this leaves room for four jobs.
os.environ["NCCL_MAX_NCHANNELS"] = "8"


class Rank:
    def __init__(self, number: int, train: dict[str, Any]) -> None:
        self.number, self.train = number, train
        self.step: Callable[[], object] | None = None

    def join(self, kind: str, store: Path, variables: dict[str, str]) -> None:
        """Makes the communicators and the model. In `variables`, which name the plugin, `%r` is the rank."""
        os.environ.update({name: value.replace("%r", str(self.number)) for name, value in variables.items()})
        dist.init_process_group("nccl", init_method=store.as_uri(), rank=self.number, world_size=RANKS)
        torch.manual_seed(0)
        with torch.device("cuda"):
            step = self.train["mixed"]() if kind == "mixed" else self.train["data_parallel"](kind)
        self.step = lambda: dist.all_reduce(step())
        self.run(2)

    def run(self, steps: int, late_rank: int | None = None, late_s: float = 0) -> list[float]:
        """Gives the seconds of each step."""
        assert self.step
        times = []
        for _ in range(steps):
            start = time.perf_counter()
            # A sleep would be longer than asked.
            while self.number == late_rank and time.perf_counter() < start + late_s:
                pass
            self.step()
            torch.cuda.synchronize()
            times.append(time.perf_counter() - start)
        return times

    def capture(self) -> None:
        """From now on a step is the replay of a CUDA graph. DDP refuses in its first 11 steps, and each hundredth."""
        assert self.step
        graph, step = torch.cuda.CUDAGraph(), self.step
        graph.capture_begin(capture_error_mode="thread_local")
        step()
        graph.capture_end()
        # The graph uses the model, which lives as long as the eager step.
        self.step = lambda: (graph.replay(), step)
        self.run(1)

    def hang(self, fault: str, faulty_rank: int) -> None:
        if self.number != faulty_rank:
            self.run(1)
        elif fault == "swap":
            dist.all_gather_into_tensor(torch.empty(RANKS << 20, device="cuda"), torch.ones(1 << 20, device="cuda"))

    def leave(self) -> None:
        self.step = None
        gc.collect()
        dist.destroy_process_group()


def serve(rank: Rank, requests: Connection, has_mps: bool) -> None:
    if not has_mps:
        os.environ.pop("CUDA_MPS_PIPE_DIRECTORY", None)
    torch.cuda.set_device(0)
    # A capture cannot be on the default stream.
    torch.cuda.set_stream(torch.cuda.Stream())
    while True:
        method, arguments = requests.recv()
        requests.send(method(rank, *arguments))


class Job:
    def __init__(self, train: Path, has_mps: bool = True) -> None:
        functions, fork = runpy.run_path(str(train)), multiprocessing.get_context("fork")
        self.stores = tempfile.TemporaryDirectory()
        self.processes, self.pipes, self.joins = [], [], 0
        for number in range(RANKS):
            ours, theirs = fork.Pipe()
            process = fork.Process(target=serve, args=(Rank(number, functions), theirs, has_mps), daemon=True)
            process.start()
            theirs.close()
            self.processes.append(process)
            self.pipes.append(ours)

    def ask(self, method: Callable[..., object], *arguments: object) -> None:
        for pipe in self.pipes:
            pipe.send((method, arguments))

    def ask_to_join(self, kind: str, variables: dict[str, str]) -> None:
        self.joins += 1
        self.ask(Rank.join, kind, Path(self.stores.name, str(self.joins)), variables)

    def answer(self) -> list[float]:
        """Rank 0's, once all have answered."""
        if not all(pipe.poll(LONGEST_ANSWER_S) for pipe in self.pipes):
            raise TimeoutError("a rank does not answer")
        answers = [pipe.recv() for pipe in self.pipes]
        return answers[0] or []

    def run(self, steps: int, late_rank: int | None = None, late_s: float = 0) -> list[float]:
        self.ask(Rank.run, steps, late_rank, late_s)
        return self.answer()


def ask_all(jobs: list[Job], method: Callable[..., object] | None = None, *arguments: object) -> None:
    """The jobs work at the same time. Without a method it waits for what they were asked before."""
    if method:
        for job in jobs:
            job.ask(method, *arguments)
    for job in jobs:
        job.answer()


def end_all() -> None:
    ranks = multiprocessing.active_children()
    for rank in ranks:
        rank.kill()
    for rank in ranks:
        rank.join()
