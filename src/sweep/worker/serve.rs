//! The worker's side: a runner for each rank, which answers the sweep's messages.

use std::collections::HashMap;
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use collbench_comm::device::Device;
use collbench_core::{Error, Result};

use super::protocol::{SecondGroup, WorkerConfig, WorkerJob, WorkerRank, WorkerRequest, receive, send};
use crate::engine::nccl::{Api, Nccl, ShmFiles, watch_variables};
use crate::sweep::cores::busy_during;
use crate::sweep::runner::{Reply, Runner};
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
            scope.spawn(move || {
                let make_runner = |group| runner(api.clone()?, config, own, group, patterns, host);
                answer(socket, config.ranks.len(), make_runner)
            });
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
    group: Option<SecondGroup>,
    patterns: &Arc<PatternCache>,
    host: &Device,
) -> Result<Runner<Nccl>> {
    let (WorkerRank { rank, gpu, .. }, WorkerJob { ranks, arena_bytes, fault }) = (own, config.job);
    let device = gpu.map_or_else(|| Ok(host.clone()), Device::cuda)?;
    if let Some(SecondGroup { rank, ranks, arena_bytes, .. }) = group {
        let engine = Nccl::unobserved(api, &device, rank, ranks, arena_bytes, config.allocator)?;
        return Ok(Runner::new(engine, rank, Arc::default(), Vec::new(), None));
    }
    let engine = Nccl::new(api, &device, rank, ranks, arena_bytes, config.allocator)?;
    Ok(Runner::new(engine, rank, patterns.clone(), Vec::new(), fault.filter(|_| rank + 1 == ranks)))
}

/// `ranks` are those of this worker. A runner that could not be made answers everything with the reason.
fn answer(
    mut socket: UnixStream,
    ranks: usize,
    make_runner: impl Fn(Option<SecondGroup>) -> Result<Runner<Nccl>>,
) {
    let (mut own, mut others) = (make_runner(None), HashMap::new());
    while let Ok(request) = receive(&mut socket) {
        let (runner, request) = match request {
            WorkerRequest::In(group, request) => {
                (others.entry(group).or_insert_with(|| make_runner(Some(group))), *request)
            }
            request => (&mut own, request),
        };
        let runner = runner.as_mut().map_err(|error| error.clone());
        let sent = match request {
            WorkerRequest::UniqueId => {
                send(&mut socket, &runner.and_then(|runner| runner.engine.unique_id()))
            }
            WorkerRequest::IsConnected(comm_config) => {
                send(&mut socket, &runner.map(|runner| runner.engine.is_connected(comm_config)))
            }
            WorkerRequest::Connect { comm_config, unique_id } => {
                send(&mut socket, &runner.and_then(|runner| runner.engine.connect(comm_config, &unique_id)))
            }
            WorkerRequest::Prepare { cell, workload, options } => {
                send(&mut socket, &runner.and_then(|runner| runner.prepare(cell, &workload, options)))
            }
            WorkerRequest::Execute { cell, command } => send(
                &mut socket,
                &runner.and_then(|runner| with_busy_cores(ranks, || runner.execute(cell, command))),
            ),
            WorkerRequest::TimeBeside { group, cell, salt } => match (&mut own, others.get_mut(&group)) {
                (Ok(own), Some(Ok(other))) => {
                    send(&mut socket, &with_busy_cores(ranks, || own.time_beside(cell, salt, other)))
                }
                _ => break,
            },
            WorkerRequest::In(..) => break,
        };
        if sent.is_err() {
            break;
        }
    }
}

fn with_busy_cores(ranks: usize, work: impl FnOnce() -> Result<Reply>) -> Result<Reply> {
    let (reply, cores) = busy_during(work);
    Ok(Reply { busy_cores: Some(cores / ranks as f64), ..reply? })
}
