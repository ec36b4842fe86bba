//! What the watcher says. It all goes to standard error, between the job's own lines.

use collbench_core::collective::names::counted;
use collbench_core::collective::size;
use collbench_job::words;
use collbench_watch::{Kind, Notice, Tally};

use crate::cli::{columns, job};

pub fn tell(notice: Notice) {
    let text = match notice {
        Notice::Verdict { diagnosis, is_whole: false } if diagnosis.suspects.is_empty() => format!(
            "The job is stuck, and none of this watcher's ranks shows on whom. Prometheus's alerts tell, and so does \
             `collbench job` on all nodes' --out.\n{}",
            job::waits(diagnosis).join("\n")
        ),
        Notice::Verdict { diagnosis, .. } => [job::verdict(diagnosis), job::waits(diagnosis)].concat().join("\n"),
        Notice::MovingAgain => "The job is moving again.".into(),
        Notice::IgnoredRule(kind, ranks) => format!(
            "warning: the tuned rules are not in effect: {} of up to {} on {ranks} ranks ran as {}, against its rule",
            collective(kind),
            size::format(kind.size_class),
            choice(kind)
        ),
        Notice::Comparison(kinds) => format!("Rank 0's calls against the sweep\n{}", comparison(kinds)),
        Notice::Lost(calls) => format!("warning: it fell behind the job, and lost {}", counted(calls, "call")),
        Notice::SawNothing => "warning: no process made a communicator of several ranks with the plugin. It needs NCCL \
                               2.27 or later, a command that keeps NCCL_PROFILER_PLUGIN, and a watcher on each node: \
                               `srun collbench watch -- …`"
            .into(),
        Notice::Warning(text) => format!("warning: {text}"),
    };
    crate::cli::tell(format_args!("collbench watch: {}", text.trim_end()));
}

fn collective(kind: &Kind) -> &'static str {
    kind.collective.map_or("unknown", |collective| collective.name())
}

/// Such as `ring/simple/16`.
fn choice(kind: &Kind) -> String {
    let algorithm = kind.algorithm.as_ref().map(ToString::to_string);
    let parts = [algorithm, kind.protocol.map(|it| it.to_string()), kind.channels.map(|it| it.to_string())];
    Vec::from_iter(parts.into_iter().flatten()).join("/")
}

/// The most costly first.
fn comparison(mut kinds: Vec<(u32, &Kind, &Tally)>) -> String {
    kinds.sort_by(|one, other| other.2.gpu_us.total_cmp(&one.2.gpu_us));
    let mean = |us: f64, calls: u64| if calls > 0 { words::time(us / calls as f64) } else { String::new() };
    let line = |(ranks, kind, tally): (u32, &Kind, &Tally)| {
        let ratio =
            (tally.benchmark_us > 0.0).then(|| format!("{:.2}", tally.compared_us / tally.benchmark_us));
        [
            ranks.to_string(),
            collective(kind).into(),
            size::format(kind.size_class),
            choice(kind),
            tally.calls.to_string(),
            mean(tally.gpu_us, tally.timed_calls),
            mean(tally.benchmark_us, tally.compared_calls),
            ratio.unwrap_or_default(),
            kind.rule.name().into(),
        ]
    };
    let headings =
        ["ranks", "collective", "up to", "ran as", "calls", "in the job", "in the sweep", "ratio", "rule"];
    let table = Vec::from_iter([headings.map(String::from)].into_iter().chain(kinds.into_iter().map(line)));
    job::first_lines(columns(&table).lines().map(String::from).collect()).join("\n")
}
