//! nccl-tests' flags and variables, and the test that they come to.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use collbench_core::collective::limits::MAX_AGGREGATE;
use collbench_core::collective::names::fold;
use collbench_core::collective::{Backend, Collective, DataType, ReduceOp, size};
use collbench_core::settings::{self, Settings, parse_integer};
use collbench_core::{Error, Result};
use collbench_run::{Buffers, Engine};

use super::{Code, Failure};
use crate::cli::join::JoinFlags;
use crate::sweep::perf::{Average, Blocking, PerfTest, SplitRule, Traffic};

const EXAMPLES: &str = "Examples:
  collbench perf allreduce -b 8 -e 128M -f 2 -g 8
  mpirun -np 16 collbench perf alltoall -b 1M -e 1G -f 2
  ln -s \"$(command -v collbench)\" all_reduce_perf && ./all_reduce_perf -b 1G -e 1G -g 8";

/// Without `-T`, a wait still ends.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_ITERATIONS: u32 = 10_000_000;

#[derive(Args)]
#[command(after_help = EXAMPLES, args_override_self = true, allow_negative_numbers = true, infer_long_args = true)]
pub struct PerfFlags {
    /// allreduce, allgather, reducescatter, broadcast, reduce, alltoall, alltoallv, gather, scatter or sendrecv
    collective: String,
    /// Threads in this process
    #[arg(short = 't', long = "nthreads", default_value = "1", value_parser = within(1, 1024))]
    threads: u32,
    /// GPUs for each thread
    #[arg(short, long = "ngpus", default_value = "1", value_parser = within(1, 1024))]
    gpus: u32,
    /// The first size
    #[arg(short = 'b', long = "minbytes", default_value = "32M")]
    min_bytes: String,
    /// The last size
    #[arg(short = 'e', long = "maxbytes", default_value = "32M")]
    max_bytes: String,
    /// What is added to get the next size
    #[arg(short = 'i', long = "stepbytes", default_value = "1M")]
    step_bytes: String,
    /// Above 1, what a size is multiplied by instead
    #[arg(short = 'f', long = "stepfactor", default_value = "1", value_parser = within(0, u32::MAX))]
    step_factor: u32,
    /// Timed iterations
    #[arg(short = 'n', long = "iters", default_value = "20", value_parser = within(1, MAX_ITERATIONS))]
    iterations: u32,
    /// Iterations before timing, at each doubling of the size
    #[arg(short, long = "warmup_iters", default_value = "1", value_parser = within(0, MAX_ITERATIONS))]
    warm_ups: u32,
    /// Operations in an iteration, issued as one group
    #[arg(short = 'm', long = "agg_iters", default_value = "1", value_parser = within(1, MAX_AGGREGATE))]
    aggregate: u32,
    /// Repeats of all sizes. 0 never ends
    #[arg(short = 'N', long = "run_cycles", default_value = "1", value_parser = within(0, u32::MAX))]
    cycles: u32,
    /// Checked runs of each measurement
    #[arg(short, long = "check", default_value = "1", value_parser = within(0, MAX_ITERATIONS))]
    checks: u32,
    /// sum, prod, max, min, avg, mulsum or all
    #[arg(short, long, default_value = "sum")]
    op: String,
    /// int8, uint8, int32, uint32, int64, uint64, half, float, double, bfloat16, f8e4m3, f8e5m2 or all
    #[arg(short, long, default_value = "float")]
    datatype: String,
    /// A rank. -1 or all takes each in turn
    #[arg(short, long, default_value = "0")]
    root: String,
    /// The time over all threads: 0 the first's, 1 the mean, 2 the least, 3 the most
    #[arg(short, long, default_value = "1", value_parser = within(0, 3))]
    average: u32,
    /// After each iteration: 0 nothing, 1 a wait and a barrier, 2 a wait, 3 a wait and an untimed barrier
    #[arg(short = 'z', long, default_value = "0", value_parser = within(0, 3))]
    blocking: u32,
    /// Capture the iterations in a CUDA graph, and launch it this many times
    #[arg(short = 'G', long = "cudagraph", default_value = "0", value_parser = within(0, MAX_ITERATIONS))]
    graph_launches: u32,
    /// 1 times each iteration on the GPU, and adds four columns to each half
    #[arg(short = 'I', long = "per_iter_timing", default_value = "0", value_parser = within(0, 1))]
    times_each_iteration: u32,
    /// The first iterations to leave out of those columns
    #[arg(short = 'K', long = "per_iter_skip", default_value = "0", value_parser = within(0, MAX_ITERATIONS))]
    pub skipped_iterations: u32,
    /// 1 shows the time to queue an operation. Bandwidths are unchanged
    #[arg(short = 'C', long = "report_cputime", default_value = "0", value_parser = within(0, 1))]
    pub shows_enqueue_time: u32,
    /// 0 or 1. Ranks always make their communicators in parallel
    #[arg(short, long = "parallel_init", default_value = "0", value_parser = within(0, 1))]
    pub parallel_init: u32,
    /// Seconds allowed for one wait. 0 allows 600
    #[arg(short = 'T', long, default_value = "0", value_parser = within(0, 31_536_000))]
    timeout: u32,
    /// With NCCL: 1 registers the buffers, and 2 makes them a symmetric window
    #[arg(short = 'R', long = "local_register", default_value = "0", value_parser = within(0, 2))]
    register: u32,
    /// With NCCL: 0 its default, 1 efficiency, 2 no CTAs
    #[arg(short = 'x', long = "cta_policy", value_parser = within(0, 2))]
    cta_policy: Option<u32>,
    /// Shift both buffers by this many elements
    #[arg(short, long, default_value = "0", value_parser = within(0, 1 << 20))]
    unalign: u32,
    /// 1 ends each row with the date and time
    #[arg(short = 'S', long = "report_timestamps", default_value = "0", value_parser = within(0, 1))]
    pub shows_timestamps: u32,
    /// Also write the results to this .json file. An existing one is kept
    #[arg(short = 'J', long = "output_file", value_name = "FILE")]
    pub output_file: Option<PathBuf>,

