//! nccl-tests' text, on which other programs' parsers rely.
//!
//! They count columns, and take the first line with `bandwidth` for the footer and any `FAILED` for a failure.
//! So nothing is added to the table, and neither word comes before the footer.

use std::fmt::Write;

use collbench_core::collective::{Collective, DataType, ReduceOp};

use super::{Session, Totals, local_time};
use crate::sweep::perf::{Measurement, PerfRow};

const HALF_WIDTHS: [usize; 4] = [7, 6, 6, 6];
const ITERATION_WIDTH: usize = 7;

/// The spread of a half's iterations, in microseconds.
pub struct Spread {
    sorted_us: Vec<f64>,
    pub mean_us: f64,
    pub deviation_us: f64,
}

pub fn header(session: &Session) -> String {
    let Session { test, flags, .. } = session;
    let (engine, backend) = (session.engine(), session.backend);
    let mut text = format!("# collbench {} engine={engine} backend={backend}\n", env!("CARGO_PKG_VERSION"));
    text.extend(test.library.iter().map(|library| format!("# NCCL version {}\n", library.version)));
    let _ = writeln!(text, "# Collective test starting: {}", program_name(test.collective));
    let (step, kind) =
        if test.step_factor > 1 { (test.step_factor, "factor") } else { (test.step_bytes, "bytes") };
    let _ = writeln!(
        text,
        "# nThread {} nGpus {} minBytes {} maxBytes {} step: {step}({kind}) warmup iters: {} iters: {} agg iters: {} \
         validation: {} graph: {} unalign: {}\n#\n# Using devices",
        test.threads,
        test.gpus_per_thread,
        test.min_bytes,
        test.max_bytes,
        test.warm_ups,
        test.iterations,
        test.aggregate,
        test.checks,
        test.graph_launches,
        test.unalign
    );
    for (rank, (device, group)) in session.layout.ranks.iter().zip(&session.layout.groups).enumerate() {
        let _ = writeln!(
            text,
            "#  Rank {rank:2} Group {group:2} Pid {:6} on {:>10} device {:2} [{}] {}",
            device.process_id,
            device.host,
            device.ordinal.unwrap_or(0),
            device.bus,
            device.model
        );
    }
    let time = if flags.shows_enqueue_time == 1 { "cputime" } else { "time" };
    let names = heading(
        session,
        ["size", "count", "type", "redop", "root"],
        [time, "algbw", "busbw", "#wrong"],
        ["i_min", "i_max", "i_p99", "i_cv%"],
    );
    let units = heading(
        session,
        ["(B)", "(elements)", "", "", ""],
        ["(us)", "(GB/s)", "(GB/s)", ""],
        ["(us)", "(us)", "(us)", "(%)"],
    );
    let stamp = if flags.shows_timestamps == 1 { format!("{:>20}", "timestamp") } else { String::new() };
    let gap = if test.times_each_iteration { 67 } else { 31 };
    text + &format!("#\n#{:>74}{:>gap$}\n{names}{stamp}\n{units}", "out-of-place", "in-place")
}

fn heading(session: &Session, start: [&str; 5], half: [&str; 4], iterations: [&str; 4]) -> String {
    let [size, count, dtype, op, root] = start;
    let mut half: String =
        half.iter().zip(HALF_WIDTHS).map(|(name, width)| format!("  {name:>width$}")).collect();
    if session.test.times_each_iteration {
        half.extend(iterations.map(|name| format!("  {name:>ITERATION_WIDTH$}")));
    }
    format!("# {size:>10}  {count:>12}  {dtype:>8}  {op:>6}  {root:>6}{half}{half}")
}

pub fn row(session: &Session, line: &PerfRow) -> String {
    let (dtype, op, root) = (type_name(line.dtype), op_name(session, line), root_field(line));
    let mut text = format!("{:12}  {:12}  {dtype:>8}  {op:>6}  {root}", line.bytes, line.count);
    for half in &line.measurements {
        let figures = [session.shown_time_us(half), half.algbw_gb_s, half.busbw_gb_s];
        text.extend(
            figures.into_iter().zip(HALF_WIDTHS).map(|(value, width)| format!("  {}", fitted(value, width))),
        );
        let _ = write!(text, "  {:>6}", half.wrong.map_or("N/A".into(), |wrong| general(wrong as f64)));
        if let Some(spread) = Spread::of(session, half) {
            let figures = [
                spread.percentile(0),
                spread.percentile(100),
                spread.percentile(99),
                spread.variation_percent(),
            ];
            text.extend(figures.map(|value| format!("  {}", fitted(value, ITERATION_WIDTH))));
        }
    }
    text.extend((session.flags.shows_timestamps == 1).then(|| format!("  {}", local_time())));
    text
}

