//! What the flags of `sweep` and its configuration file come to.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use collbench_analysis::nodes::floor::Floor;
use collbench_analysis::tune;
use collbench_comm::{MAX_RANKS, Options};
use collbench_core::collective::names::{self, fold};
use collbench_core::collective::{
    Algorithm, Collective, DataType, GemmShape, Placement, Protocol, ReduceOp, Transport, size,
};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Engine, Split};
use collbench_schedule::Slowdown;
use collbench_schedule::msccl::MscclFile;

use super::flags::SweepFlags;
use super::values::Values;
use crate::engine::nccl::Library;
use crate::sweep::{AlgorithmChoice, MAX_BATCH, Matrix, Request, inputs};

pub const MAX_AGGREGATE: u32 = 1024;

/// Everything that `sweep` was told.
pub struct Invocation {
    pub request: Request,
    pub out: Option<PathBuf>,
    pub labels: BTreeMap<String, String>,
    pub export: collbench_export::Options,
    pub dry_run: bool,
    /// `None` measures the whole grid.
    pub tuning: Option<tune::Options>,
    pub resume: bool,
    pub floors: Vec<Floor>,
}

impl SweepFlags {
    pub fn read(self, settings: &Settings) -> Result<Invocation> {
        let values = Values::new(&self, self.config.as_deref())?;
        let request = request(&values, &with_files(&values, settings.clone())?)?;
        let tuning = tuning(&values)?;
        let text = |key| values.one(key, |text| Ok(text.to_string()));
        let linger = values.one("linger", duration)?.unwrap_or_default();
        let resume = values.one("resume", switch)?.unwrap_or(false);
        if resume && text("out")?.is_none() {
            return Err(Error::invalid("--resume", "it needs --out, to say which run"));
        }
        Ok(Invocation {
            resume,
            floors: floors(&values, &request, tuning.is_some())?,
            request,
            out: text("out")?.map(PathBuf::from),
            labels: values.each("label", label)?.into_iter().collect(),
            export: collbench_export::Options {
                listen: text("listen")?,
                push: text("push")?,
                otlp: text("otlp")?,
                linger,
            },
            tuning,
            dry_run: values.one("dry-run", switch)?.unwrap_or(false),
        })
    }
}

/// Applies the flags that stand for settings.
fn with_files(values: &Values, mut settings: Settings) -> Result<Settings> {
    let dumps = [("dump-topology", settings::TOPO_DUMP_FILE), ("dump-graph", settings::GRAPH_DUMP_FILE)];
    for (key, name) in inputs::FLAGS.into_iter().chain(dumps) {
        match &values.paths(key, |path| Ok(path.display().to_string()))?[..] {
            [] => {}
            [path] => settings.set(name, path, &format!("--{key}")),
            _ => return Err(Error::invalid(format!("--{key}"), "it takes one file")),
        }
    }
    Ok(settings)
}

