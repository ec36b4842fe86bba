//! The worker's side: a runner for each rank, which answers the sweep's messages.

use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use collbench_comm::device::Device;
use collbench_core::{Error, Result};

use super::{Message, WorkerConfig, WorkerRank, receive, send};
use crate::engine::nccl::{Api, Leftovers, Nccl};
use crate::sweep::runner::{Runner, RunnerResources};
use crate::sweep::tables::Tables;

/// Runs as a worker. It returns only if it was not started by a sweep.
pub fn serve() -> Error {
    let mut lifeline = std::io::stdin().lock();
    let Ok(worker_config) = receive::<WorkerConfig>(&mut lifeline) else {
        return Error::Invalid("only a sweep can start a worker".into());
    };
    // A launcher or a terminal signals every process. The sweep decides what that means, and then ends this one.
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let (api, tables, host) =
        (Api::open(&worker_config.library).map(Arc::new), Arc::default(), Device::cpu());
    std::thread::scope(|scope| {
        for &(worker_rank, socket) in &worker_config.worker_ranks {
            let (api, worker_config, tables, host) = (api.clone(), &worker_config, &tables, &host);
            // SAFETY: the sweep passed this descriptor down for this rank alone.
            let socket = unsafe { UnixStream::from_raw_fd(socket) };
            scope.spawn(move || {
                answer(socket, api.and_then(|api| runner(api, worker_config, worker_rank, tables, host)))
            });
        }
        // Reading can only fail or end, and both mean that the sweep has gone.
        let _ = std::io::copy(&mut lifeline, &mut std::io::sink());
        Leftovers::remove_own();
        // SAFETY: it runs no handlers. NCCL's and CUDA's could wait for a kernel that never ends.
        unsafe { libc::_exit(0) }
    })
}

fn runner(
    api: Arc<Api>,
    worker_config: &WorkerConfig,
    worker_rank: WorkerRank,
    tables: &Arc<Tables>,
    host: &Device,
) -> Result<Runner<Nccl>> {
    let device = worker_rank.gpu.map_or_else(|| Ok(host.clone()), Device::cuda)?;
    let engine = Nccl::new(
        api,
        &device,
        worker_rank.rank,
        worker_config.ranks,
        worker_config.arena_bytes,
        worker_config.source,
    )?;
    let resources = RunnerResources {
        rank: worker_rank.rank,
        arena: engine.arena().clone(),
        tables: tables.clone(),
        files: Vec::new(),
        fault: worker_config.fault.filter(|_| worker_rank.rank + 1 == worker_config.ranks),
    };
    Ok(Runner::new(engine, resources))
}

/// A runner that could not be made answers everything with the reason.
fn answer(mut socket: UnixStream, mut runner: Result<Runner<Nccl>>) {
    while let Ok(message) = receive(&mut socket) {
        let runner = runner.as_mut().map_err(|error| error.clone());
        let sent = match message {
            Message::Invite => send(&mut socket, &runner.and_then(|runner| runner.engine.invitation())),
            Message::Connect { shape, invitation } => {
                send(&mut socket, &runner.and_then(|runner| runner.engine.connect(shape, &invitation)))
            }
            Message::Prepare { cell, workload, options } => {
                send(&mut socket, &runner.and_then(|runner| runner.prepare(cell, &workload, options)))
            }
            Message::Obey { cell, order } => {
                send(&mut socket, &runner.and_then(|runner| runner.obey(cell, order)))
            }
        };
        if sent.is_err() {
            break;
        }
    }
}
