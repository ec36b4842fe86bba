//! `sweep --dry-run`: the plan's cells, each made as it is printed.

use std::time::Duration;

use collbench_core::Result;
use collbench_core::collective::names::counted;
use collbench_core::collective::{Backend, size};
use serde::{Serialize, Serializer};
use serde_json::json;

use super::describe;
use crate::cli;
use crate::sweep::Plan;

#[derive(Serialize)]
struct Document<'a> {
    buffer_bytes_per_rank: u64,
    #[serde(serialize_with = "serialize_cells")]
    cells: &'a Plan,
    expected_bytes_per_rank: u64,
    expected_seconds: f64,
}

/// A search ends within its `budget`.
pub fn print(plan: &Plan, budget: Option<Duration>, as_json: bool) -> Result<()> {
    let time = plan.totals.expected_time.min(budget.unwrap_or(Duration::MAX));
    let (seconds, memory) = (time.as_secs_f64().ceil(), plan.totals.arena_bytes);
    if as_json {
        return cli::print_json(&Document {
            buffer_bytes_per_rank: memory,
            cells: plan,
            expected_bytes_per_rank: plan.expected_bytes_per_rank(),
            expected_seconds: seconds,
        });
    }
    for planned in plan.cells() {
        let skip = planned.skip.as_ref().map_or(String::new(), |reason| format!("  (skipped: {reason})"));
        cli::print(format_args!("{:>6}  {}{skip}", planned.cell.number, describe(&planned.cell)))?;
    }
    let whole_mib = |bytes: u64| size::format(bytes.min(u64::MAX >> 1).next_multiple_of(1 << 20));
    let in_all = match (plan.backend, plan.expected_bytes_per_rank()) {
        (Backend::Cpu, each) => {
            format!(", about {} of memory in all", whole_mib(each.saturating_mul(plan.ranks.into())))
        }
        (_, each) if each > memory => {
            format!(", or {} with a set for each engine and worker", whole_mib(each))
        }
        _ => String::new(),
    };
    cli::print(format_args!(
        "{}{} on {}, {} of buffers for each rank{in_all}, roughly {seconds} s.",
        if plan.request.tune { "A search among " } else { "" },
        counted(plan.totals.cells, "cell"),
        counted(plan.ranks, "rank"),
        whole_mib(memory)
    ))
}

fn serialize_cells<S: Serializer>(plan: &Plan, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(plan.cells().map(|planned| {
        json!({ "cell": planned.cell.number, "what": describe(&planned.cell), "skipped": planned.skip })
    }))
}
