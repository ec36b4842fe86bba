//! `collbench perf`, which stands in for nccl-tests: its choice of engine, its output and its exit codes.

mod flags;
mod json;
mod table;

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;

pub use flags::PerfFlags;

use collbench_comm::Config;
use collbench_comm::device::Device;
use collbench_comm::job::Job;
use collbench_core::collective::{Backend, Collective, DataType};
use collbench_core::settings::{self, Settings};
use collbench_core::{Error, Result};
use collbench_files::load_settings;
use collbench_run::{Buffers, Engine};

use super::{print, tell};
use crate::engine::nccl::{Feature, Library, ShmFiles};
use crate::sweep::perf::{self, Measurement, PerfLayout, PerfTest};
use crate::sweep::queues;

/// The share of `NCCL_TESTS_MIN_BW` that the mean must reach.
const BANDWIDTH_MARGIN: f64 = 0.9;
const HOPPER: u32 = 90;

/// nccl-tests' exit codes.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Code {
    Success = 0,
    Internal = 1,
    Cuda = 2,
    Nccl = 3,
    Timeout = 4,
    NotImplemented = 5,
    InvalidUsage = 6,
    WrongOrSlow = 7,
    BadCombination = 255,
}

struct Failure(Code, Error);

/// A test that is ready to run.
struct Session {
    flags: PerfFlags,
    test: PerfTest,
    backend: Backend,
    layout: PerfLayout,
    least_busbw_gb_s: Option<f64>,
}

#[derive(Default)]
struct Totals {
    failed_checks: u64,
    busbw_sum_gb_s: f64,
    measurements: u64,
}

/// This process's arguments. A program called `all_reduce_perf` and so on gets the command put in.
pub fn arguments() -> Vec<OsString> {
    let mut arguments: Vec<OsString> = std::env::args_os().collect();
    let program = arguments.first().and_then(|path| Path::new(path).file_name()).unwrap_or_default();
    if let Some((collective, _)) = program.to_string_lossy().into_owned().split_once("_perf") {
        arguments.splice(..1, ["collbench", "perf", collective].map(OsString::from));
    }
    arguments
}

/// The exit code for a refused command line, if its command is `perf`.
pub fn usage_code(arguments: &[OsString]) -> Option<u8> {
    let command = arguments.iter().skip(1).find(|argument| *argument != "--json")?;
    (command == "perf").then_some(Code::InvalidUsage as u8)
}

/// Runs the test and ends the process.
pub fn run(flags: PerfFlags) -> ! {
    let code = test(flags).unwrap_or_else(|Failure(code, error)| {
        super::output::tell_error(&error);
        code
    });
    ShmFiles::remove_own();
    let _ = std::io::stdout().flush();
    // SAFETY: neither call takes anything to be valid. NCCL logs through C's buffers, and its exit handlers
    // could wait for a kernel that never ends.
    unsafe {
        libc::fflush(std::ptr::null_mut());
        libc::_exit(code as i32)
    }
}

fn test(flags: PerfFlags) -> Result<Code, Failure> {
    let read = || {
        let (settings, warnings) = load_settings()?;
        warnings.iter().for_each(|warning| tell(format_args!("warning: {warning}")));
        let mut test = flags.test(&settings)?;
        let may_share = settings.is_on(settings::MULTI_RANK_GPU_ENABLE)?;
        // SAFETY: the first threads start with CUDA, or when the job is joined.
        unsafe {
            queues::reserve(if may_share { test.threads.saturating_mul(test.gpus_per_thread) } else { 1 })
        };
        let chosen = choose_engine(&flags, &mut test)?;
        Ok((settings, test, chosen))
    };
    let (settings, test, (backend, choice)) =
        read().map_err(|Failure(code, error)| Failure(code, flags.join.withdraw(error)))?;
    let processes = flags.join.join(&settings, None)?;
    let outcome = test_in(&processes, flags, &settings, test, (backend, choice));
    // The ranks' threads may outlive this one, so dropping the job would not be enough.
    processes.disconnect(outcome.as_ref().err().map(|Failure(_, error)| error.clone()));
    outcome
}

fn test_in(
    processes: &Job,
    flags: PerfFlags,
    settings: &Settings,
    mut test: PerfTest,
    (backend, choice): (Backend, String),
) -> Result<Code, Failure> {
    if processes.all_gather(&choice)?.iter().any(|other| other.split(',').next() != choice.split(',').next())
    {
        return Err(Error::Invalid(format!(
            "the processes would use different engines, and this one {choice}"
        ))
        .into());
    }
    let is_first = processes.rank() == 0;
    let first_gpu = settings.integer(settings::TESTS_DEVICE, 0..=1024)?.map(|first| first as u32);
    let layout = PerfLayout::agree(
        processes,
        &test,
        backend,
        first_gpu,
        settings.is_on(settings::MULTI_RANK_GPU_ENABLE)?,
    )?;
    let notices = fit(&mut test, &layout, backend)?;
    for notice in [format!("running {choice}")].iter().chain(&notices).filter(|_| is_first) {
        tell(format_args!("notice: {notice}"));
    }
    let least_busbw_gb_s = flags::number(settings, settings::TESTS_MIN_BW, f64::MAX)?;
    Session { flags, test, backend, layout, least_busbw_gb_s }.measure(processes, settings)
}

