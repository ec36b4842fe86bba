//! The thread that serves a process's control connections: one to the coordinator, or there, one to each process.

use std::collections::{BTreeSet, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::mpsc::unbounded_channel;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::connection;
use super::handshake::{self, JobKey, JoinError};
use super::message::Up;
use super::session::Session;

/// How long either side of a new connection has to say who it is.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Connections that have not done so, beyond one for each process. The oldest makes way.
const MAX_UNAUTHENTICATED: usize = 256;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Once the job has been ended, how long a process stays for its last messages to be heard.
const SHUTDOWN_TIME: Duration = Duration::from_secs(1);

/// What both sides must know of the job.
#[derive(Clone)]
pub struct JoinTerms {
    pub key: JobKey,
    pub processes: u32,
    /// A process that is silent for this long is lost.
    pub silence_limit: Duration,
}

/// Dropping it disconnects from the job. The coordinator stays for as long as others need it.
pub struct ControlThread {
    pub session: Arc<Session>,
    /// Disconnects when the last connection has ended. `None` after `disconnect`.
    connections_ended: Mutex<Option<mpsc::Receiver<()>>>,
    /// The coordinator's listener, which closes when this is dropped.
    pub listening: Option<AbortOnDrop>,
    /// Dropping it ends the thread.
    _running: oneshot::Sender<()>,
}

/// Ends a task, and so closes its sockets.
pub struct AbortOnDrop(AbortHandle);

/// The coordinator's state while it lets processes in.
struct Listener {
    terms: JoinTerms,
    session: Arc<Session>,
    joined: Mutex<BTreeSet<u32>>,
    /// Each connection holds a clone.
    connection_token: mpsc::Sender<()>,
}

impl ControlThread {
    /// Becomes the coordinator, and lets processes in until its listener closes.
    pub fn host(listener: std::net::TcpListener, terms: JoinTerms) -> Result<Self> {
        let (runtime, session) = (runtime()?, Session::coordinating(terms.processes));
        let listener = {
            let _context = runtime.enter();
            listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)).map_err(failure)?
        };
        let (connection_token, connections_ended) = mpsc::channel();
        let joined = Mutex::new(BTreeSet::from([0]));
        let state = Arc::new(Listener { terms, session: session.clone(), joined, connection_token });
        let listening = AbortOnDrop(runtime.spawn(state.accept(listener)).abort_handle());
        Self::start(runtime, session, connections_ended, Some(listening))
    }

    /// Joins the coordinator at whichever of `addresses` it turns out to be.
    pub fn call(addresses: &[String], process: u32, terms: JoinTerms, patience: Duration) -> Result<Self> {
        let runtime = runtime()?;
        let socket = runtime.block_on(find(addresses, process, &terms, patience))?;
        let ((sender, queue), (connection_token, connections_ended)) = (unbounded_channel(), mpsc::channel());
        let session = Session::following(process, sender);
        let theirs = session.clone();
        runtime.spawn(async move {
            let take = |message| {
                theirs.deliver(message);
                true
            };
            if let Err(cause) =
                connection::serve(socket, queue, terms.silence_limit, terms.processes, take).await
            {
                theirs.lose(0, &cause);
            }
            drop::<mpsc::Sender<()>>(connection_token);
        });
        Self::start(runtime, session, connections_ended, None)
    }

    fn start(
        runtime: Runtime,
        session: Arc<Session>,
        connections_ended: mpsc::Receiver<()>,
        listening: Option<AbortOnDrop>,
    ) -> Result<Self> {
        let (running, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("collbench-job".into());
        thread.spawn(move || runtime.block_on(stopped)).map_err(failure)?;
        let connections_ended = Mutex::new(Some(connections_ended));
        Ok(Self { session, connections_ended, listening, _running: running })
    }

    /// Says goodbye, and waits until all that is queued has been heard.
    pub fn disconnect(&self) {
        let Some(connections_ended) = lock(&self.connections_ended).take() else { return };
        self.session.send(Up::Goodbye);
        while connections_ended.recv_timeout(SHUTDOWN_TIME) == Err(mpsc::RecvTimeoutError::Timeout) {
            if self.session.ending().is_some() {
                return;
            }
        }
    }
}

impl Drop for ControlThread {
    fn drop(&mut self) {
        self.listening = None;
        self.disconnect();
    }
}