fn request(values: &Values, settings: &Settings) -> Result<Request> {
    let defaults = Request::default();
    let real_collectives: Vec<Collective> =
        Collective::ALL.iter().copied().filter(|&each| each != Collective::Custom).collect();
    let engines = engines(values)?;
    let algorithms = values.list("algorithms", |text| Ok(vec![algorithm_choices(text)?]))?;
    let mut threads =
        values.list("threads", |text| or_auto(text, |text| counts(text, Options::check_threads)))?;
    if threads.is_empty() {
        threads.push(settings.number(settings::THREADS, Options::check_threads)?);
    }
    let count = |key, least, most| values.one(key, |text| within(size::parse(text)?, least, most));
    let timeout = values.one("timeout", |text| duration(text).and_then(not_zero))?;
    let splits: Vec<Split> = values.list("split", |text| Ok(vec![text.parse()?]))?;
    Ok(Request {
        rounds: rounds(values, &splits)?.unwrap_or(defaults.rounds),
        splits,
        collectives: values.list("collectives", |text| names(text, &real_collectives))?,
        sizes: values.list("sizes", size::parse_range)?,
        algorithms: (!algorithms.is_empty()).then(|| distinct_choices(algorithms.concat())),
        all_algorithms: values.list("algorithms", |text| Ok(vec![fold(text) == "all"]))?.contains(&true),
        files: values.paths("msccl", MscclFile::load_all)?.concat(),
        protocols: values.list("protocols", |text| or_auto(text, |text| names(text, Protocol::ALL)))?,
        channels: values
            .list("channels", |text| or_auto(text, |text| counts(text, Options::check_channels)))?,
        threads,
        aggregates: values
            .list("aggregate", |text| counts(text, |count| within(count, 1, MAX_AGGREGATE.into())))?,
        dtypes: values.list("dtypes", |text| names(text, DataType::ALL))?,
        ops: values.list("ops", |text| names(text, ReduceOp::ALL))?,
        placements: values.list("placements", |text| names(text, Placement::ALL))?,
        roots: values.list("roots", roots)?,
        launches: values.list("launch", |text| Ok(vec![text.parse()?]))?,
        buffers: values.list("buffers", |text| names(text, Buffers::ALL))?,
        nccl_libraries: nccl_libraries(values, &engines)?,
        engines,
        settings: settings.clone(),
        backend: values
            .one("backend", |text| or_auto(text, |text| Ok(vec![text.parse()?])))?
            .and_then(|each| each[0]),
        requirements: values.list("require", |text| Ok(vec![text.parse()?]))?,
        ranks: count("ranks", 1, MAX_RANKS.into())?,
        virtual_nodes: count("virtual-nodes", 1, MAX_RANKS.into())?.unwrap_or(defaults.virtual_nodes),
        transport: values.one("transport", transport)?.flatten(),
        matrix: matrix(values)?,
        zero_copy: values.one("zero-copy", switch)?.unwrap_or(defaults.zero_copy),
        rotates: values.one("rotate", switch)?.unwrap_or(defaults.rotates),
        batch_length: count("batch", 1, MAX_BATCH)?.map(u64::from),
        unalign: count("unalign", 0, 1 << 20)?.map_or(defaults.unalign, u64::from),
        cell_time: values.one("cell-time", duration)?.unwrap_or(defaults.cell_time),
        timeout: timeout.unwrap_or(defaults.timeout),
        trace: values.one("trace", str::parse)?.unwrap_or(defaults.trace),
        shuffle: values.one("shuffle", size::parse)?,
        fault: values.one("plant-fault", str::parse)?,
        slowdown: slowdown(values)?,
        overlap: values.one("overlap", overlap)?.flatten(),
        tune: false,
    })
}

/// Empty is `auto`.
fn engines(values: &Values) -> Result<Vec<Engine>> {
    let choices: [(&[Engine], &[&str]); 4] = [
        (&[], &["auto"]),
        (&[Engine::Native], &["native"]),
        (&[Engine::Nccl], &["nccl"]),
        (Engine::ALL, &["both", "all"]),
    ];
    let given = values.list("engine", |text| Ok(vec![names::find("engine", text, &choices)?]))?;
    let engines = given.concat();
    if !engines.is_empty() && given.iter().any(|each| each.is_empty()) {
        return Err(Error::invalid("--engine", "auto cannot be listed with an engine"));
    }
    Ok(engines)
}

fn tuning(values: &Values) -> Result<Option<tune::Options>> {
    let defaults = tune::Options::default();
    let tolerance = values.one("tolerance", super::tune::tolerance)?;
    let max_channels = values.one("max-channels", |text| within(size::parse(text)?, 1, u32::MAX.into()))?;
    let workload = values.paths("workload", super::read_workload)?.pop();
    let given = [
        ("--tolerance", tolerance.is_some()),
        ("--max-channels", max_channels.is_some()),
        ("--workload", workload.is_some()),
    ];
    match (values.one("tune", switch)?, given.iter().find(|(_, is_given)| *is_given)) {
        (None, Some((flag, _))) => Err(Error::invalid(flag, "it needs --tune")),
        (None | Some(false), _) => Ok(None),
        (Some(true), _) if values.one("resume", switch)? == Some(true) => Err(Error::invalid(
            "--tune",
            "a search cannot be resumed. `collbench tune` takes the rows that it left",
        )),
        (Some(true), _) => {
            let tolerance = tolerance.unwrap_or(defaults.tolerance);
            Ok(Some(tune::Options { tolerance, max_channels, workload, ..defaults }))
        }
    }
}

