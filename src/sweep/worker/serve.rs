//! The worker's side: a station for each rank, which answers the sweep's messages.

use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use super::{Brief, Message, Seat, receive, send};
use crate::device::Device;
use crate::engine::nccl::{Api, Leftovers, Nccl};
use crate::error::{Error, Result};
use crate::sweep::station::{Outfit, Station};
use crate::sweep::tables::Tables;

/// Runs as a worker. It returns only if it was not started by a sweep.
pub fn serve() -> Error {
    let mut lifeline = std::io::stdin().lock();
    let Ok(brief) = receive::<Brief>(&mut lifeline) else {
        return Error::Invalid("only a sweep can start a worker".into());
    };
    // A launcher or a terminal signals every process. The sweep decides what that means, and then ends this one.
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: ignoring a signal installs no code.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
    let (api, tables, host) = (Api::open(&brief.library).map(Arc::new), Arc::default(), Device::cpu());
    std::thread::scope(|scope| {
        for &(seat, socket) in &brief.seats {
            let (api, brief, tables, host) = (api.clone(), &brief, &tables, &host);
            // SAFETY: the sweep passed this descriptor down for this rank alone.
            let socket = unsafe { UnixStream::from_raw_fd(socket) };
            scope.spawn(move || answer(socket, api.and_then(|api| station(api, brief, seat, tables, host))));
        }
        // Reading can only fail or end, and both mean that the sweep has gone.
        let _ = std::io::copy(&mut lifeline, &mut std::io::sink());
        Leftovers::remove_own();
        // SAFETY: it runs no handlers. NCCL's and CUDA's could wait for a kernel that never ends.
        unsafe { libc::_exit(0) }
    })
}

fn station(
    api: Arc<Api>,
    brief: &Brief,
    seat: Seat,
    tables: &Arc<Tables>,
    host: &Device,
) -> Result<Station<Nccl>> {
    let device = seat.gpu.map_or_else(|| Ok(host.clone()), Device::cuda)?;
    let engine = Nccl::new(api, &device, seat.rank, brief.ranks, brief.arena_bytes, brief.source)?;
    let outfit = Outfit {
        rank: seat.rank,
        arena: engine.arena().clone(),
        tables: tables.clone(),
        files: Vec::new(),
        fault: brief.fault.filter(|_| seat.rank + 1 == brief.ranks),
    };
    Ok(Station::new(engine, outfit))
}

/// A station that could not be made answers everything with the reason.
fn answer(mut socket: UnixStream, mut station: Result<Station<Nccl>>) {
    while let Ok(message) = receive(&mut socket) {
        let station = station.as_mut().map_err(|error| error.clone());
        let sent = match message {
            Message::Invite => send(&mut socket, &station.and_then(|station| station.engine.invitation())),
            Message::Connect { shape, invitation } => {
                send(&mut socket, &station.and_then(|station| station.engine.connect(shape, &invitation)))
            }
            Message::Prepare { cell, workload, options } => {
                send(&mut socket, &station.and_then(|station| station.prepare(cell, &workload, options)))
            }
            Message::Obey { cell, order } => {
                send(&mut socket, &station.and_then(|station| station.obey(cell, order)))
            }
        };
        if sent.is_err() {
            break;
        }
    }
}
