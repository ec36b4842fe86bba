//! The worker's side: a runner for each rank, which answers the sweep's messages.

use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use collbench_comm::device::Device;
use collbench_core::{Error, Result};

use super::protocol::{WorkerConfig, WorkerJob, WorkerRank, WorkerRequest, receive, send};
use crate::engine::nccl::{Api, Nccl, ShmFiles, watch_variables};
use crate::sweep::runner::Runner;
use crate::sweep::workload::PatternCache;

/// Runs as a worker. It returns only if it was not started by a sweep.
pub fn serve() -> Error {
    let mut stdin = std::io::stdin().lock();
    let Ok(config) = receive::<WorkerConfig>(&mut stdin) else {
        return Error::Invalid("only a sweep can start a worker".into());
    };
    // A launcher or a terminal signals every process. The sweep decides what that means, and then ends this one.
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    watch_variables();
    let (api, patterns, host) = (Api::open(&config.library).map(Arc::new), Arc::default(), Device::cpu());
    std::thread::scope(|scope| {
        for &(own, socket) in &config.ranks {
            let (api, config, patterns, host) = (api.clone(), &config, &patterns, &host);
            // SAFETY: the sweep passed this descriptor down for this rank alone.
            let socket = unsafe { UnixStream::from_raw_fd(socket) };
            scope.spawn(move || answer(socket, api.and_then(|api| runner(api, config, own, patterns, host))));
        }
        // Reading can only fail or end, and both mean that the sweep has gone.
        let _ = std::io::copy(&mut stdin, &mut std::io::sink());
        ShmFiles::remove_own();
        // SAFETY: it runs no handlers. NCCL's and CUDA's could wait for a kernel that never ends.
        unsafe { libc::_exit(0) }
    })
}

fn runner(
    api: Arc<Api>,
    config: &WorkerConfig,
    own: WorkerRank,
    patterns: &Arc<PatternCache>,
    host: &Device,
) -> Result<Runner<Nccl>> {
    let (WorkerRank { rank, gpu, .. }, WorkerJob { ranks, arena_bytes, fault }) = (own, config.job);
    let device = gpu.map_or_else(|| Ok(host.clone()), Device::cuda)?;
    let engine = Nccl::new(api, &device, rank, ranks, arena_bytes, config.allocator)?;
    Ok(Runner::new(engine, rank, patterns.clone(), Vec::new(), fault.filter(|_| rank + 1 == ranks)))
}

/// A runner that could not be made answers everything with the reason.
fn answer(mut socket: UnixStream, mut runner: Result<Runner<Nccl>>) {
    while let Ok(request) = receive(&mut socket) {
        let runner = runner.as_mut().map_err(|error| error.clone());
        let sent = match request {
            WorkerRequest::UniqueId => {
                send(&mut socket, &runner.and_then(|runner| runner.engine.unique_id()))
            }
            WorkerRequest::Connect { comm_config, unique_id } => {
                send(&mut socket, &runner.and_then(|runner| runner.engine.connect(comm_config, &unique_id)))
            }
            WorkerRequest::Prepare { cell, workload, options } => {
                send(&mut socket, &runner.and_then(|runner| runner.prepare(cell, &workload, options)))
            }
            WorkerRequest::Execute { cell, command } => {
                send(&mut socket, &runner.and_then(|runner| runner.execute(cell, command)))
            }
        };
        if sent.is_err() {
            break;
        }
    }
}
