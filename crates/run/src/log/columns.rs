//! The columns of nccl-tests' table, which have changed over the years, and the values in one row.

use collbench_core::collective::{AlgorithmId, DataType, Protocol, ReduceOp};

use crate::Used;

/// The layout that a header line announces.
pub struct LogColumns {
    has_root: bool,
    /// 2 with both placements.
    pub halves: usize,
    /// Fields in each half: a time, two bandwidths, the check, and whatever options add.
    half_width: usize,
    /// The first layout, with `bytes` and `N`, has no line of units and gives milliseconds.
    time_unit_us: f64,
    /// `#wrong` counts elements. `error` and `res` gave the largest difference.
    pub counts_wrong: bool,
    /// `-C 1` prints the time to enqueue in place of the operation's.
    pub has_enqueue_time: bool,
    /// Where rccl-tests' `algo proto nchannels` start, after the last half.
    used_at: Option<usize>,
}

/// A row. It has fewer halves than its header if the test ended while it ran.
pub struct TableRow {
    pub line: usize,
    pub bytes: u64,
    pub count: u64,
    pub dtype: DataType,
    pub op: Option<ReduceOp>,
    pub root: Option<u32>,
    pub halves: Vec<HalfRow>,
    pub used: Used,
}

/// The figures of one placement.
pub struct HalfRow {
    pub time_us: Rounded,
    pub algbw_gb_s: Rounded,
    pub busbw_gb_s: Rounded,
    /// `None` if nothing was checked.
    pub check: Option<f64>,
    /// rccl-tests puts an asterisk after a difference that is too large.
    pub is_starred: bool,
}

/// A printed number, and how far from it the true one may be.
#[derive(Clone, Copy)]
pub struct Rounded {
    pub value: f64,
    pub slack: f64,
}

impl LogColumns {
    pub fn parse(words: &[&str]) -> Option<Self> {
        let names: Vec<String> = words.iter().map(|word| word.to_ascii_lowercase()).collect();
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        let (["size", "count", "type", ..] | ["bytes", "n", "type", ..]) = names[..] else { return None };
        let is_time =
            |index: &usize| matches!(names[*index..], ["time" | "cputime", "algbw", "busbw", _, ..]);
        let times: Vec<usize> = (0..names.len()).filter(is_time).collect();
        let half_width = match times[..] {
            [_] => 4,
            [first, second] if second - first >= 4 => second - first,
            _ => return None,
        };
        let trailing = names.get(times[0] + times.len() * half_width..)?;
        Some(Self {
            has_root: names.contains(&"root"),
            halves: times.len(),
            half_width,
            time_unit_us: if names[0] == "bytes" { 1000.0 } else { 1.0 },
            counts_wrong: names.contains(&"#wrong"),
            has_enqueue_time: names.contains(&"cputime"),
            used_at: trailing
                .starts_with(&["algo", "proto", "nchannels"])
                .then_some(times.len() * half_width),
        })
    }

    /// Where a row's figures start. Some programs leave the operation blank.
    fn first_figure(&self, fields: &[String]) -> usize {
        3 + usize::from(operation(fields).is_some()) + usize::from(self.has_root)
    }

    pub fn is_complete(&self, fields: &[String]) -> bool {
        fields.len() >= self.first_figure(fields) + self.halves * self.half_width
    }

    /// The error is the cause.
    pub fn entry(&self, line: usize, fields: &[String]) -> Result<TableRow, String> {
        let whole = |text: &String| text.parse::<u64>().map_err(|cause| format!("`{text}`: {cause}"));
        let (start, figures) =
            fields.split_at_checked(self.first_figure(fields)).ok_or("the row is cut short")?;
        let op = operation(fields).filter(|name| !name.eq_ignore_ascii_case("none"));
        let root = start.last().filter(|root| self.has_root && *root != "-1");
        let halves = figures.chunks_exact(self.half_width).take(self.halves);
        Ok(TableRow {
            line,
            bytes: whole(&start[0])?,
            count: whole(&start[1])?,
            dtype: start[2].parse().map_err(|cause| format!("{cause}"))?,
            op: op.map(|name| name.parse()).transpose().map_err(|cause| format!("{cause}"))?,
            root: root.map(|text| text.parse().map_err(|_| format!("`{text}` is not a root"))).transpose()?,
            halves: halves.map(|half| self.half(half)).collect::<Result<_, _>>()?,
            used: self.used_at.and_then(|at| figures.get(at..at + 3)).map(used).unwrap_or_default(),
        })
    }

    fn half(&self, fields: &[String]) -> Result<HalfRow, String> {
        let time = Rounded::parse(&fields[0])?;
        let check = Some(fields[3].trim_end_matches('*')).filter(|text| !text.eq_ignore_ascii_case("N/A"));
        Ok(HalfRow {
            time_us: Rounded { value: time.value * self.time_unit_us, slack: time.slack * self.time_unit_us },
            algbw_gb_s: Rounded::parse(&fields[1])?,
            busbw_gb_s: Rounded::parse(&fields[2])?,
            check: check
                .map(|text| text.parse().map_err(|_| format!("`{text}` is not a number")))
                .transpose()?,
            is_starred: fields[3].ends_with('*'),
        })
    }
}

fn operation(fields: &[String]) -> Option<&String> {
    fields.get(3).filter(|field| field.starts_with(char::is_alphabetic))
}

/// Anything but a known protocol or a count is `N/A` in some spelling.
fn used(fields: &[String]) -> Used {
    Used {
        algorithm: algorithm_name(&fields[0]),
        protocol: fields[1].parse::<Protocol>().ok(),
        channels: fields[2].parse().ok().filter(|&channels| channels > 0),
        ..Used::default()
    }
}

/// Our spelling of one of NCCL's algorithms. `None` for a list, an exclusion or `N/A`.
pub fn algorithm_name(text: &str) -> Option<AlgorithmId> {
    let name = collbench_core::collective::names::fold(text);
    (!name.is_empty() && name.chars().all(char::is_alphanumeric)).then(|| name.into())
}

impl Rounded {
    fn parse(text: &str) -> Result<Self, String> {
        let value = text.parse::<f64>().ok().filter(|value| value.is_finite() && *value >= 0.0);
        let (digits, exponent) = text.split_once(['e', 'E']).unwrap_or((text, "0"));
        let decimals = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
        let slack = 0.5 * 10f64.powf(exponent.parse::<f64>().unwrap_or(0.0) - decimals as f64);
        value
            .map(|value| Self { value, slack })
            .ok_or_else(|| format!("`{text}` is not a time or a bandwidth"))
    }
}
