"""Writes the dashboards in json/. With --check, it only says whether they are up to date."""

import argparse
import json
import re
import sys
from pathlib import Path

from panels import (
    Json,
    bars,
    curves,
    dashboard,
    host_matrix,
    joined,
    last,
    matrix,
    over_time,
    stat,
    table,
    text_variable,
    trace_view,
    variable,
)
from watched import live

SECONDS = "operation_seconds"
BANDWIDTH = "bus_bandwidth_bytes_per_second"
RUN = 'run="$run"'
CHOICES = ["algorithm", "protocol", "channels"]
# The native engine's cells lack this label, so its variable must allow all values.
VERSION = "nccl_version"
# So do the cells that set no variable.
ENV = "env"
AXES_TABLE = Path(__file__).parent.parent / "crates/run/src/axes/mod.rs"
AXES: list[str] = re.findall(r"^    \w+ => (\w+):", AXES_TABLE.read_text(), re.MULTILINE)
# The run gives some, and the size is the charts' horizontal axis.
WITHOUT_VARIABLE = ["backend", "ranks", "nodes", "bytes"]
# Cells are candidates only if they agree on these, so each has a variable with one value.
WORKLOAD = [
    "collective",
    *(axis for axis in AXES if axis not in ["collective", VERSION, ENV, *CHOICES, *WITHOUT_VARIABLE]),
]
OUTCOME = ["cell", "status", "algorithm_used", "protocol_used", "channels_used", "trace_id"]
UNSPLIT = "NCCL reports only whole kernels, as `unsplit`: there, waiting cannot be told from moving data."
TRACE_URL = text_variable("trace_url", "http://localhost:16686/trace/", "What comes before a trace's id in its link.")


def same(labels: list[str]) -> list[str]:
    return [f'{label}="${label}"' for label in labels]


def among(labels: list[str]) -> list[str]:
    return [f'{label}=~"${label}"' for label in labels]


def run_variable(name: str = "run", description: str = "The run, newest first.") -> Json:
    return variable(name, "label_values(collbench_run_info, run)", description, sort=2)


def axis_variables(axes: list[str], *within: str, metric: str = SECONDS, many: bool = False) -> list[Json]:
    """Each single choice narrows the lists after it, so that every combination has cells."""
    variables = []
    for position, axis in enumerate(axes):
        matchers = ", ".join([*within, *([] if many else same(axes[:position]))])
        query = f"label_values(collbench_{metric}{{{matchers}}}, {axis})"
        variables.append(variable(axis, query, f"The cells' {axis}.", many=many))
    return variables


def with_outcome(seconds: str) -> str:
    """Adds what ran and the trace to each cell's time."""
    return f"{last('cell_info', RUN)} * ignoring ({', '.join(OUTCOME)}) group_left () {seconds}"


def sweep() -> Json:
    names = [*CHOICES, VERSION, ENV]
    cells = [RUN, *same(WORKLOAD), *among(names)]
    seconds = last(SECONDS, *cells)

    def count(*matchers: str) -> str:
        return f"sum({last('cells_total', RUN, *matchers)})"

    variables = axis_variables(WORKLOAD, RUN) + axis_variables(names, RUN, *same(WORKLOAD), many=True)
    panels = [
        stat(
            "Progress",
            "The share of the plan's cells that have ended.",
            f"{count()} / sum({last('cells_planned', RUN)})",
            "percentunit",
        ),
        stat("Measured", "Cells that were checked and timed.", count('status="ok"'), "none"),
        stat("Faults", "Cells that were wrong, failed or timed out.", count('status=~"wrong|failed|timeout"'), "none"),
        stat("Skipped", "Cells that could not run. results.csv says why.", count('status="skipped"'), "none"),
        curves(
            "Latency by size",
            "The median time of one operation, by algorithm, protocol and channel count.",
            joined(seconds, *names),
            "s",
            log_y=True,
        ),
        curves(
            "Bus bandwidth by size",
            "As nccl-tests defines it, by algorithm, protocol and channel count.",
            joined(last(BANDWIDTH, *cells), *names),
            "Bps",
        ),
        table(
            "Cells",
            "What was asked for and what ran. A click on a time opens that cell's trace.",
            with_outcome(seconds),
            ["bytes", "cell", *CHOICES, "algorithm_used", "protocol_used", "channels_used", "trace_id"],
            ("time", "s"),
        ),
        runs_table(RUN),
    ]
    return dashboard("sweep", "One run's progress and curves.", [run_variable(), *variables, TRACE_URL], panels)


