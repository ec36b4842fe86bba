//! Which collective a test ran. Only recent logs say, but the table's figures rule most out.

use std::path::Path;

use collbench_core::collective::Collective;
use collbench_core::collective::names::fold;

use super::columns::{HalfRow, TableRow};
use super::scan::LoggedTest;

/// The error is the cause.
pub fn collective(
    path: &Path,
    test: &LoggedTest,
    entries: &[TableRow],
    ranks: u32,
) -> Result<Collective, String> {
    // The highest bandwidth is printed with the most digits.
    let best_rate = |entry: &&TableRow| entry.halves.first().map_or(0.0, |half| half.busbw_gb_s.value);
    let entry =
        entries.iter().max_by(|a, b| best_rate(a).total_cmp(&best_rate(b))).ok_or("it has no rows")?;
    if let Some(program) = &test.program {
        let named =
            in_name(program).ok_or_else(|| format!("collbench has no collective like `{program}`"))?;
        let misfit = || format!("its figures are not those of {named} on the {ranks} ranks that it lists");
        return figures_fit(named, entry, ranks).then_some(named).ok_or_else(misfit);
    }
    let fits = |&each: &Collective| figures_fit(each, entry, ranks) && columns_fit(each, entry);
    let candidates: Vec<Collective> = measurable().filter(fits).collect();
    let hinted = hints(path, test).find(|hint| candidates.contains(hint));
    match (hinted, &candidates[..]) {
        (Some(only), _) | (None, &[only]) => Ok(only),
        (None, []) => Err(format!("its figures fit no collective on the {ranks} ranks that it lists")),
        (None, [first, ..]) => Err(format!(
            "it does not name its collective, and could be {}. Put the name in the file's name, or on a line \
             such as `{first}_perf` above the test",
            candidates.iter().map(|each| each.name()).collect::<Vec<_>>().join(" or ")
        )),
    }
}

/// For a test that has no figures to go by.
pub fn by_name(path: &Path, test: &LoggedTest) -> Option<Collective> {
    test.program.as_deref().map_or_else(|| hints(path, test).next(), in_name)
}

fn hints<'a>(path: &'a Path, test: &'a LoggedTest) -> impl Iterator<Item = Collective> {
    let file_name = path.file_name().and_then(|name| name.to_str());
    test.echoed_program.as_deref().into_iter().chain(file_name).filter_map(in_name)
}

/// Whether the printed bus bandwidth is what the size and the time give, within their rounding.
pub fn bandwidth_fits(collective: Collective, bytes: u64, half: &HalfRow, ranks: u32) -> bool {
    let HalfRow { time_us, busbw_gb_s, .. } = half;
    let rate = |time_us: f64| bytes as f64 * collective.bus_factor(ranks) / time_us.max(0.0) / 1e3;
    let (least, most) = (rate(time_us.value + time_us.slack), rate(time_us.value - time_us.slack));
    time_us.value > 0.0
        && busbw_gb_s.value + busbw_gb_s.slack >= least * 0.999
        && busbw_gb_s.value - busbw_gb_s.slack <= most * 1.001
}

fn figures_fit(collective: Collective, entry: &TableRow, ranks: u32) -> bool {
    let bytes = entry.count.checked_mul(entry.dtype.bytes() * collective.most_blocks(ranks));
    (bytes == Some(entry.bytes) || collective == Collective::AllToAllV)
        && entry.halves.iter().all(|half| bandwidth_fits(collective, entry.bytes, half, ranks))
}

fn columns_fit(collective: Collective, entry: &TableRow) -> bool {
    use Collective::{AllToAll, AllToAllV, SendRecv};
    let never_checks_in_place = matches!(collective, AllToAll | AllToAllV | SendRecv);
    let checks_fit = match &entry.halves[..] {
        [out, in_place] if out.check.is_some() => in_place.check.is_none() == never_checks_in_place,
        _ => true,
    };
    // Send/receive prints an operation that it does not use, in some releases.
    let op_fits = entry.op.is_some() == collective.reduces() || collective == SendRecv;
    checks_fit && op_fits && entry.root.is_some() == collective.has_root()
}

fn measurable() -> impl Iterator<Item = Collective> {
    Collective::ALL.iter().copied().filter(|&each| each != Collective::Custom)
}

/// The collective with the longest name that is part of a program's or a file's name.
pub fn in_name(name: &str) -> Option<Collective> {
    let name = fold(name.rsplit('/').next()?);
    let longest = measurable().filter(|each| name.contains(each.name())).max_by_key(|each| each.name().len());
    // rccl-tests' `all_reduce_bias_perf` does more than its name's first part.
    longest.filter(|_| !name.contains("biasperf"))
}