    /// Only 0 is supported
    #[arg(short = 'y', long = "stream_null", default_value = "0", value_parser = within(0, 1))]
    null_stream: u32,
    /// Only 0 is supported
    #[arg(short = 'D', long = "device_implementation", default_value = "0", value_parser = within(0, u32::MAX))]
    device_implementation: u32,
    /// It matters only with -D
    #[arg(short = 'V', long = "device_cta_count", value_parser = within(1, u32::MAX))]
    _device_ctas: Option<u32>,
    /// Only 0 is supported
    #[arg(short = 'M', long, default_value = "0", value_parser = within(0, 1))]
    memory: u32,
    /// Only 0 is supported. `collbench sweep` shows what NCCL chose
    #[arg(short = 'U', long, default_value = "0", value_parser = within(0, 1))]
    tuning: u32,

    /// nccl or native [default: nccl where it is installed]
    #[arg(long, help_heading = "Beyond nccl-tests")]
    pub engine: Option<Engine>,
    /// The libnccl file, or its folder
    #[arg(long, value_name = "PATH", help_heading = "Beyond nccl-tests")]
    pub nccl_lib: Option<PathBuf>,
    /// cuda or cpu [default: cuda if present, else with the native engine the CPU]
    #[arg(long, help_heading = "Beyond nccl-tests")]
    pub backend: Option<Backend>,
    #[arg(from_global)]
    pub json: bool,
    #[command(flatten)]
    pub join: JoinFlags,
}

