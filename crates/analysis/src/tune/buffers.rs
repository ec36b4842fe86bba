//! What registered and symmetric buffers gain. No setting gives them to a job, so they are advised apart.

use collbench_run::{Buffers, Engine, Row};

use super::env::EnvComparison;
use super::{BufferGain, Options};

/// The kinds of buffer with which NCCL's own choice is clearly faster somewhere. The rows are of one run and one
/// environment.
pub fn buffer_gains(rows: &[&Row], options: &Options) -> Vec<BufferGain> {
    let as_plain = |buffers: Buffers| {
        let own = rows.iter().filter(|row| (row.cell.engine, row.cell.buffers) == (Engine::Nccl, buffers));
        let mut own = Vec::from_iter(own.map(|&row| row.clone()));
        own.iter_mut().for_each(|row| row.cell.buffers = Buffers::Plain);
        own
    };
    let plain = as_plain(Buffers::Plain);
    let gain = |buffers: Buffers| {
        let own = as_plain(buffers);
        let comparison = EnvComparison::of(&Vec::from_iter(&own), &Vec::from_iter(&plain), options);
        let wins = if options.workload.is_some() { comparison.gains() } else { comparison.wins_somewhere() };
        (wins && comparison.obstacle.is_none()).then(|| BufferGain { buffers, gain: comparison.gain() })
    };
    let mut gains = Vec::from_iter([Buffers::Symmetric, Buffers::Registered].into_iter().filter_map(gain));
    gains.sort_by(|a, b| b.gain.mean.speedup.total_cmp(&a.gain.mean.speedup));
    gains
}
