//! Where each MSCCL file wins. Its candidates are the native engine's own algorithms, which run on the same executor:
//! against NCCL, a faster executor would pass for a better schedule.

use std::collections::{BTreeMap, BTreeSet};

use collbench_core::Result;
use collbench_core::collective::{Placement, Protocol, size};
use collbench_run::{Engine, Row};

use super::calls::{Subject, Variant};
use super::evidence::{BarredSettings, Platform, find_outliers, without_outliers};
use super::setting::JobSetting;
use super::{Lookup, MscclAdvice, MscclLoad, MscclWin};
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

/// What MSCCL's runtime makes of a file under one protocol.
pub struct MscclFile {
    pub path: String,
    /// It runs the file only on this count, at this placement, and up to this size.
    pub channels: u32,
    pub placement: Placement,
    pub max_bytes: u64,
}

/// A file's name, and the calls that it was given.
type FileCalls<'a> = (Subject, Placement, &'a str);
type Outcomes = BTreeMap<u64, Vec<Outcome>>;
type Fastest = BTreeMap<(Subject, Variant, u64), Estimate>;

pub fn advise_on_msccl(rows: &[&Row], lookup: &dyn Lookup, tolerance: f64, noise: f64) -> Vec<MscclAdvice> {
    let has_files = rows.iter().any(|row| row.cell.is_msccl());
    let Some(Ok(platform)) = has_files.then(|| Platform::choose(rows, Some(Engine::Native))) else {
        return Vec::new();
    };
    let is_beside =
        |row: &&Row| Platform { engine: Engine::Native, nccl_version: None, ..Platform::of(row) } == platform;
    let beside = Vec::from_iter(rows.iter().copied().filter(is_beside));
    let [native, nccl] =
        [Some(platform), Platform::choose(&beside, Some(Engine::Nccl)).ok()].map(|platform| {
            let own = Vec::from_iter(rows.iter().copied().filter(|row| Some(Platform::of(row)) == platform));
            without_outliers(&own, &find_outliers(&own, noise))
        });
    let margin = Margin::new(tolerance, Z_WIN);
    let advise = |(&file, outcomes): (&FileCalls, &Outcomes)| {
        let mut advice = wins(file, outcomes, margin);
        let (outcomes, path) = as_served(outcomes, &mut advice, lookup);
        (
            advice,
            Loadable { subject: file.0, path, winners: winners(&outcomes, margin).into_iter().collect() },
        )
    };
    let files = outcomes_of_files(&native, &fastest(&native, noise), &fastest(&nccl, noise), noise);
    let (mut advice, loadable): (Vec<_>, Vec<_>) = files.iter().map(advise).unzip();
    share_out(&loadable, &mut advice);
    advice
}

/// Where a file wins as MSCCL's runtime would run it.
struct Loadable {
    subject: Subject,
    path: String,
    winners: BTreeMap<u64, Option<Outcome>>,
}

/// The best time of an engine's own algorithms, for each kind of call.
fn fastest(rows: &[&Row], noise: f64) -> Fastest {
    let (faults, mut fastest) = (BarredSettings::of(rows, &[]), Fastest::new());
    for row in rows.iter().filter(|row| row.cell.aggregate == 1) {
        let ran_a_file = row.used.algorithm.as_ref().is_some_and(|used| used.msccl().is_some());
        let is_sound = JobSetting::of(row).is_some_and(|setting| !faults.taints(row, setting));
        if let Some(timing) = row.timing.filter(|timing| is_sound && !ran_a_file && timing.median_us > 0.0) {
            let time = Estimate::of(&timing, noise);
            let best =
                fastest.entry((Subject::of(row), Variant::of(&row.cell), row.cell.bytes)).or_insert(time);
            *best = if time.log < best.log { time } else { *best };
        }
    }
    fastest
}