impl PerfFlags {
    /// The test, for the native engine until a library is filled in.
    pub(super) fn test(&self, settings: &Settings) -> Result<PerfTest, Failure> {
        self.check_supported()?;
        let [min_bytes, max_bytes, step_bytes] =
            self.sizes().map_err(|error| Failure(Code::BadCombination, error))?;
        self.check_combination().map_err(|cause| Failure(Code::BadCombination, Error::Invalid(cause)))?;
        let collective = collective(&self.collective)?;
        let ops =
            [ReduceOp::Sum, ReduceOp::Prod, ReduceOp::Max, ReduceOp::Min, ReduceOp::Avg, ReduceOp::PreMulSum];
        let root = match fold(&self.root).as_str() {
            "all" => None,
            _ if self.root.trim() == "-1" => None,
            _ => Some(within(0, u32::MAX - 1)(&self.root).map_err(|cause| Error::invalid("-r", cause))?),
        };
        let mask = settings.parsed(settings::TESTS_SPLIT_MASK, SplitRule::parse_mask)?;
        Ok(PerfTest {
            collective,
            library: None,
            threads: self.threads,
            gpus_per_thread: self.gpus,
            min_bytes,
            max_bytes,
            step_bytes,
            step_factor: self.step_factor.into(),
            iterations: self.iterations,
            warm_ups: self.warm_ups,
            aggregate: self.aggregate,
            cycles: Some(self.cycles).filter(|&cycles| cycles > 0),
            checks: self.checks,
            dtypes: one_or_all("-d", &self.datatype, DataType::ALL)?,
            ops: one_or_all("-o", &self.op, &ops)?,
            root,
            average: [Average::First, Average::Mean, Average::Least, Average::Most][self.average as usize],
            blocking: [
                Blocking::Nothing,
                Blocking::WaitAndBarrier,
                Blocking::Wait,
                Blocking::WaitAndUntimedBarrier,
            ][self.blocking as usize],
            graph_launches: self.graph_launches,
            times_each_iteration: self.times_each_iteration == 1,
            timeout: if self.timeout == 0 {
                DEFAULT_TIMEOUT
            } else {
                Duration::from_secs(self.timeout.into())
            },
            buffers: Buffers::ALL[self.register as usize],
            cta_policy: self.cta_policy,
            unalign: self.unalign.into(),
            split: if mask.is_some() {
                mask
            } else {
                settings.parsed(settings::TESTS_SPLIT, SplitRule::parse)?
            },
            traffic: if collective == Collective::AllToAllV {
                traffic(settings)?
            } else {
                Traffic::Spread(0.0)
            },
        })
    }

    fn check_supported(&self) -> Result<()> {
        let unsupported = [
            (self.null_stream, "-y: the null stream"),
            (self.device_implementation, "-D: nccl-tests' own device kernels"),
            (self.memory, "-M: the memory report"),
            (self.tuning, "-U: the report of NCCL's choices, which `collbench sweep --engine nccl` gives,"),
        ];
        let asked = unsupported.into_iter().find(|(value, _)| *value != 0);
        asked.map_or(Ok(()), |(_, what)| Err(Error::Unsupported(format!("{what} cannot be honoured"))))
    }

    fn sizes(&self) -> Result<[u64; 3]> {
        let read = |flag, text: &str| {
            let bytes =
                text.trim().strip_prefix("0x").and_then(|digits| u64::from_str_radix(digits, 16).ok());
            bytes.map_or_else(|| size::parse(text), Ok).map_err(|cause| Error::invalid(flag, cause))
        };
        let [min, max, step] =
            [read("-b", &self.min_bytes)?, read("-e", &self.max_bytes)?, read("-i", &self.step_bytes)?];
        if min > max {
            return Err(Error::Invalid(format!("-b {min} is above -e {max}")));
        }
        if if self.step_factor > 1 { min == 0 } else { step == 0 } {
            return Err(Error::Invalid(
                "the size would never grow: give -b above 0 with -f, or -i above 0".into(),
            ));
        }
        Ok([min, max, step])
    }

    fn check_combination(&self) -> Result<(), String> {
        if self.graph_launches > 0 && (self.times_each_iteration == 1 || self.blocking > 0) {
            return Err("-I and -z cannot be honoured inside the graph of -G".into());
        }
        if self.skipped_iterations >= self.iterations {
            return Err(format!(
                "-K {} leaves none of {} iterations",
                self.skipped_iterations, self.iterations
            ));
        }
        match &self.output_file {
            Some(path) if path.extension().is_none_or(|extension| extension != "json") => {
                Err(format!("-J {}: the name must end in .json", path.display()))
            }
            _ => Ok(()),
        }
    }
}

