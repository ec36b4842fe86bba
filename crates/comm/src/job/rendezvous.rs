//! How processes find process 0: through the launcher's key store, or at an address that all can work out.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use collbench_core::collective::limits::MAX_RANKS;
use collbench_core::settings::Settings;
use collbench_core::{Error, Result};
use socket2::{Domain, Socket, Type};

use super::control_thread::{ControlThread, JoinTerms};
use super::handshake::JobKey;
use super::interface::Interface;
use super::launcher::{LauncherInfo, Rendezvous, check_numbers, with_port};
use super::secret::random;
use super::store::KeyStore;

const TOKEN: &str = "COLLBENCH_TOKEN";
/// Derived ports lie below those that Linux gives to outgoing connections, and those of Kubernetes' nodes.
const DERIVED_PORTS: std::ops::Range<u32> = 20_000..29_000;
/// Process 0 takes the first of this many that is free.
const PORT_CHOICES: u32 = 4;
/// What process 0 opens besides its connections: files, devices, and sockets to its workers.
const SPARE_DESCRIPTORS: u64 = 64;
/// Below this, a busy machine would pass for a stopped one.
const MIN_SILENCE_LIMIT: Duration = Duration::from_secs(1);

/// What the user said about joining. The default asks the launcher's variables for everything.
#[derive(Clone, Debug)]
pub struct JoinOptions {
    /// Where process 0 listens, as `HOST:PORT`.
    pub rendezvous: Option<String>,
    /// This process's number.
    pub process: Option<u32>,
    /// How many processes there are.
    pub processes: Option<u32>,
    /// How long to wait for every process to come.
    pub join_timeout: Duration,
    /// A lost process ends the others' waits within this.
    pub timeout: Duration,
}

/// How a job met, for people to read.
#[derive(Clone, Debug, Default)]
pub struct Origin {
    /// `None` for a process that runs alone.
    pub launcher: Option<&'static str>,
    /// Where the processes met, and how they proved that they belong.
    pub description: String,
    /// Why the launcher's key store was not used, if it was tried.
    pub notice: Option<String>,
}

impl Default for JoinOptions {
    fn default() -> Self {
        let (join_timeout, timeout) = (Duration::from_secs(300), Duration::from_secs(30));
        Self { rendezvous: None, process: None, processes: None, join_timeout, timeout }
    }
}

impl JoinOptions {
    /// This process's number in its job. It is 0 where there is no job, or where the numbers make no sense.
    pub fn own_process(&self) -> u32 {
        self.launch().ok().flatten().map_or(0, |launch| launch.process)
    }

    /// The job of several processes that this one belongs to, if there is one.
    pub(super) fn launch(&self) -> Result<Option<LauncherInfo>> {
        let launch = match (self.process, self.processes) {
            (None, None) => LauncherInfo::detect(&variable)?,
            (None, Some(1)) => return Ok(None),
            (Some(process), Some(processes)) => {
                check_numbers(process, processes, "--rank", "--world")?;
                Some(LauncherInfo::by_hand(process, processes))
            }
            _ => return Err(Error::Invalid("--rank and --world go together".into())),
        };
        let launch = match (launch, &self.rendezvous) {
            (None, Some(_)) => {
                return Err(Error::invalid("--rendezvous", "it needs --rank and --world, or a launcher"));
            }
            (Some(launch), Some(address)) => Some(LauncherInfo {
                store: None,
                rendezvous: Some(Rendezvous::Address(address.clone())),
                ..launch
            }),
            (launch, None) => launch,
        };
        Ok(launch.filter(|launch| launch.processes > 1))
    }

    /// Returns once this process has a connection to process 0, or is process 0 and listens.
    pub(super) fn connect(
        &self,
        launch: &LauncherInfo,
        settings: &Settings,
    ) -> Result<(ControlThread, Origin)> {
        let descriptors = allow_many_descriptors();
        let needed = u64::from(launch.processes) + SPARE_DESCRIPTORS;
        if launch.process == 0 && descriptors < needed {
            return Err(Error::Invalid(format!(
                "process 0 needs {needed} open files for a job of {} processes, but `ulimit -Hn` is {descriptors}. Raise \
                 it, or start one process for each node",
                launch.processes
            )));
        }
        let mut notice = None;
        if let Some(store) = &launch.store {
            match self.through_store(launch, store, settings) {
                Err(Error::Unsupported(cause)) => notice = Some(cause),
                outcome => return outcome,
            }
        }
        let addresses = match &launch.rendezvous {
            Some(Rendezvous::Address(address)) => vec![address.clone()],
            Some(Rendezvous::Host(host)) => {
                derived_ports(&launch.identity).map(|port| with_port(host, port)).collect()
            }
            None => return Err(nowhere_to_meet(launch, notice)),
        };
        let ports = addresses.iter().map(|address| split(address)).collect::<Result<Vec<_>>>()?;
        let terms = self.terms(launch, "");
        let control_thread = match launch.process {
            0 => ControlThread::host(listen_at_first_free(&ports)?, terms)?,
            process => ControlThread::call(&addresses, process, terms, self.join_timeout)?,
        };
        let proof = if variable(TOKEN).is_some() { TOKEN } else { "no secret" };
        let description = format!("at {}, with {proof}", ports[0].0);
        let notice = notice.map(|cause| format!("{cause}, so the processes met {description}"));
        Ok((control_thread, Origin { launcher: Some(launch.launcher), description, notice }))
    }

