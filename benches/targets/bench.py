"""What every part of the benchmark shares: running sweeps, keeping their rows, and stating a result."""

import csv
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, cast

Row = dict[str, str]
Figures = TypeVar("Figures")


@dataclass(frozen=True)
class Result:
    what: str
    figure: str
    target: str
    is_met: bool


@dataclass(frozen=True)
class Bench:
    collbench: str
    nccl_lib: str | None
    out: Path

    def both_engines(self) -> str:
        library = f" --nccl-lib {self.nccl_lib}" if self.nccl_lib else ""
        return f"--engine native,nccl{library} --launch graph --trace off"

    def sweep(
        self,
        name: str,
        flags: str,
        prefix: Sequence[str] = (),
        environment: Mapping[str, str] | None = None,
    ) -> float:
        """Runs a sweep, keeps its rows as NAME.csv, and returns the seconds that it took."""
        with tempfile.TemporaryDirectory() as scratch:
            command = [*prefix, self.collbench, "sweep", *flags.split(), "--out", f"{scratch}/run"]
            began = time.monotonic()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env={**os.environ, **(environment or {})})
            seconds = time.monotonic() - began
            shutil.copy(f"{scratch}/run/results.csv", self.out / f"{name}.csv")
        return seconds

    def first_row_seconds(self, flags: str, environment: Mapping[str, str]) -> float:
        """How long a sweep takes to put its first row on disk."""
        with tempfile.TemporaryDirectory() as scratch:
            rows, began = Path(scratch, "run/results.csv"), time.monotonic()
            command = [self.collbench, "sweep", *flags.split(), "--out", str(rows.parent)]
            with subprocess.Popen(command, stdout=subprocess.DEVNULL, env={**os.environ, **environment}) as sweep:
                while not (rows.exists() and rows.read_text().count("\n") > 1):
                    if sweep.poll() is not None:
                        raise RuntimeError("the sweep ended with no row")
                    time.sleep(0.01)
                sweep.terminate()
                return time.monotonic() - began

    def rows(self, name: str, flags: str | None = None) -> list[Row]:
        """The timed rows of NAME.csv. If that is not there yet, a sweep with these flags makes it."""
        path = self.out / f"{name}.csv"
        if flags and not path.exists():
            self.sweep(name, flags)
        with path.open(newline="") as file:
            return [row for row in csv.DictReader(file) if row["status"] == "ok"]

    def kept(self, name: str, measure: Callable[[], Figures]) -> Figures:
        """The contents of NAME.json. If that is not there yet, `measure` makes it."""
        path = self.out / f"{name}.json"
        if not path.exists():
            path.write_text(json.dumps(measure()) + "\n")
        return cast(Figures, json.loads(path.read_text()))


def best_times_us(rows: Iterable[Row], columns: str) -> dict[str, float]:
    """The least time for each combination of the columns' values."""
    best: dict[str, float] = {}
    for row in rows:
        key = " ".join(row[column] for column in columns.split())
        best[key] = min(best.get(key, float("inf")), float(row["time_us"]))
    return best


def speedups(rows: Sequence[Row], columns: str) -> dict[str, float]:
    """NCCL's best time over the native engine's, for each combination that both ran."""
    ours, theirs = (best_times_us((row for row in rows if row["engine"] == it), columns) for it in ("native", "nccl"))
    return {key: theirs[key] / time_us for key, time_us in ours.items() if key in theirs}
