"""The dashboard of a job that runs under `collbench watch`."""

from panels import Json, dashboard, panel, stat, table, variable

KIND = "ranks, collective, size"
RAN_AS = ["ranks", "nodes", "collective", "size", "algorithm", "protocol", "channels"]


def now(metric: str, matchers: str = "") -> str:
    return f'collbench_job_{metric}{{run="$run"{matchers}}}'


def rate(metric: str, by: str) -> str:
    return f"sum by ({by}) (rate({now(metric)}[1m]))"


def history(title: str, description: str, query: str, unit: str, legend: str) -> Json:
    result = panel("timeseries", title, description, query, unit)
    result["targets"][0] |= {"instant": False, "range": True, "format": "time_series", "legendFormat": legend}
    return result


def live() -> Json:
    kind = "{{collective}} up to {{size}} B on {{ranks}}"
    busy = rate("rank_gpu_seconds_total", "rank")
    behind = f"max by (communicator) ({now('last_call_begun')}) - on (communicator) group_right () "
    alerts = 'max by (rank, host, alertname) (ALERTS{run="$run", alertname=~"CollbenchRank.*"})'
    ignored = now("calls_total", ', rule="ignored"')
    ruled = now("calls_total", ', rule!=""')
    panels = [
        stat("Ranks", "The ranks that are watched.", f"count({now('rank_info')})", "none"),
        stat(
            "Stuck ranks",
            "The ranks that have waited in one call beyond --hang-after.",
            f"count(count by (rank) ({now('stalled_call')})) or vector(0)",
            "none",
        ),
        stat("Lost calls", "Calls that a watcher was too slow for.", f"sum({now('lost_calls_total')})", "none"),
        stat(
            "Against the rules",
            "The share of the calls with a tuned rule that ran otherwise. It needs --sweep or --rules.",
            f"(sum({ignored}) or vector(0)) / sum({ruled})",
            "percentunit",
        ),
        table(
            "At fault",
            "The ranks that the rules in live-alerts.yml name. A healthy job has none.",
            alerts,
            ["rank", "host", "alertname"],
            None,
        ),
        history(
            "Least time in NCCL",
            "The 8 ranks that spend the least time in NCCL's kernels. A late rank waits least.",
            f"bottomk(8, {busy})",
            "percentunit",
            "rank {{rank}}",
        ),
        history(
            "Most waiting",
            "The 8 ranks whose calls take longest beyond the fastest like call.",
            f"topk(8, {rate('rank_waiting_seconds_total', 'rank')})",
            "percentunit",
            "rank {{rank}}",
        ),
        history(
            "Bus bandwidth",
            "Waits for peers count as time.",
            f"{rate('bus_bytes_total', KIND)} / {rate('gpu_seconds_total', KIND)}",
            "Bps",
            kind,
        ),
        history(
            "Against the sweep",
            "A call's time in the job over its time in the sweep. It needs --sweep.",
            f"{rate('compared_seconds_total', KIND)} / {rate('benchmark_seconds_total', KIND)}",
            "none",
            kind,
        ),
        history(
            "Longest running call",
            "For how long the most delayed rank has been in a kernel with no call ending.",
            f"max({now('rank_running_seconds')})",
            "s",
            "longest",
        ),
        history(
            "Messages between nodes",
            "The mean time of a sampled proxy step in each phase.",
            f"{rate('proxy_step_seconds_total', 'direction, phase')}"
            f" / on (direction) group_left () {rate('proxy_steps_total', 'direction')}",
            "s",
            "{{phase}}",
        ),
        table(
            "Calls",
            "What NCCL ran, by size class.",
            rate("calls_total", ", ".join(RAN_AS)),
            RAN_AS,
            ("calls per second", "none"),
        ),
        table(
            "Furthest behind",
            "The collectives that a rank has yet to begin, of those that another member has. Scrapes differ in age.",
            f"topk(16, {behind}{now('last_call_begun')})",
            ["rank", "communicator"],
            ("calls behind", "none"),
        ),
    ]
    run = variable("run", "label_values(collbench_job_rank_info, run)", "The job.", sort=2)
    return dashboard("live", "A running job's calls, and the rank that it waits for.", [run], panels, since="30m")