/// Fills in the library, if NCCL is to run. Gives the back end, and words for the engine with the reason.
fn choose_engine(flags: &PerfFlags, test: &mut PerfTest) -> Result<(Backend, String), Failure> {
    let found = match (flags.engine, &flags.nccl_lib) {
        (Some(Engine::Native), Some(_)) => {
            return Err(Error::invalid("--nccl-lib", "it needs --engine nccl").into());
        }
        (Some(Engine::Native), None) => Err("as asked".into()),
        (_, Some(path)) => Ok(Library::at(path)?),
        (Some(Engine::Nccl), None) => Ok(Library::find()?),
        (None, None) if flags.backend == Some(Backend::Cpu) => Err("since NCCL needs a GPU".into()),
        (None, None) => Library::find().map_err(|cause| format!("since {cause}")),
    };
    let needs_gpu =
        found.as_ref().map_or(flags.backend == Some(Backend::Cuda), |library| !library.runs_on_host);
    let on_host =
        flags.backend == Some(Backend::Cpu) || found.as_ref().is_ok_and(|library| library.runs_on_host);
    let gpus =
        if on_host { Err(Error::Unsupported("the back end is cpu".into())) } else { Device::cuda_count() };
    let backend = match gpus {
        Ok(_) => Backend::Cuda,
        Err(cause) if needs_gpu => return Err(Failure(Code::Cuda, cause)),
        Err(_) => Backend::Cpu,
    };
    let library = match found {
        Ok(library) => library,
        Err(_) if test.buffers != Buffers::Plain || test.cta_policy.is_some() => {
            return Err(Error::Unsupported("-R and -x cannot be honoured without NCCL".into()).into());
        }
        Err(reason) => {
            let place = if backend == Backend::Cpu { "the CPU" } else { "CUDA" };
            return Ok((backend, format!("the native engine on {place}, and not NCCL, {reason}")));
        }
    };
    if test.dtypes.len() > 1 && !library.version.has(Feature::FP8) {
        test.dtypes.retain(|dtype| !is_fp8(dtype));
    }
    let features = [
        (test.dtypes.iter().any(is_fp8), Feature::FP8),
        (test.buffers == Buffers::Symmetric, Feature::WINDOWS),
        (test.cta_policy.is_some(), Feature::CTA_POLICY),
    ];
    library.version.first_lack(features).map_or(Ok(()), |lack| Err(Error::Unsupported(lack)))?;
    let words = format!("NCCL {}, from {}", library.version, library.path.display());
    test.library = Some(library);
    Ok((backend, words))
}

fn is_fp8(dtype: &DataType) -> bool {
    matches!(dtype, DataType::F8E4M3 | DataType::F8E5M2)
}

/// NCCL reduces fp8 only from Hopper on, so `-d all` leaves it out on older GPUs, as nccl-tests does.
fn keep_reducible(dtypes: &mut Vec<DataType>, oldest_architecture: Option<u32>) -> Result<()> {
    dtypes.retain(|dtype| !is_fp8(dtype) || oldest_architecture.is_none_or(|it| it >= HOPPER));
    match dtypes.is_empty() {
        true => Err(Error::Unsupported("NCCL reduces fp8 only on Hopper and later GPUs".into())),
        false => Ok(()),
    }
}

/// Checks the test against its ranks, and cuts it to their memory. Gives what the user should hear.
fn fit(test: &mut PerfTest, layout: &PerfLayout, backend: Backend) -> Result<Vec<String>, Failure> {
    let (smallest, mut notices) = (layout.smallest_group(), Vec::new());
    if let Some(root) = test.root.filter(|&root| test.collective.has_root() && root >= smallest) {
        return Err(Error::invalid("-r", format!("{root} is outside 0 to {}", smallest - 1)).into());
    }
    if test.library.is_some() && test.collective.reduces() {
        keep_reducible(&mut test.dtypes, layout.ranks.iter().filter_map(|rank| rank.architecture).min())?;
    }
    if test.min_bytes > layout.max_bytes {
        let cause = format!("the memory allows no size above {}", layout.max_bytes);
        return Err(Failure(Code::BadCombination, Error::invalid("-b", cause)));
    }
    if test.max_bytes > layout.max_bytes {
        test.max_bytes = layout.max_bytes;
        notices.push(format!("the largest size is cut to {} to fit the memory", test.max_bytes));
    }
    layout
        .group_sizes()
        .into_iter()
        .try_for_each(|ranks| test.traffic.check(ranks, test.min_bytes, test.max_bytes))?;
    if smallest == 1 {
        notices.push("with one rank, this test measures no communication".into());
    }
    if layout.most_channels.is_some() && backend == Backend::Cuda {
        notices.push("ranks share a GPU, so no link between GPUs is measured".into());
    }
    if test.library.is_none() && matches!(test.collective, Collective::SendRecv | Collective::AllToAllV) {
        notices.push(
            "the native engine cannot run this in place, so those columns use separate buffers too".into(),
        );
    }
    Ok(notices)
}