def runs_table(*matchers: str) -> Json:
    return table(
        "Runs",
        "Where shared_gpu or virtual_nodes is 1, the times are not those of separate GPUs or of a real network.",
        last("run_info", *matchers),
        ["started", "run", "shared_gpu", "virtual_nodes"],
        None,
    )


def tuning() -> Json:
    cells = [RUN, *same(WORKLOAD), *among([VERSION, ENV])]
    forced = last(BANDWIDTH, *cells, 'channels!="auto"')
    default = last(SECONDS, RUN, *same(WORKLOAD), *among([VERSION]), 'algorithm="auto"', 'channels="auto"', 'env=""')
    seconds = last(SECONDS, *cells)
    panels = [
        table(
            "Best choice by size",
            "The lowest median. A candidate may be within its 95% interval, which results.csv gives.",
            with_outcome(f"bottomk by (bytes) (1, {seconds})"),
            ["bytes", "algorithm_used", "protocol_used", "channels_used", ENV, "cell", "trace_id"],
            ("time", "s"),
        ),
        curves(
            "Bandwidth by channel count",
            "The best algorithm and protocol at each count, with a curve for each size in bytes.",
            f"max by (channels, bytes) ({forced})",
            "Bps",
            x="channels",
            by="bytes",
        ),
        curves(
            "Loss of the default",
            "How much longer `auto` takes than the best cell. It needs `auto` among the sweep's algorithms.",
            f"max by (bytes, algorithm) ({default}) / on (bytes) group_left () min by (bytes) ({seconds}) - 1",
            "percentunit",
            by="algorithm",
        ),
    ]
    versions = axis_variables([VERSION, ENV], RUN, *same(WORKLOAD), many=True)
    variables = [run_variable(), *axis_variables(WORKLOAD, RUN), *versions, TRACE_URL]
    return dashboard("tuning", "The best settings, and what the default loses.", variables, panels)


def steps() -> Json:
    chosen = [RUN, *same(["engine"]), *among(["algorithm", "protocol"])]
    panels = []
    for source, caveat in [
        ("kernel", f"A lane's phases follow each other. {UNSPLIT}"),
        ("proxy", "Steps are posted ahead and overlap, so send_gpu_wait and recv_wait are long even when all is well."),
    ]:
        total, count, buckets = (last(f"{source}_step_seconds_{part}", *chosen) for part in ["sum", "count", "bucket"])
        mean = f"sum by (phase) ({total}) / sum by (phase) ({count})"
        tail = f"histogram_quantile(0.99, sum by (phase, le) ({buckets}))"
        panels += [
            bars(f"Mean {source} phase", f"Over all traced steps. {caveat}", mean, "s", "phase"),
            bars(f"99th percentile {source} phase", "Estimated from the histogram's buckets.", tail, "s", "phase"),
        ]
    whole_run = "It covers the whole run, whichever engine, algorithms and protocols are chosen."
    native_only = "NCCL does not report this."
    panels += [
        matrix(
            "Waiting for data",
            f"How long each rank's kernel waited for each peer's messages. {native_only} {whole_run}",
            last("link_wait_seconds_total", RUN, 'phase="recv_wait"'),
            "s",
            "peer",
        ),
        matrix(
            "Waiting for credit",
            f"How long each rank's kernel waited for a free slot at each peer. {native_only} {whole_run}",
            last("link_wait_seconds_total", RUN, 'phase="send_wait"'),
            "s",
            "peer",
        ),
        matrix(
            "Kernel time by rank",
            f"Suspect the rank that waits least while others wait for it. {UNSPLIT} {whole_run}",
            last("rank_step_seconds_total", RUN, 'source="kernel"'),
            "s",
            "phase",
        ),
        matrix(
            "Wire rate",
            f"Bytes sent between nodes over their time in send_wire. {whole_run}",
            f"{last('link_wire_bytes_total', RUN)} / {last('link_wire_seconds_total', RUN)}",
            "Bps",
            "peer",
        ),
    ]
    counted = "kernel_step_seconds_count"
    variables = [
        run_variable(),
        *axis_variables(["engine"], RUN, metric=counted),
        *axis_variables(["algorithm", "protocol"], RUN, *same(["engine"]), metric=counted, many=True),
    ]
    return dashboard("steps", "Where traced steps spent their time.", variables, panels)