    fn through_store(
        &self,
        launch: &LauncherInfo,
        store: &KeyStore,
        settings: &Settings,
    ) -> Result<(ControlThread, Origin)> {
        let hosting = (launch.process == 0).then(|| {
            let address = if launch.is_on_one_host {
                Ipv4Addr::LOCALHOST.into()
            } else {
                Interface::find(settings)?.address
            };
            let listening =
                listen((address, 0).into()).and_then(|listener| Ok((listener.local_addr()?, listener)));
            let (address, listener) =
                listening.map_err(|cause| Error::failed(format!("listening on {address}"), cause))?;
            Ok((listener, format!("{:032x}@{address}", random::<u128>()?)))
        });
        // Even a failure is told, so that the others do not wait for nothing.
        let text = hosting
            .as_ref()
            .map(|it: &Result<_>| it.as_ref().map_or("failed".into(), |(_, text)| text.clone()));
        let text = store.share(launch.process, &launch.identity, text, self.join_timeout)?;
        let listener = hosting.transpose()?.map(|(listener, _)| listener);
        let (secret, address) =
            text.split_once('@').ok_or(Error::Failed("process 0 could not listen".into()))?;
        let terms = self.terms(launch, secret);
        let control_thread = match listener {
            Some(listener) => ControlThread::host(listener, terms)?,
            None => ControlThread::call(&[address.into()], launch.process, terms, self.join_timeout)?,
        };
        let description = format!("through {}, with a secret from it", store.name());
        Ok((control_thread, Origin { launcher: Some(launch.launcher), description, notice: None }))
    }

    fn terms(&self, launch: &LauncherInfo, secret: &str) -> JoinTerms {
        // A file that holds a token mostly ends in a line break, on some nodes only.
        let token = variable(TOKEN).unwrap_or_default();
        let key = JobKey::new(&[launch.identity.as_str(), secret, token.trim()].map(str::as_bytes));
        JoinTerms { key, processes: launch.processes, silence_limit: silence_limit(self.timeout) }
    }
}

/// How long a peer may be silent. The rest of the time-out is for stopping kernels and telling the others.
pub fn silence_limit(timeout: Duration) -> Duration {
    Duration::from_millis((timeout.as_millis() * 2 / 3) as u64).max(MIN_SILENCE_LIMIT)
}

fn variable(name: &str) -> Option<String> {
    std::env::var_os(name).filter(|value| !value.is_empty()).map(|value| value.to_string_lossy().into_owned())
}

fn nowhere_to_meet(launch: &LauncherInfo, cause: Option<String>) -> Error {
    let told = match launch.launcher {
        "hand" => "--world says".into(),
        launcher => format!("{launcher}'s variables say"),
    };
    let cause = cause.unwrap_or("nothing says where they meet".into());
    Error::Invalid(format!(
        "{told} that there are {} processes, but {cause}. Give --rendezvous HOST:PORT, or --world 1 to run alone",
        launch.processes
    ))
}

fn derived_ports(identity: &str) -> impl Iterator<Item = u32> {
    let first = DERIVED_PORTS.start + crc32fast::hash(identity.as_bytes()) % DERIVED_PORTS.len() as u32;
    first..first + PORT_CHOICES
}

fn split(address: &str) -> Result<(&str, u16)> {
    let parts = address.rsplit_once(':').and_then(|(host, port)| Some((host, port.parse().ok()?)));
    parts
        .filter(|(host, port)| !host.is_empty() && *port != 0)
        .ok_or_else(|| Error::invalid("the rendezvous", format!("{address:.80?} is not HOST:PORT")))
}

fn listen_at_first_free(choices: &[(&str, u16)]) -> Result<TcpListener> {
    let mut outcomes = choices.iter().map(|&(host, port)| {
        listen_as(host, port).map_err(|cause| Error::invalid(format!("listening at {host}:{port}"), cause))
    });
    let first = outcomes.next().unwrap_or(Err(Error::Invalid("there is no address to listen at".into())));
    first.or_else(|error| outcomes.find_map(Result::ok).ok_or(error))
}

/// A host's own name often leads to loopback there and to a real interface elsewhere. So a name, like an
/// address that is forwarded to this host, means every interface.
fn listen_as(host: &str, port: u16) -> io::Result<TcpListener> {
    let at = |address: IpAddr| listen((address, port).into());
    let literal = if host == "localhost" {
        Ok(Ipv4Addr::LOCALHOST.into())
    } else {
        host.trim_matches(['[', ']']).parse()
    };
    match literal.ok().map(at) {
        Some(Err(cause)) if cause.kind() == ErrorKind::AddrNotAvailable => {}
        Some(outcome) => return outcome,
        None => {}
    }
    at(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| at(Ipv4Addr::UNSPECIFIED.into()))
}

/// The backlog asks for room for every process at once. Where `net.core.somaxconn` grants less, TCP tries again.
pub fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(2 * MAX_RANKS as i32)?;
    Ok(socket.into())
}

/// The usual soft limit of 1,024 is less than a large job needs. Gives the hard one.
fn allow_many_descriptors() -> u64 {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: libc::RLIM_INFINITY };
    // SAFETY: both calls get a pointer to a whole `rlimit`.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 {
            limit.rlim_cur = limit.rlim_max;
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
    limit.rlim_max
}
