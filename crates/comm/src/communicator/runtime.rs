//! What a rank's launches share while they run: their stream, their proxies, and the watch for a stall.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use collbench_core::event::Direction;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};

use super::context::awaited_link;
use super::guard::RaceGuard;
use crate::device::{Device, Stream, Watch};
use crate::executor::DeviceStatus;
use crate::job::{AbortFlag, CallLog};
use crate::transport::Proxy;

pub struct Runtime {
    pub rank: u32,
    /// Raises every rank's abort flag.
    pub abort_flag: AbortFlag,
    pub calls: CallLog,
    pub timeout: Duration,
    pub proxy: Option<Arc<Proxy>>,
    pub switch: Option<Switch>,
    /// Only the communicators that users make have one.
    pub guard: Option<RaceGuard>,
    pub device: Device,
    pub status: Arc<DeviceStatus>,
    /// All of this process, which must outlive the last rank that may still be receiving from them.
    pub proxies: Vec<Arc<Proxy>>,
    /// Whether a stream has launches that it has not been seen to finish.
    pub claimed: AtomicBool,
}

/// The CollNet switch, which runs on the host whatever the ranks run on.
pub struct Switch {
    host: Device,
    proxy: Arc<Proxy>,
    /// It exists while there are launches.
    stream: Mutex<Option<Stream>>,
}

/// A stream's hold on the communicator, from a launch until the stream is idle.
struct Claim(Arc<Runtime>);

impl Runtime {
    pub fn check_alive(&self) -> Result<()> {
        match self.status.abort.is_raised() {
            true => {
                Err(self.known_failure().unwrap_or(Error::Failed("the communicator has been aborted".into())))
            }
            false => Ok(()),
        }
    }

    /// Makes `stream` the one that runs this communicator's launches, which must not overlap.
    pub fn claim(self: &Arc<Self>, stream: &mut Stream) -> Result<()> {
        let refuse = |cause| Err(Error::invalid(format!("rank {}", self.rank), cause));
        self.check_alive()?;
        if stream.device().ordinal() != self.device.ordinal() {
            return refuse(format!(
                "the stream is on {:?}, and the rank on {:?}",
                stream.device(),
                self.device
            ));
        }
        stream.watch(Arc::as_ptr(self) as usize, || {
            if self.claimed.swap(true, Ordering::AcqRel) {
                refuse("the communicator has launches on another stream: synchronize that one first".into())?;
            }
            self.proxy.iter().for_each(|proxy| proxy.set_busy(true));
            Ok(Box::new(Claim(self.clone())))
        })
    }

    /// After an abort, keeps the proxy from using the rank's buffers again.
    pub fn withdraw_if_aborted(&self) {
        if self.abort_flag.is_raised() {
            self.proxy.iter().for_each(|proxy| proxy.withdraw());
        }
    }

    fn known_failure(&self) -> Option<Error> {
        self.proxies.iter().find_map(|proxy| proxy.failure()).or_else(|| self.calls.cause())
    }

    /// What the rank's lanes were waiting for when they gave up, such as "data from rank 3".
    fn awaited(&self) -> Option<String> {
        let stalls = self.status.stalls();
        let describe = |(direction, what)| {
            let links = stalls.iter().copied().filter_map(awaited_link);
            let peers =
                BTreeSet::from_iter(links.filter(|link| link.direction == direction).map(|link| link.peer));
            let list = Vec::from_iter(peers.iter().map(u32::to_string)).join(", ");
            (!peers.is_empty())
                .then(|| format!("{what} rank{} {list}", if peers.len() > 1 { "s" } else { "" }))
        };
        let kinds = [(Direction::Recv, "data from"), (Direction::Send, "a free slot at")];
        let peers =
            kinds.into_iter().filter_map(describe).reduce(|data, credit| format!("{data} and {credit}"));
        peers.or_else(|| (!stalls.is_empty()).then(|| "its own lanes".into()))
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        for proxy in self.proxy.iter().chain(self.switch.as_ref().map(|switch| &switch.proxy)) {
            proxy.drain(self.timeout, || self.abort_flag.is_raised());
        }
        // This must come before the guard frees the buffers.
        if self.guard.is_some() {
            self.withdraw_if_aborted();
        }
    }
}

impl Switch {
    pub fn new(host: Device, proxy: Arc<Proxy>) -> Self {
        Self { host, proxy, stream: Mutex::new(None) }
    }

    pub fn launch(&self, launch: impl FnOnce(&mut Stream) -> Result<()>) -> Result<()> {
        match &mut *lock(&self.stream) {
            Some(stream) => launch(stream),
            idle => {
                let stream = idle.insert(self.host.stream()?);
                self.proxy.set_busy(true);
                launch(stream)
            }
        }
    }

    /// Rank 0's result has passed through all of the switch's steps, so this does not wait long.
    fn finish(&self) {
        if lock(&self.stream).take().is_some() {
            self.proxy.set_busy(false);
        }
    }
}

impl Watch for Claim {
    fn timeout(&self) -> Duration {
        self.0.timeout
    }

    fn begin_wait(&self) {
        self.0.calls.ask();
    }

    fn heartbeat(&self) -> u64 {
        let own = self.0.status.heartbeat().load(Ordering::Relaxed);
        own.wrapping_add(self.0.proxy.as_ref().map_or(0, |proxy| proxy.heartbeat()))
    }

    fn abort(&self) {
        self.0.abort_flag.raise();
    }

    fn outcome(&self) -> Result<()> {
        let runtime = &self.0;
        let matched = runtime.check_alive().and_then(|()| runtime.calls.wait_until_matched(runtime.timeout));
        matched.map_err(|error| match runtime.awaited() {
            Some(awaited) if runtime.known_failure().is_none() => {
                Error::Timeout(format!("rank {} waited for {awaited}", runtime.rank))
            }
            _ => error,
        })
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.switch.iter().for_each(Switch::finish);
        self.0.proxy.iter().for_each(|proxy| proxy.set_busy(false));
        self.0.guard.iter().for_each(|guard| guard.finish(self.0.status.abort.is_raised()));
        self.0.claimed.store(false, Ordering::Release);
    }
}