def nodes() -> Json:
    of_pairs, chosen = f"pair_{BANDWIDTH}", [RUN, *same(["engine", "split"])]
    pairs, best = last(of_pairs, *chosen), last(f"node_{BANDWIDTH}", *chosen)
    mirrored = pairs
    for target, source in [("first", "host"), ("host", "peer"), ("peer", "first")]:
        mirrored = f'label_join({mirrored}, "{target}", "", "{source}")'
    panels = [
        host_matrix(
            "Node by node",
            "Each pair's best bus bandwidth. A bad node darkens its row and column, and a bad link two squares.",
            f"max by (host, peer) ({pairs} or {mirrored})",
            "Bps",
        ),
        bars(
            "Slowest nodes",
            "With its best partner, over the median of all. A good node is near 100% whoever else it met.",
            f"sort({joined(f'bottomk(16, {best})', 'host', 'rail')} / scalar(quantile(0.5, {best})))",
            "percentunit",
            "series",
        ),
        bars(
            "Slowest pairs",
            "Over the median of all nodes' best. `collbench explain` says whether an end or the link is the cause.",
            f"sort({joined(f'bottomk(16, {pairs})', 'host', 'peer')} / scalar(quantile(0.5, {best})))",
            "percentunit",
            "series",
        ),
    ]
    run = variable("run", f"label_values(collbench_{of_pairs}, run)", "The run with pairs, newest first.", sort=2)
    variables = [run, *axis_variables(["engine", "split"], RUN, metric=of_pairs)]
    return dashboard("nodes", "The pairs of a sweep with --split pairs or rail-pairs.", variables, panels)


def history() -> Json:
    workload = ["backend", "ranks", "nodes", *WORKLOAD]
    cells = [*same(workload), *among([*CHOICES, VERSION, ENV])]
    at_size = [*cells, 'bytes="$bytes"']
    runs = joined(last("run_info"), "$label")

    def by_run(metric: str) -> str:
        """Names each cell's curve by its run's label and its own NCCL version."""
        labelled = f"{last(metric, *at_size)} * on (run) group_left (started, series) {runs}"
        return joined(labelled, "series", VERSION, ENV)

    # Cells must match across versions. Of several in one run, the fastest counts.
    new, old = (f"min without ({VERSION}) ({last(SECONDS, run, *cells)})" for run in [RUN, 'run="$baseline"'])
    panels = [
        over_time(
            "Best bandwidth over time",
            "Each run's best cell at the chosen size, by the chosen label and the NCCL version.",
            f"max by (started, series) ({by_run(BANDWIDTH)})",
            "Bps",
        ),
        over_time(
            "Best latency over time",
            "Each run's best cell at the chosen size, by the chosen label and the NCCL version.",
            f"min by (started, series) ({by_run(SECONDS)})",
            "s",
        ),
        curves(
            "Run against baseline, cell by cell",
            "The change in median time of shared cells, whatever their NCCL versions. Above 0, the run is slower.",
            joined(f"{new} / ignoring (run) {old} - 1", *CHOICES),
            "percentunit",
        ),
        curves(
            "Run against baseline, best cells",
            "The lowest median time at each size.",
            f"min by (run, bytes) ({new} or {old})",
            "s",
            by="run",
            log_y=True,
        ),
        runs_table(),
    ]
    variables = [
        *axis_variables([*workload, "bytes"]),
        *axis_variables([*CHOICES, VERSION, ENV], *same(workload), many=True),
        text_variable(
            "label", "gpu_model", "The label that groups runs: a key given to --label, or one of collbench's."
        ),
        run_variable(),
        run_variable("baseline", "The run to compare with."),
    ]
    return dashboard("history", "Runs over time, and one against another.", variables, panels, since="30d")


def trace() -> Json:
    variables = [text_variable("trace_id", "", "A click on a cell's time in another dashboard fills it in.")]
    panels = [trace_view("Steps", "The cell's first traced operation, by channel, rank and step.", "${trace_id}")]
    return dashboard("trace", "Every step of one operation.", variables, panels) | {"refresh": ""}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true")
    check = parser.parse_args().check
    stale = []
    for build in [sweep, tuning, steps, nodes, history, trace, live]:
        path = Path(__file__).parent / "json" / f"{build.__name__}.json"
        text = json.dumps(build(), indent=2) + "\n"
        if not check:
            path.write_text(text)
        elif not path.exists() or path.read_text() != text:
            stale.append(path.name)
    if stale:
        print(f"out of date: {', '.join(stale)}. Run dashboards/generate.py", file=sys.stderr)
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
