//! Where each MSCCL file wins. Its candidates are the native engine's own algorithms, which run on the same executor:
//! against NCCL, a faster executor would pass for a better schedule.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use collbench_core::collective::{Placement, Protocol, size};
use collbench_run::{Engine, Row, Status};
use collbench_schedule::msccl::Served;

use super::advice::{MscclAdvice, MscclLoad, MscclWin};
use super::basis::{self, Platform};
use super::faults::Faults;
use super::readings::{Subject, Variant};
use super::setting::Setting;
use super::strays;
use crate::statistics::{Estimate, Margin};

const Z_WIN: f64 = 2.0;
/// MSCCL loads no more files than this.
const MAX_LOADS: usize = 4;

/// One way of running a file at one size, against the best of each engine.
#[derive(Clone, Copy)]
struct Outcome {
    protocol: Protocol,
    channels: u32,
    over_native: Estimate,
    over_nccl: Option<Estimate>,
}

type Entrant<'a> = (Subject, Placement, &'a str);
type Outcomes = BTreeMap<u64, Vec<Outcome>>;
type Fastest = BTreeMap<(Subject, Variant, u64), Estimate>;

/// `paths` are files and folders in which to look for the files, in order.
pub fn advise(rows: &[&Row], paths: &[PathBuf], tolerance: f64, noise: f64) -> Vec<MscclAdvice> {
    let Some((platform, native)) = rows
        .iter()
        .any(|row| row.cell.is_msccl())
        .then(|| basis::choose(rows, Some(Engine::Native), &mut Vec::new()).ok())
        .flatten()
    else {
        return Vec::new();
    };
    let is_beside =
        |row: &&Row| Platform { engine: Engine::Native, nccl_version: None, ..Platform::of(row) } == platform;
    let beside: Vec<&Row> = rows.iter().copied().filter(is_beside).collect();
    let nccl =
        basis::choose(&beside, Some(Engine::Nccl), &mut Vec::new()).map_or(Vec::new(), |(_, rows)| rows);
    let [native, nccl] = [native, nccl].map(|rows| strays::without(&rows, &strays::find(&rows, noise)));
    let entrants = entrants(&native, &fastest(&native, noise), &fastest(&nccl, noise), noise);
    let margin = Margin::new(tolerance, Z_WIN);
    let mut advice: Vec<MscclAdvice> =
        entrants.iter().map(|(&entrant, outcomes)| wins(entrant, outcomes, margin)).collect();
    let served: Vec<Outcomes> = (entrants.iter().zip(&mut advice))
        .map(|((_, outcomes), advice)| as_served(outcomes, advice, paths))
        .collect();
    share_out(&Vec::from_iter(entrants.into_keys()), &served, &mut advice, paths, margin);
    advice
}

/// The best time of an engine's own algorithms, for each kind of call.
fn fastest(rows: &[&Row], noise: f64) -> Fastest {
    let (faults, mut fastest) = (Faults::of(rows), Fastest::new());
    for row in rows.iter().filter(|row| row.cell.aggregate == 1) {
        let ran_a_file = row.used.algorithm.as_ref().is_some_and(|used| used.msccl().is_some());
        let is_sound = Setting::of(row).is_some_and(|setting| !faults.taints(row, setting));
        if let Some(timing) = row.timing.filter(|timing| is_sound && !ran_a_file && timing.median_us > 0.0) {
            let time = Estimate::of(&timing, noise);
            let best =
                fastest.entry((Subject::of(row), Variant::of(&row.cell), row.cell.bytes)).or_insert(time);
            *best = if time.log < best.log { time } else { *best };
        }
    }
    fastest
}