impl Session {
    fn measure(&self, processes: &Job, settings: &Settings) -> Result<Code, Failure> {
        let (flags, is_first) = (&self.flags, processes.rank() == 0);
        let show = |text: String| if is_first && !flags.json { print(text) } else { Ok(()) };
        let file = processes
            .all_ok(flags.output_file.as_deref().filter(|_| is_first).map(json::create).transpose())?;
        let mut document =
            (file.is_some() || is_first && flags.json).then(|| json::Document::new(self, settings));
        file.iter().for_each(|(path, _)| tell(format_args!("notice: writing JSON to {}", path.display())));
        let config = Config::following(settings)?;

        show(table::header(self))?;
        let mut totals = Totals::default();
        let outcome = perf::run(processes, &self.test, &self.layout, config, |line| {
            line.measurements.iter().for_each(|half| totals.add(half));
            document.iter_mut().for_each(|document| document.add(self, line));
            show(table::row(self, line))
        });
        if let Some(document) = document {
            let document = document.finish(self, outcome.as_ref().map(|()| &totals));
            if let Some((path, mut file)) = file {
                writeln!(file, "{document}").map_err(|cause| Error::failed(path.display(), cause))?;
            }
            flags.json.then(|| print(format_args!("{document:#}"))).transpose()?;
        }
        outcome.map_err(|error| self.announce(processes, error))?;
        show(table::footer(self, &totals))?;
        // Groups differ in size, and so in bandwidth. The printed figure decides for all.
        let is_sound = totals.failed_checks == 0 && self.is_fast_enough(&totals) != Some(false);
        Ok(if processes.announce(|| is_sound)? { Code::Success } else { Code::WrongOrSlow })
    }

    /// Prints the line by which parsers know that a test has failed.
    fn announce(&self, processes: &Job, error: Error) -> Failure {
        let failure = match Failure::from(error) {
            Failure(Code::Internal, error) if self.test.library.is_some() => Failure(Code::Nccl, error),
            other => other,
        };
        let host = &processes.member(processes.rank()).host;
        let kinds: &[&str] = match failure.0 {
            Code::Nccl => &["NCCL failure"],
            Code::Timeout => &["timeout", "failure"],
            _ => &["failure"],
        };
        for kind in kinds.iter().filter(|_| !self.flags.json) {
            let _ = print(format_args!("{host}: Test {kind} '{}'", failure.1));
        }
        failure
    }

    fn engine(&self) -> Engine {
        if self.test.library.is_some() { Engine::Nccl } else { Engine::Native }
    }

    fn shown_time_us(&self, half: &Measurement) -> f64 {
        if self.flags.shows_enqueue_time == 1 { half.enqueue_us } else { half.time_us }
    }

    /// `None` if no floor is set.
    fn is_fast_enough(&self, totals: &Totals) -> Option<bool> {
        self.least_busbw_gb_s.map(|least| totals.mean_busbw_gb_s() >= least * BANDWIDTH_MARGIN)
    }
}

impl Totals {
    fn add(&mut self, half: &Measurement) {
        self.failed_checks += u64::from(half.failed_threads);
        self.busbw_sum_gb_s += half.busbw_gb_s;
        self.measurements += 1;
    }

    fn mean_busbw_gb_s(&self) -> f64 {
        self.busbw_sum_gb_s / self.measurements.max(1) as f64
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidUsage,
            Error::Unsupported(_) => Code::NotImplemented,
            Error::Timeout(_) => Code::Timeout,
            Error::Failed(_) => Code::Internal,
        };
        Self(code, error)
    }
}

/// Now, as `2026-01-31 23:59:59` in the host's time zone.
fn local_time() -> String {
    // SAFETY: the record is plain data that `localtime_r` fills, and both pointers are to locals.
    let time = unsafe {
        let mut time: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut time);
        time
    };
    let (year, month) = (time.tm_year + 1900, time.tm_mon + 1);
    format!("{year}-{month:02}-{:02} {:02}:{:02}:{:02}", time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fp8_is_reduced_only_from_hopper_on() {
        for (architecture, kept) in [(Some(89), 1), (Some(90), 2), (None, 2)] {
            let mut dtypes = vec![DataType::F32, DataType::F8E5M2];
            keep_reducible(&mut dtypes, architecture).unwrap();
            assert_eq!(dtypes.len(), kept);
        }
        assert!(matches!(keep_reducible(&mut vec![DataType::F8E4M3], Some(80)), Err(Error::Unsupported(_))));
    }
}
