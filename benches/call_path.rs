//! Times `Communicator::run` on changing buffers against a prepared launch, and what a new size costs the caller.
//!
//! `cargo bench --bench call_path -- [cuda] [RANKS]`

use std::sync::Barrier;
use std::time::Instant;

use collbench::{Buffer, Call, Communicator, Config, DataType, Device, Options, ReduceOp, Result, Stream};
use collbench_core::threads::on_threads;

const SIZES: [u64; 7] = [1 << 10, 12_344, 64 << 10, 512 << 10, 3_000_000, 16 << 20, 64 << 20];
const TURNS: usize = 9;
const NEW_SIZES: u64 = 100;
/// Buffers take turns among this many places of one allocation, which overlap so that the caches help both alike.
const PLACES: u64 = 64;

struct Rank<'a> {
    communicator: Communicator,
    stream: Stream,
    memory: [Buffer; 2],
    start: &'a Barrier,
}

impl Rank<'_> {
    fn call(&self, bytes: u64, turn: u64) -> Result<[Call; 1]> {
        let [input, output] = self.memory.each_ref().map(|memory| memory.slice(turn % PLACES * 256, bytes));
        Ok([Call::all_reduce(&input?, &output?, bytes / 4, DataType::F32, ReduceOp::Sum)])
    }

    /// The microseconds for each of `calls`: until it has been queued, and until it has ended.
    fn time(&mut self, calls: u64, mut queue: impl FnMut(&mut Self, u64) -> Result<()>) -> Result<[f64; 2]> {
        self.start.wait();
        let began = Instant::now();
        (0..calls).try_for_each(|turn| queue(self, turn))?;
        let queued = began.elapsed();
        self.stream.synchronize()?;
        Ok([queued, began.elapsed()].map(|time| time.as_secs_f64() * 1e6 / calls as f64))
    }

    fn run(&mut self, bytes: u64, turn: u64) -> Result<()> {
        self.communicator.run(&self.call(bytes, turn)?, &mut self.stream)
    }

    fn compare(&mut self, bytes: u64) -> Result<()> {
        let prepared = self.communicator.prepare(&self.call(bytes, 0)?, &Options::default())?;
        let (calls, mut times) = (((64 << 20) / bytes).clamp(2, 500), [Vec::new(), Vec::new()]);
        for _ in 0..TURNS {
            times[0].push(self.time(calls, |rank, _| prepared.launch(&mut rank.stream))?[1]);
            times[1].push(self.time(calls, |rank, turn| rank.run(bytes, turn))?[1]);
        }
        let [launch_us, run_us] =
            times.map(|mut times| *times.select_nth_unstable_by(TURNS / 2, f64::total_cmp).1);
        let [new_us, _] =
            self.time(calls.min(NEW_SIZES), |rank, turn| rank.run(bytes - 4 * (turn + 1), turn))?;
        if self.communicator.rank() == 0 {
            println!("{bytes:>9} {launch_us:>11.1} {run_us:>9.1} {:>6.2} {new_us:>11.0}", run_us / launch_us);
        }
        Ok(())
    }
}

fn main() -> Result<()> {
    let arguments = Vec::from_iter(std::env::args());
    let device = if arguments.iter().any(|it| it == "cuda") { Device::cuda(0)? } else { Device::cpu() };
    let ranks = arguments.iter().find_map(|it| it.parse().ok()).unwrap_or(4);
    let start = Barrier::new(ranks);
    println!("{ranks} ranks on {}\n    bytes prepared_us    run_us  ratio new_size_us", device.name());
    let measure = |communicator: Communicator| {
        let memory = || device.alloc(SIZES[SIZES.len() - 1] + PLACES * 256);
        let mut rank =
            Rank { communicator, stream: device.stream()?, memory: [memory()?, memory()?], start: &start };
        SIZES.into_iter().try_for_each(|bytes| rank.compare(bytes))
    };
    on_threads(Communicator::local(&vec![device.clone(); ranks], &Config::default())?, measure)
        .into_iter()
        .collect()
}