fn entrants<'a>(
    rows: &[&'a Row],
    native: &Fastest,
    nccl: &Fastest,
    noise: f64,
) -> BTreeMap<Entrant<'a>, Outcomes> {
    let of_files = || rows.iter().filter_map(|&row| Some((row, row.cell.algorithm.msccl()?)));
    let protocol = |row: &Row| row.used.protocol.or(row.cell.protocol);
    let faulty = of_files().filter(|(row, _)| !matches!(row.status, Status::Ok | Status::Skipped));
    let barred: BTreeSet<_> = faulty.map(|(row, name)| (name, protocol(row))).collect();
    let mut ratios: BTreeMap<Entrant, BTreeMap<_, Vec<_>>> = BTreeMap::new();
    for (row, name) in of_files().filter(|(row, _)| row.cell.aggregate == 1) {
        let (Some(timing), Some(protocol)) = (row.timing, protocol(row)) else { continue };
        let (cell, time) = (&row.cell, Estimate::of(&timing, noise));
        let key = (Subject::of(row), Variant::of(cell), cell.bytes);
        let ways = ratios.entry((key.0, cell.placement, name)).or_default();
        let is_sound = [Some(protocol), None].iter().all(|&protocol| !barred.contains(&(name, protocol)));
        if let (Some(candidate), Some(channels), true) =
            (native.get(&key), row.used.channels.or(cell.channels), is_sound)
        {
            let beside = nccl.get(&key).map(|nccl| nccl.over(time));
            ways.entry((cell.bytes, protocol, channels)).or_default().push((candidate.over(time), beside));
        }
    }
    let outcomes = |ways: BTreeMap<_, Vec<(Estimate, Option<Estimate>)>>| {
        let mut outcomes = Outcomes::new();
        for ((bytes, protocol, channels), ratios) in ways {
            let over_native = Estimate::mean(ratios.iter().map(|ratios| ratios.0)).unwrap_or_default();
            let over_nccl = Estimate::mean(ratios.iter().filter_map(|ratios| ratios.1));
            outcomes.entry(bytes).or_default().push(Outcome { protocol, channels, over_native, over_nccl });
        }
        outcomes
    };
    ratios.into_iter().map(|(entrant, ways)| (entrant, outcomes(ways))).collect()
}

/// The winning outcome at each size. A protocol that has been winning stays until another clearly beats it.
fn winners(outcomes: &Outcomes, margin: Margin) -> Vec<(u64, Option<Outcome>)> {
    let mut last: Option<Outcome> = None;
    let winner = |(&bytes, outcomes): (&u64, &Vec<Outcome>)| {
        let best = |protocol: Option<Protocol>| {
            let wins = outcomes.iter().filter(|each| margin.is_exceeded_by(each.over_native));
            let allowed = wins.filter(|each| protocol.is_none_or(|protocol| protocol == each.protocol));
            allowed
                .copied()
                .reduce(|best, next| if next.over_native.log > best.over_native.log { next } else { best })
        };
        let (fastest, staying) = (best(None), last.and_then(|last| best(Some(last.protocol))));
        let is_beaten = |staying: &Outcome| {
            fastest.is_some_and(|best| margin.is_exceeded_by(best.over_native.over(staying.over_native)))
        };
        last = staying.filter(|staying| !is_beaten(staying)).or(fastest);
        (bytes, last)
    };
    outcomes.iter().map(winner).collect()
}

/// Successive sizes that are won under one protocol.
fn ranges(winners: &[(u64, Option<Outcome>)]) -> Vec<MscclWin> {
    let protocol = |winner: &(u64, Option<Outcome>)| winner.1.map(|outcome| outcome.protocol);
    let range = |run: &[(u64, Option<Outcome>)]| {
        let outcomes = || run.iter().filter_map(|winner| winner.1);
        let over_nccl = outcomes().map(|each| each.over_nccl).collect::<Option<Vec<_>>>();
        Some(MscclWin {
            min_bytes: run[0].0,
            max_bytes: run[run.len() - 1].0,
            protocol: protocol(&run[0])?,
            channels: outcomes().map(|each| each.channels).max()?,
            over_native: Estimate::mean(outcomes().map(|each| each.over_native))?.value(),
            over_nccl: over_nccl.and_then(Estimate::mean).map(Estimate::value),
        })
    };
    winners.chunk_by(|a, b| protocol(a) == protocol(b)).filter_map(range).collect()
}

fn wins((subject, placement, name): Entrant, outcomes: &Outcomes, margin: Margin) -> MscclAdvice {
    MscclAdvice {
        name: name.into(),
        collective: subject.collective,
        shape: subject.shape,
        placement,
        compared: !outcomes.is_empty(),
        wins: ranges(&winners(outcomes, margin)),
        loads: Vec::new(),
        notes: Vec::new(),
    }
}