pub fn footer(session: &Session, totals: &Totals) -> String {
    let verdict = |is_sound| if is_sound { "OK" } else { "FAILED" };
    format!(
        "# Out of bounds values : {} {}\n# Avg bus bandwidth    : {} {}\n#\n# Collective test concluded: {}\n#\n",
        totals.failed_checks,
        verdict(totals.failed_checks == 0),
        general(totals.mean_busbw_gb_s()),
        session.is_fast_enough(totals).map_or("", verdict),
        program_name(session.test.collective)
    )
}

impl Spread {
    pub fn of(session: &Session, half: &Measurement) -> Option<Self> {
        let mut sorted_us = half.iterations_us.get(session.flags.skipped_iterations as usize..)?.to_vec();
        sorted_us.sort_by(f64::total_cmp);
        let count = Some(sorted_us.len() as f64).filter(|&count| count > 0.0)?;
        let mean_us = sorted_us.iter().sum::<f64>() / count;
        let variance = sorted_us.iter().map(|time| (time - mean_us).powi(2)).sum::<f64>() / count;
        Some(Self { sorted_us, mean_us, deviation_us: variance.sqrt() })
    }

    /// By nearest rank, so 0 is the least and 100 the most.
    pub fn percentile(&self, percent: usize) -> f64 {
        self.sorted_us[(self.sorted_us.len() * percent).div_ceil(100).saturating_sub(1)]
    }

    pub fn variation_percent(&self) -> f64 {
        if self.mean_us > 0.0 { 100.0 * self.deviation_us / self.mean_us } else { 0.0 }
    }
}

fn program_name(collective: Collective) -> String {
    match collective {
        Collective::AllReduce => "all_reduce_perf".into(),
        Collective::AllGather => "all_gather_perf".into(),
        Collective::ReduceScatter => "reduce_scatter_perf".into(),
        other => format!("{other}_perf"),
    }
}

pub fn type_name(dtype: DataType) -> &'static str {
    match dtype {
        DataType::I8 => "int8",
        DataType::U8 => "uint8",
        DataType::I32 => "int32",
        DataType::U32 => "uint32",
        DataType::I64 => "int64",
        DataType::U64 => "uint64",
        DataType::F16 => "half",
        DataType::F32 => "float",
        DataType::F64 => "double",
        DataType::Bf16 => "bfloat16",
        DataType::F8E4M3 | DataType::F8E5M2 => dtype.name(),
    }
}

pub fn op_name(session: &Session, line: &PerfRow) -> &'static str {
    // Send/receive shows an operation although it has none.
    let shown = session.test.ops.first().copied().filter(|_| session.test.collective == Collective::SendRecv);
    match line.op.or(shown) {
        Some(ReduceOp::PreMulSum) => "mulsum",
        op => op.map_or("none", ReduceOp::name),
    }
}

pub fn root_field(line: &PerfRow) -> String {
    format!("{:6}", line.root.map_or(-1, i64::from))
}

/// With the most decimals that fit, up to two, and otherwise with an exponent.
fn fitted(value: f64, width: usize) -> String {
    let plain =
        (0..=2).rev().map(|decimals| format!("{value:width$.decimals$}")).find(|text| text.len() <= width);
    plain.unwrap_or_else(|| format!("{:>width$}", with_exponent(value, width - 6)))
}

/// C's `%g`.
fn general(value: f64) -> String {
    let rounded = with_exponent(value, 5);
    let Some((digits, exponent)) = rounded.split_once('e') else { return rounded };
    let trimmed = |text: &str| {
        if text.contains('.') { text.trim_end_matches('0').trim_end_matches('.') } else { text }.to_string()
    };
    match exponent.parse::<i32>() {
        Ok(power @ -4..6) => trimmed(&format!("{value:.*}", (5 - power) as usize)),
        _ => format!("{}e{exponent}", trimmed(digits)),
    }
}

/// C's `%e`, whose exponent has a sign and two digits.
fn with_exponent(value: f64, decimals: usize) -> String {
    let text = format!("{value:.decimals$e}");
    let parts =
        text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)));
    parts.map_or(text.clone(), |(digits, exponent)| format!("{digits}e{exponent:+03}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_lose_decimals_to_keep_their_width() {
        let times = [0.004, 9999.99, 9999.999, 123_456.7, 12_345_678.0].map(|value| fitted(value, 7));
        assert_eq!(times, ["   0.00", "9999.99", "10000.0", " 123457", "1.2e+07"]);
        assert_eq!(fitted(2e6, 6), " 2e+06");
    }

    #[test]
    fn counts_and_the_mean_are_written_as_c_does() {
        let written = [0.0, 26.2144, 100.0, 999_999.0, 1_234_567.0, 0.000_123_456_78, 0.000_01].map(general);
        assert_eq!(written, ["0", "26.2144", "100", "999999", "1.23457e+06", "0.000123457", "1e-05"]);
    }
}