fn floors(values: &Values, request: &Request, tunes: bool) -> Result<Vec<Floor>> {
    let floors = values.list("min-busbw", |text| Ok(vec![text.parse()?]))?;
    if tunes && !floors.is_empty() {
        return Err(Error::invalid(
            "--min-busbw",
            "it cannot go with --tune. Give it to `explain` afterwards",
        ));
    }
    Floor::check_all(&floors, if request.splits.is_empty() { &[Split::None] } else { &request.splits })?;
    Ok(floors)
}

fn rounds(values: &Values, splits: &[Split]) -> Result<Option<u32>> {
    let count = |text: &str| match fold(text).as_str() {
        "all" => Ok(u32::MAX),
        _ => within(size::parse(text)?, 1, u32::MAX.into()),
    };
    match values.one("rounds", count)? {
        Some(_) if !splits.iter().any(|split| split.has_rounds()) => {
            Err(Error::invalid("--rounds", "it needs --split pairs or rail-pairs"))
        }
        rounds => Ok(rounds),
    }
}

fn slowdown(values: &Values) -> Result<Slowdown> {
    let rank = |text: &str| within(size::parse(text)?, 0, MAX_RANKS.into());
    let link = |text: &str| match text.split_once(':') {
        Some((from, to)) => Ok((rank(from)?, rank(to)?)),
        None => Err(Error::Invalid(format!("`{text}` is not two ranks, such as 3:4"))),
    };
    let factor = |text: &str| {
        let factor = text.trim().parse::<f64>().ok().filter(|factor| (1.01..=100.0).contains(factor));
        factor.ok_or_else(|| Error::Invalid(format!("`{text}` is not a number from 1.01 to 100")))
    };
    let (rank, link, factor) =
        (values.one("slow-rank", rank)?, values.one("slow-link", link)?, values.one("slow-by", factor)?);
    if factor.is_some() && rank.is_none() && link.is_none() {
        return Err(Error::invalid("--slow-by", "it needs --slow-rank or --slow-link"));
    }
    Ok(Slowdown {
        rank,
        link,
        extra_percent: factor.map_or(100, |factor| ((factor - 1.0) * 100.0).round() as u16),
    })
}

fn transport(text: &str) -> Result<Option<Transport>> {
    use Transport::{Fabric, Ipc, Peer, Shm, Tcp};
    let choices: [(_, &[&str]); 6] = [
        (None, &["auto"]),
        (Some(Peer), &["peer"]),
        (Some(Ipc), &["ipc"]),
        (Some(Shm), &["shm"]),
        (Some(Tcp), &["tcp"]),
        (Some(Fabric), &["fabric"]),
    ];
    collbench_core::collective::names::find("transport", text, &choices)
}

fn overlap(text: &str) -> Result<Option<Option<GemmShape>>> {
    if text.contains(':') {
        return Ok(Some(Some(text.parse()?)));
    }
    names::find("kind of work", text, &[(Some(None), &["gemm"]), (None, &["none"])])
}

fn matrix(values: &Values) -> Result<Matrix> {
    let fraction = |text: &str| {
        let fraction = text.trim().parse().ok().filter(|fraction| (0.0..=1.0).contains(fraction));
        fraction.ok_or_else(|| Error::Invalid(format!("`{text}` is not a number from 0 to 1")))
    };
    let (skew, seed) = (values.one("alltoallv-skew", fraction)?, values.one("alltoallv-seed", size::parse)?);
    match values.paths("alltoallv-matrix", Matrix::read)?.pop() {
        Some(_) if skew.is_some() || seed.is_some() => {
            Err(Error::Invalid("an all-to-all-v takes a matrix or a skew, not both".into()))
        }
        Some(matrix) => Ok(matrix),
        None => Ok(Matrix::Skewed { skew: skew.unwrap_or(Matrix::DEFAULT_SKEW), seed: seed.unwrap_or(0) }),
    }
}