/// Keeps the outcomes that MSCCL's runtime could repeat, and notes why it could not repeat the others.
fn as_served(outcomes: &Outcomes, advice: &mut MscclAdvice, paths: &[PathBuf]) -> Outcomes {
    let mut kept: Outcomes = outcomes.keys().map(|&bytes| (bytes, Vec::new())).collect();
    if advice.wins.is_empty() {
        return kept;
    }
    let Some(path) = find(&advice.name, paths) else {
        advice.notes.push("the file was not found; name it with --msccl".into());
        return kept;
    };
    let mut notes = BTreeSet::new();
    for protocol in BTreeSet::from_iter(outcomes.values().flatten().map(|outcome| outcome.protocol)) {
        let served = Served::of(&path, protocol);
        let wins = advice.wins.iter().filter(|win| win.protocol == protocol);
        notes.extend(wins.filter_map(|win| obstacle(&served, advice.placement, win)));
        let Some(served) = served.ok().filter(|served| served.placement == advice.placement) else {
            continue;
        };
        for (bytes, outcomes) in outcomes.range(..=served.max_bytes) {
            let same =
                outcomes.iter().filter(|each| (each.protocol, each.channels) == (protocol, served.channels));
            kept.entry(*bytes).or_default().extend(same);
        }
    }
    advice.notes.extend(notes);
    kept
}

fn obstacle(served: &collbench_core::Result<Served>, placement: Placement, win: &MscclWin) -> Option<String> {
    match served {
        Err(cause) => Some(cause.to_string()),
        Ok(served) if served.placement != placement => {
            Some("MSCCL gives it only calls that are in place".into())
        }
        Ok(served) if served.max_bytes < win.max_bytes => {
            Some(format!("under {}, MSCCL would jam above {}", win.protocol, size::format(served.max_bytes)))
        }
        Ok(served) if served.channels != win.channels => {
            Some(format!("MSCCL runs it only on its own count of channels, {}", served.channels))
        }
        Ok(_) => None,
    }
}

/// Gives each size to the fastest file that wins it, and keeps as many ranges as MSCCL loads.
fn share_out(
    entrants: &[Entrant],
    served: &[Outcomes],
    advice: &mut [MscclAdvice],
    paths: &[PathBuf],
    margin: Margin,
) {
    let all: Vec<BTreeMap<_, _>> =
        served.iter().map(|outcomes| winners(outcomes, margin).into_iter().collect()).collect();
    let lead = |which: usize, bytes| Some(all[which].get(&bytes)?.as_ref()?.over_native.log);
    let mut loads = Vec::new();
    for (which, &(subject, placement, _)) in entrants.iter().enumerate() {
        let candidates = (0..entrants.len())
            .filter(|&other| (entrants[other].0, entrants[other].1) == (subject, placement));
        let is_first = |bytes| {
            candidates.clone().all(|other| (lead(other, bytes), which) <= (lead(which, bytes), other))
        };
        let own: Vec<_> =
            all[which].iter().map(|(&bytes, outcome)| (bytes, outcome.filter(|_| is_first(bytes)))).collect();
        loads.extend(ranges(&own).into_iter().map(|win| (which, win)));
    }
    let worth = |win: &MscclWin| {
        win.over_native.ln() * (2.0 * win.max_bytes as f64 / win.min_bytes.max(1) as f64).ln()
    };
    loads.sort_by(|a, b| worth(&b.1).total_cmp(&worth(&a.1)));
    for (position, (which, MscclWin { min_bytes, max_bytes, protocol, .. })) in loads.into_iter().enumerate()
    {
        let advice = &mut advice[which];
        match find(&advice.name, paths).filter(|_| position < MAX_LOADS) {
            Some(path) => advice.loads.push(MscclLoad {
                path: path.display().to_string(),
                min_bytes,
                max_bytes,
                protocol,
            }),
            None => advice.notes.push(format!(
                "the range from {} is left out, since MSCCL loads only {MAX_LOADS}",
                size::format(min_bytes)
            )),
        }
    }
    advice.iter_mut().for_each(|advice| advice.loads.sort_by_key(|load| load.min_bytes));
}

/// A sweep calls a file by its stem, with `#2` and so on for later files of the same stem.
fn find(name: &str, paths: &[PathBuf]) -> Option<PathBuf> {
    let numbered =
        name.rsplit_once('#').and_then(|(stem, number)| Some((stem, number.parse::<usize>().ok()?)));
    let (stem, number) = numbered.unwrap_or((name, 1));
    let file = |path: &PathBuf| if path.is_dir() { path.join(format!("{stem}.xml")) } else { path.clone() };
    let is_it = |path: &PathBuf| path.file_stem() == Some(Path::new(stem).as_os_str()) && path.is_file();
    std::path::absolute(paths.iter().map(file).filter(is_it).nth(number.checked_sub(1)?)?).ok()
}