fn collective(name: &str) -> Result<Collective> {
    let folded = fold(name);
    match folded.strip_suffix("perf").unwrap_or(&folded) {
        "hypercube" | "custom" => Err(Error::Unsupported(format!("{name} is not implemented"))),
        name => name.parse(),
    }
}

fn one_or_all<T: Copy + std::str::FromStr<Err = Error>>(flag: &str, text: &str, all: &[T]) -> Result<Vec<T>> {
    if fold(text) == "all" {
        return Ok(all.to_vec());
    }
    Ok(vec![text.parse().map_err(|cause| Error::invalid(flag, cause))?])
}

fn traffic(settings: &Settings) -> Result<Traffic> {
    const SUMMARY: &str = settings::TESTS_ALLTOALLV_PRINT_SUMMARY;
    if settings.is_on(SUMMARY)? {
        return Err(Error::Unsupported(format!("{SUMMARY} cannot be honoured")));
    }
    let scale = number(settings, settings::TESTS_ALLTOALLV_MATRIX_SCALE, f64::MAX)?.unwrap_or(1.0);
    let spread = number(settings, settings::TESTS_ALLTOALLV_SPREAD, 1.0)?.unwrap_or(1.0);
    let file = settings.file(settings::TESTS_ALLTOALLV_MATRIX_FILE, |path| Traffic::read(path, scale))?;
    Ok(file.unwrap_or(Traffic::Spread(spread)))
}

/// A variable that holds a number from 0 to `most`.
pub fn number(settings: &Settings, name: &str, most: f64) -> Result<Option<f64>> {
    settings.parsed(name, |text| match text.parse::<f64>() {
        Ok(value) if value > most => Err(Error::Invalid(format!("{value} is above {most}"))),
        Ok(value) if value >= 0.0 => Ok(value),
        _ => Err(Error::Invalid(format!("`{text}` is not a number of 0 or more"))),
    })
}

/// Reads an integer as C does.
fn within(least: u32, most: u32) -> impl Fn(&str) -> Result<u32, String> + Clone {
    move |text| {
        let value = parse_integer(text.trim()).and_then(|value| u32::try_from(value).ok());
        value
            .filter(|value| (least..=most).contains(value))
            .ok_or(format!("`{text}` is not a whole number from {least} to {most}"))
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;
    use crate::cli::{Arguments, Command};

    /// The input's lines are the arguments, `NCCL_TESTS_SPLIT`, its mask, and then a matrix.
    #[test]
    fn fuzz_perf() {
        let seeds: [&[u8]; 2] = [
            b"all_reduce_perf -b 0x8 -e 1.5M -f 2 -g 010 -d all -o max -r -1 --iters=5 -z 1\nMOD 0b10\n\n",
            b"alltoallv -b 1K -e 1K -g 2\n\n0x7\n0 64\n32 16\n",
        ];
        let matrix = tempfile::NamedTempFile::new().unwrap();
        collbench_testing::fuzz::run(&seeds, |bytes| {
            let text = String::from_utf8_lossy(bytes);
            let [words, split, mask, rows] = text.splitn(4, '\n').collect::<Vec<_>>()[..] else { return };
            let parsed = Arguments::try_parse_from(["collbench", "perf"].into_iter().chain(words.split(' ')));
            let Ok(Arguments { command: Command::Perf(flags), .. }) = parsed else { return };
            std::fs::write(&matrix, rows).unwrap();
            let given = Settings::of(&[
                (settings::TESTS_SPLIT, split),
                (settings::TESTS_SPLIT_MASK, mask),
                (settings::TESTS_ALLTOALLV_MATRIX_FILE, matrix.path().to_str().unwrap()),
            ]);
            let test = flags.test(&given).ok();
            assert!(test.is_some() || !seeds.contains(&bytes));
            if let Some(test) = test {
                test.split.map(|split| split.group(3));
                _ = test.traffic.check(2, test.min_bytes, test.max_bytes);
            }
        });
    }
}