impl Drop for AbortOnDrop {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Listener {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut handshakes: VecDeque<AbortOnDrop> = VecDeque::new();
        let most = MAX_UNAUTHENTICATED + self.terms.processes as usize;
        let is_under_way = |handshake: &AbortOnDrop| !handshake.0.is_finished();
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    if handshakes.len() >= most {
                        handshakes.retain(is_under_way);
                    }
                    if handshakes.len() >= most {
                        handshakes.pop_front();
                    }
                    handshakes
                        .push_back(AbortOnDrop(tokio::spawn(self.clone().admit(socket)).abort_handle()));
                }
                // The connection went away first, or unauthenticated connections hold every descriptor.
                Err(_) => {
                    handshakes.retain(is_under_way);
                    handshakes.pop_front();
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn admit(self: Arc<Self>, mut socket: TcpStream) {
        let JoinTerms { key, processes, silence_limit } = self.terms.clone();
        let register = |process| lock(&self.joined).insert(process);
        let admitted = handshake::admit(&mut socket, &key, processes, HANDSHAKE_TIME, register).await;
        let Ok(Some(process)) = admitted else { return };
        let (session, connection_token, (sender, queue)) =
            (self.session.clone(), self.connection_token.clone(), unbounded_channel());
        session.attach(process, sender);
        tokio::spawn(async move {
            let take = |message| {
                let is_last = matches!(message, Up::Goodbye);
                session.receive(process, message);
                !is_last
            };
            if let Err(cause) = connection::serve(socket, queue, silence_limit, processes, take).await {
                session.lose(process, &cause);
            }
            drop(connection_token);
        });
    }
}

/// Tries until the coordinator answers. Names are looked up each time, since a pod's appears only when it starts.
async fn find(
    addresses: &[String],
    process: u32,
    terms: &JoinTerms,
    patience: Duration,
) -> Result<TcpStream> {
    let (began, mut pause) = (Instant::now(), RETRY_PAUSE);
    let mut refusal = None;
    loop {
        let mut silence = String::new();
        for address in addresses {
            let time = patience.saturating_sub(began.elapsed()).max(RETRY_PAUSE);
            match try_connect(address, process, terms, time).await {
                Ok(socket) => return Ok(socket),
                Err(JoinError::Unanswered(cause)) => silence = cause,
                Err(JoinError::Refused(cause)) => {
                    refusal =
                        Some(Error::invalid(format!("process {process} cannot join at {address}"), cause));
                }
            }
        }
        // Of several addresses, another job may hold one.
        if let Some(refusal) = refusal.take_if(|_| addresses.len() == 1 || began.elapsed() >= patience) {
            return Err(refusal);
        }
        if began.elapsed() >= patience {
            let (address, waited) = (&addresses[0], humantime::format_duration(patience));
            return Err(Error::Timeout(format!(
                "process 0 did not answer at {address} within {waited}: {silence}"
            )));
        }
        sleep(pause).await;
        pause = (pause + pause / 4).min(10 * RETRY_PAUSE);
    }
}

async fn try_connect(
    address: &str,
    process: u32,
    terms: &JoinTerms,
    time: Duration,
) -> Result<TcpStream, JoinError> {
    let unanswered = |cause: std::io::Error| JoinError::Unanswered(cause.to_string());
    let enter = async |address: SocketAddr| {
        let connected = timeout(HANDSHAKE_TIME, TcpStream::connect(address)).await;
        let mut socket = connected.map_err(|late| unanswered(late.into()))?.map_err(unanswered)?;
        // While nothing listens, the kernel may connect a socket to itself, which would keep process 0 from the port.
        if socket.local_addr().is_ok_and(|own| own == address) {
            return Err(unanswered(std::io::ErrorKind::ConnectionRefused.into()));
        }
        handshake::enter(&mut socket, &terms.key, process, terms.processes, HANDSHAKE_TIME)
            .await
            .map(|()| socket)
    };
    let mut outcome = Err(JoinError::Unanswered("the name has no address".into()));
    for address in address.to_socket_addrs().map_err(unanswered)? {
        outcome =
            timeout(time, enter(address)).await.unwrap_or(Err(JoinError::Unanswered("timed out".into())));
        if !matches!(outcome, Err(JoinError::Unanswered(_))) {
            break;
        }
    }
    outcome
}

fn runtime() -> Result<Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failure)
}

fn failure(cause: std::io::Error) -> Error {
    Error::failed("starting the job's control thread", cause)
}
