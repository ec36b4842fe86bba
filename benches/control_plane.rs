//! What joining and a round cost process 0, with real processes that meet on loopback and measure nothing.
//!
//! `cargo bench --bench control_plane -- --processes 256,2048,4096`. All processes share this machine's cores, so on a
//! cluster the times lie between process 0's CPU time and the wall time.

#[path = "../tests/peers/address.rs"]
mod address;

use std::io::Read;
use std::process::{Child, Command, ExitCode};
use std::time::{Duration, Instant};

use clap::Parser;
use collbench_comm::job::{Job, JoinOptions};
use collbench_core::Result;
use collbench_core::settings::Settings;
use collbench_core::threads::on_threads;

const ROUNDS: u32 = 10;
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Parser)]
struct Flags {
    /// The sizes of the jobs
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "256,2048")]
    processes: Vec<u32>,
    /// Ranks in each process
    #[arg(long, value_name = "N", default_value = "1")]
    ranks: u32,
    /// Be this process of a job
    #[arg(long, hide = true, requires = "rendezvous")]
    process: Option<u32>,
    #[arg(long, hide = true)]
    rendezvous: Option<String>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() -> ExitCode {
    let flags = Flags::parse();
    let is_sound = match flags.process {
        Some(process) => {
            let outcome = take_part(process, &flags);
            // The others would only repeat it.
            outcome.as_ref().err().filter(|_| process == 0).inspect(|error| eprintln!("{error}"));
            outcome.is_ok()
        }
        None => {
            println!("processes  ranks  join s  its CPU s  round ms  its CPU ms  its memory MiB");
            flags.processes.iter().all(|&processes| launch(processes, flags.ranks))
        }
    };
    ExitCode::from(u8::from(!is_sound))
}

/// Starts a job, and says whether all of it succeeded.
fn launch(processes: u32, ranks: u32) -> bool {
    let (address, (gate, closer)) = (address::free_address(), std::io::pipe().unwrap());
    let start = |process| {
        let flags =
            format!("--process {process} --processes {processes} --ranks {ranks} --rendezvous {address}");
        Command::new("/proc/self/exe").args(flags.split(' ')).stdin(gate.try_clone()?).spawn()
    };
    let mut children: Vec<Child> = Vec::new();
    if let Err(cause) =
        (0..processes).try_for_each(|process| start(process).map(|child| children.push(child)))
    {
        eprintln!("this machine holds only {} processes: {cause}", children.len());
        children.iter_mut().for_each(|child| _ = child.kill());
    }
    // All join at once, as under a launcher, and starting them is not timed.
    drop(closer);
    let succeeded =
        children.iter_mut().filter_map(|child| child.wait().ok()).filter(|status| status.success());
    succeeded.count() == processes as usize
}

fn take_part(process: u32, flags: &Flags) -> Result<()> {
    let _ = std::io::stdin().read(&mut [0]);
    let options = JoinOptions {
        rendezvous: flags.rendezvous.clone(),
        process: Some(process),
        processes: Some(flags.processes[0]),
        join_timeout: PATIENCE,
        timeout: PATIENCE,
    };
    let began = Moment::now();
    let processes = Job::join(&options, &Settings::default())?;
    let jobs = Vec::from_iter(processes.expand(flags.ranks)?.iter().map(Job::fault_tolerant));
    let moments = on_threads(&jobs, |job| {
        job.gather_each(&())?;
        let joined = Moment::now();
        // Each sample takes one such agreement, and in a split job a second.
        for _ in 0..ROUNDS {
            assert_eq!(job.reduce(&job.rank(), |all| all.into_iter().max())?, Some(job.ranks() - 1));
        }
        let sampled = Moment::now();
        job.gather_each(&()).map(|_| (joined, sampled))
    });
    let (joined, sampled) = Result::<Vec<_>>::from_iter(moments)?[0];
    if process == 0 {
        let [join_s, join_cpu_s] = joined.seconds_since(began);
        let [round_ms, round_cpu_ms] = sampled.seconds_since(joined).map(|all| all * 1e3 / f64::from(ROUNDS));
        let (processes, ranks, memory_mib) = (processes.ranks(), jobs[0].ranks(), peak_memory_kib() / 1024.0);
        println!(
            "{processes:>9} {ranks:>6} {join_s:>7.2} {join_cpu_s:>10.2} {round_ms:>9.1} {round_cpu_ms:>11.1} {memory_mib:>15.1}"
        );
    }
    Ok(())
}

/// The wall clock, and this process's CPU time.
#[derive(Clone, Copy)]
struct Moment(Instant, Duration);

impl Moment {
    fn now() -> Self {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: the pointer is to a whole `timespec`, and this clock always exists.
        unsafe { libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time) };
        Self(Instant::now(), Duration::new(time.tv_sec as u64, time.tv_nsec as u32))
    }

    fn seconds_since(self, earlier: Self) -> [f64; 2] {
        [self.0 - earlier.0, self.1 - earlier.1].map(|time| time.as_secs_f64())
    }
}

fn peak_memory_kib() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse().unwrap()
}