fn outcomes_of_files<'a>(
    rows: &[&'a Row],
    native: &Fastest,
    nccl: &Fastest,
    noise: f64,
) -> BTreeMap<FileCalls<'a>, Outcomes> {
    let of_files = || rows.iter().filter_map(|&row| Some((row, row.cell.algorithm.msccl()?)));
    let protocol = |row: &Row| row.used.protocol.or(row.cell.protocol);
    let faulty = of_files().filter(|(row, _)| row.is_fault());
    let barred: BTreeSet<_> = faulty.map(|(row, name)| (name, protocol(row))).collect();
    let mut ratios: BTreeMap<FileCalls, BTreeMap<_, Vec<_>>> = BTreeMap::new();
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
    ratios.into_iter().map(|(file, ways)| (file, outcomes(ways))).collect()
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

fn wins((subject, placement, name): FileCalls, outcomes: &Outcomes, margin: Margin) -> MscclAdvice {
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

/// The outcomes that MSCCL's runtime could repeat, and the file's path. It notes why it could not repeat the others.
fn as_served(outcomes: &Outcomes, advice: &mut MscclAdvice, lookup: &dyn Lookup) -> (Outcomes, String) {
    let mut kept: Outcomes = outcomes.keys().map(|&bytes| (bytes, Vec::new())).collect();
    let (mut notes, mut path) = (BTreeSet::new(), String::new());
    let protocols = BTreeSet::from_iter(outcomes.values().flatten().map(|outcome| outcome.protocol));
    for protocol in protocols.into_iter().filter(|_| !advice.wins.is_empty()) {
        let Some(served) = lookup.msccl_file(&advice.name, protocol) else {
            notes.insert("the file was not found; name it with --msccl".into());
            break;
        };
        let wins = advice.wins.iter().filter(|win| win.protocol == protocol);
        notes.extend(wins.filter_map(|win| why_not_served(&served, advice.placement, win)));
        let Some(served) = served.ok().filter(|served| served.placement == advice.placement) else {
            continue;
        };
        for (bytes, outcomes) in outcomes.range(..=served.max_bytes) {
            let same =
                outcomes.iter().filter(|each| (each.protocol, each.channels) == (protocol, served.channels));
            kept.entry(*bytes).or_default().extend(same);
        }
        path = served.path;
    }
    advice.notes.extend(notes);
    (kept, path)
}

fn why_not_served(served: &Result<MscclFile>, placement: Placement, win: &MscclWin) -> Option<String> {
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
fn share_out(files: &[Loadable], advice: &mut [MscclAdvice]) {
    let lead = |which: usize, bytes| Some(files[which].winners.get(&bytes)?.as_ref()?.over_native.log);
    let calls = |which: usize| (files[which].subject, advice[which].placement);
    let mut loads = Vec::new();
    for (which, file) in files.iter().enumerate() {
        let is_first = |bytes| {
            let mut alike = (0..files.len()).filter(|&other| calls(other) == calls(which));
            alike.all(|other| (lead(other, bytes), which) <= (lead(which, bytes), other))
        };
        let own = file.winners.iter().map(|(&bytes, outcome)| (bytes, outcome.filter(|_| is_first(bytes))));
        loads.extend(ranges(&Vec::from_iter(own)).into_iter().map(|win| (which, win)));
    }
    let worth = |win: &MscclWin| {
        win.over_native.ln() * (2.0 * win.max_bytes as f64 / win.min_bytes.max(1) as f64).ln()
    };
    loads.sort_by(|a, b| worth(&b.1).total_cmp(&worth(&a.1)));
    for (which, win) in loads.drain(MAX_LOADS.min(loads.len())..) {
        let from = size::format(win.min_bytes);
        advice[which]
            .notes
            .push(format!("the range from {from} is left out, since MSCCL loads only {MAX_LOADS}"));
    }
    loads.sort_by_key(|(_, win)| win.min_bytes);
    for (which, MscclWin { min_bytes, max_bytes, protocol, .. }) in loads {
        advice[which].loads.push(MscclLoad {
            path: files[which].path.clone(),
            min_bytes,
            max_bytes,
            protocol,
        });
    }
}