fn names<T: Clone + std::str::FromStr<Err = Error>>(text: &str, all: &[T]) -> Result<Vec<T>> {
    if fold(text) == "all" { Ok(all.to_vec()) } else { Ok(vec![text.parse()?]) }
}

fn or_auto<T>(text: &str, parse: impl Fn(&str) -> Result<Vec<T>>) -> Result<Vec<Option<T>>> {
    if fold(text) == "auto" { Ok(vec![None]) } else { Ok(parse(text)?.into_iter().map(Some).collect()) }
}

fn algorithm_choices(text: &str) -> Result<Vec<AlgorithmChoice>> {
    let built_in = Algorithm::ALL.iter().copied().map(AlgorithmChoice::BuiltIn);
    match fold(text).as_str() {
        "none" => Ok(Vec::new()),
        "all" => Ok(built_in.collect()),
        _ => {
            let known: Vec<AlgorithmChoice> =
                built_in.chain(AlgorithmChoice::NCCL_ONLY).chain([AlgorithmChoice::Auto]).collect();
            let names: Vec<String> = known.iter().map(AlgorithmChoice::name).collect();
            let names: Vec<[&str; 1]> = names.iter().map(|name| [name.as_str()]).collect();
            let spellings: Vec<_> = known.iter().zip(&names).map(|(each, name)| (each, &name[..])).collect();
            Ok(vec![names::find("algorithm", text, &spellings)?.clone()])
        }
    }
}

fn nccl_libraries(values: &Values, engines: &[Engine]) -> Result<Vec<Library>> {
    let refuse = |cause: String| Err(Error::invalid("--nccl-lib", cause));
    let given = values.paths("nccl-lib", Library::at)?;
    if let Some((_, twice)) = given
        .iter()
        .enumerate()
        .find(|(at, library)| given[..*at].iter().any(|other| other.version == library.version))
    {
        return refuse(format!("two are NCCL {}, so their rows could not be told apart", twice.version));
    }
    match (engines.contains(&Engine::Nccl), given.is_empty()) {
        (true, true) => Ok(vec![Library::find()?]),
        (false, false) if !engines.is_empty() => refuse("it needs --engine nccl".into()),
        _ => Ok(given),
    }
}

fn distinct_choices(mut algorithm_choices: Vec<AlgorithmChoice>) -> Vec<AlgorithmChoice> {
    let mut seen = std::collections::HashSet::new();
    algorithm_choices.retain(|choice| seen.insert(choice.name()));
    algorithm_choices
}

fn counts(text: &str, check: impl Fn(u64) -> Result<u32>) -> Result<Vec<u32>> {
    size::parse_range(text)?.into_iter().map(check).collect()
}

fn roots(text: &str) -> Result<Vec<Option<u32>>> {
    if fold(text) == "all" || text.trim() == "-1" {
        return Ok(vec![None]);
    }
    Ok(vec![Some(within(size::parse(text)?, 0, MAX_RANKS.into())?)])
}

fn within(value: u64, least: u64, most: u64) -> Result<u32> {
    let inside = (least..=most).contains(&value).then_some(value as u32);
    inside.ok_or_else(|| Error::Invalid(format!("{value} is outside the limits of {least} to {most}")))
}

pub(super) fn duration(text: &str) -> Result<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    // To humantime, `2M` is two months.
    let time = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok().filter(|&time| time <= YEAR);
    time.ok_or_else(|| {
        Error::Invalid(format!("`{text}` is not a time of up to a year, such as 50ms, 30s or 2m"))
    })
}

fn not_zero(time: Duration) -> Result<Duration> {
    Some(time).filter(|time| !time.is_zero()).ok_or_else(|| Error::Invalid("it must be longer than 0".into()))
}

fn switch(text: &str) -> Result<bool> {
    collbench_core::collective::names::find(
        "value",
        text,
        &[(true, &["on", "true", "yes", "1"]), (false, &["off", "false", "no", "0"])],
    )
}

fn label(text: &str) -> Result<(String, String)> {
    let pair = text.split_once('=').filter(|(key, _)| !key.trim().is_empty());
    pair.map(|(key, value)| (key.trim().into(), value.into()))
        .ok_or_else(|| Error::Invalid(format!("`{text}` is not KEY=VALUE")))
}
