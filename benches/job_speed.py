"""Times `collbench job` against HolisticTraceAnalysis and torchfrtrace, on the same files in one run.

    python benches/job_speed.py COLLBENCH CORPUS SCRATCH [traces] [dumps] [many-dumps]

The files are made in SCRATCH from the corpus's real ones. `traces` needs `pip install HolisticTraceAnalysis`, and
`dumps` needs `torchfrtrace` on the path, which comes with `pip install torch`.
"""

import gzip
import json
import os
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

TRACE_RANKS, TRACE_REPEATS = 2, 20
DUMP_RANKS, MANY_DUMP_RANKS, ENTRIES, TENSOR_RANKS, STUCK_RANK = 128, 4096, 2000, 8, 77

HTA = """import sys
from hta.trace_analysis import TraceAnalysis
print(TraceAnalysis(trace_dir=sys.argv[1]).get_comm_comp_overlap(visualize=False))"""


def write_traces(corpus: Path, folder: Path) -> None:
    """A real trace of three steps, repeated."""
    trace = json.loads(gzip.decompress((corpus / "jobs/public/kineto/nccl_data.json.gz").read_bytes()))
    events = trace.pop("traceEvents")

    def shifted(event: dict[str, Any], repeat: int) -> dict[str, Any]:
        event = {**event, "ts": round(event["ts"] + repeat * 1e6, 3), "args": dict(event.get("args", {}))}
        for key in event["args"].keys() & {"correlation", "External id"}:
            event["args"][key] += repeat * 10**6
        if event["name"].startswith("ProfilerStep#"):
            event["name"] = f"ProfilerStep#{int(event['name'][13:]) + 3 * repeat}"
        return event

    repeats = (json.dumps([shifted(event, repeat) for event in events])[1:-1] for repeat in range(TRACE_REPEATS))
    text = ", ".join(repeats)
    for rank in range(TRACE_RANKS):
        trace["distributedInfo"]["rank"] = rank
        (folder / f"rank-{rank}.json").write_text(f'{json.dumps(trace)[:-1]}, "traceEvents": [{text}]}}')


def write_dumps(corpus: Path, folder: Path, ranks: int) -> None:
    """Full rings of a real entry, in tensor groups and over all ranks. One rank never issues the last call."""
    real = pickle.loads((corpus / "jobs/pytorch/ddp-4-hang/nccl_trace_rank_0").read_bytes())
    real_entry = real["entries"][-1]

    def dump(first: int, count: int) -> bytes:
        groups = [("0", "default_pg"), (str(1 + first // TENSOR_RANKS), "tensor")]
        members = [range(ranks), range(first, first + TENSOR_RANKS)]
        entries, numbers = [], [0, 0]
        for index in range(count):
            group = int(index % 10 != 9)
            numbers[group] += 1
            entry = {**real_entry, "record_id": index, "pg_id": group, "process_group": groups[group]}
            entry.update(collective_seq_id=numbers[group], op_id=numbers[group], frames=list(entry["frames"]))
            entry.update(
                input_sizes=[[2048, 1024]], output_sizes=[[2048, 1024]], time_created_ns=10**18 + index * 10**6
            )
            if index < ENTRIES - 1:
                entry.update(state="completed", retired=True, duration_ms=0.5)
            entries.append(entry)
        config = {
            name: {"name": name, "desc": desc, "ranks": str(list(each))}
            for (name, desc), each in zip(groups, members, strict=True)
        }
        return pickle.dumps({**real, "pg_config": config, "pg_status": {}, "entries": entries}, protocol=2)

    for first in range(0, ranks, TENSOR_RANKS):
        usual = dump(first, ENTRIES)
        for rank in range(first, first + TENSOR_RANKS):
            (folder / f"trace_{rank}").write_bytes(dump(first, ENTRIES - 1) if rank == STUCK_RANK else usual)


def timed(name: str, command: list[str | Path], log: Path) -> tuple[float, float]:
    """Wall and CPU seconds."""
    start = time.perf_counter()
    with log.open("w") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
    wall_s, cpu_s = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    code, peak_mib = os.waitstatus_to_exitcode(status), usage.ru_maxrss >> 10
    print(f"  {name}: {wall_s:.2f} s, {cpu_s:.2f} s of CPU, {peak_mib} MiB, exit code {code}, output in {log}")
    return wall_s, cpu_s


def main() -> None:
    collbench, corpus, scratch, *names = sys.argv[1:]
    for name in names or ["traces", "dumps", "many-dumps"]:
        folder = Path(scratch) / name
        if not folder.exists():
            folder.mkdir(parents=True)
            # A child's peak memory would include ours, so another process makes the files.
            if os.fork() == 0:
                if name == "traces":
                    write_traces(Path(corpus), folder)
                else:
                    write_dumps(Path(corpus), folder, DUMP_RANKS if name == "dumps" else MANY_DUMP_RANKS)
                os._exit(0)
            os.wait()
        files = list(folder.iterdir())
        print(f"{name}: {len(files)} files, {sum(file.stat().st_size for file in files) / 1e6:.0f} MB", flush=True)
        ours = timed("collbench", [collbench, "job", folder], folder.with_suffix(".collbench"))
        peers: dict[str, list[str | Path]] = {
            "traces": [sys.executable, "-c", HTA, folder],
            "dumps": ["torchfrtrace", folder, "--prefix", "trace_"],
        }
        if name in peers:
            theirs = timed("peer", peers[name], folder.with_suffix(".peer"))
            print(f"  {theirs[0] / ours[0]:.0f} times faster, with {theirs[1] / ours[1]:.0f} times less CPU")


if __name__ == "__main__":
    main()
