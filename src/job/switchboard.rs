//! The thread that serves a process's control connections: one to the coordinator, or there, one to each process.

use std::collections::{BTreeSet, VecDeque};
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex, mpsc};
use std::time::{Duration, Instant};

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::oneshot;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

use super::handshake::{self, Key, Rebuff};
use super::line;
use super::message::Up;
use super::session::Session;
use crate::error::{Error, Result};
use crate::lock;

/// How long either side of a new connection has to say who it is.
const HANDSHAKE_TIME: Duration = Duration::from_secs(10);
/// Connections that have not done so, beyond one for each process. The oldest makes way.
const MAX_STRANGERS: usize = 256;
const RETRY_PAUSE: Duration = Duration::from_millis(50);
/// Once the job has been ended, how long a process stays for its last messages to be heard.
const PARTING_TIME: Duration = Duration::from_secs(1);

/// What both sides must know of the job.
#[derive(Clone)]
pub struct Terms {
    pub key: Key,
    pub processes: u32,
    /// A process that is silent for this long is lost.
    pub silence_limit: Duration,
}

/// Dropping it takes leave of the job. The coordinator stays for as long as others need it.
pub struct Switchboard {
    session: Arc<Session>,
    /// Disconnects when the last line has ended. `None` once leave has been taken.
    lines_ended: Mutex<Option<mpsc::Receiver<()>>>,
    /// Dropping these closes the listener, and then ends the thread.
    door: Option<oneshot::Sender<()>>,
    _running: oneshot::Sender<()>,
}

/// The coordinator's state while it lets processes in.
struct Door {
    terms: Terms,
    session: Arc<Session>,
    seated: Mutex<BTreeSet<u32>>,
    /// Each line holds a clone.
    line_token: mpsc::Sender<()>,
}

impl Switchboard {
    /// Becomes the coordinator, and lets processes in while its door is open.
    pub fn host(listener: std::net::TcpListener, terms: Terms) -> Result<Self> {
        let (runtime, session) = (runtime()?, Session::coordinating(terms.processes));
        let listener = {
            let _context = runtime.enter();
            listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)).map_err(failure)?
        };
        let ((line_token, lines_ended), (door, closed)) = (mpsc::channel(), oneshot::channel());
        let seated = Mutex::new(BTreeSet::from([0]));
        let accepting = runtime
            .spawn(Arc::new(Door { terms, session: session.clone(), seated, line_token }).accept(listener));
        runtime.spawn(async move {
            let _ = closed.await;
            accepting.abort();
        });
        Self::start(runtime, session, lines_ended, Some(door))
    }

    /// Joins the coordinator at whichever of `addresses` it turns out to be.
    pub fn call(addresses: &[String], process: u32, terms: Terms, patience: Duration) -> Result<Self> {
        let runtime = runtime()?;
        let socket = runtime.block_on(find(addresses, process, &terms, patience))?;
        let ((sender, queue), (line_token, lines_ended)) = (line::queue(), mpsc::channel());
        let session = Session::following(process, sender);
        let theirs = session.clone();
        runtime.spawn(async move {
            let take = |message| {
                theirs.deliver(message);
                true
            };
            if let Err(cause) = line::serve(socket, queue, terms.silence_limit, take).await {
                theirs.lose(0, &cause);
            }
            drop::<mpsc::Sender<()>>(line_token);
        });
        Self::start(runtime, session, lines_ended, None)
    }

    fn start(
        runtime: Runtime,
        session: Arc<Session>,
        lines_ended: mpsc::Receiver<()>,
        door: Option<oneshot::Sender<()>>,
    ) -> Result<Self> {
        let (running, stopped) = oneshot::channel();
        let thread = std::thread::Builder::new().name("collbench-job".into());
        thread.spawn(move || runtime.block_on(stopped)).map_err(failure)?;
        Ok(Self { session, lines_ended: Mutex::new(Some(lines_ended)), door, _running: running })
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    /// Hands over the coordinator's listener, which closes when the result is dropped.
    pub fn door(&mut self) -> Option<oneshot::Sender<()>> {
        self.door.take()
    }

    /// Says goodbye, and waits until all that is queued has been heard.
    pub fn take_leave(&self) {
        let Some(lines_ended) = lock(&self.lines_ended).take() else { return };
        self.session.send(Up::Goodbye);
        while lines_ended.recv_timeout(PARTING_TIME) == Err(mpsc::RecvTimeoutError::Timeout) {
            if self.session.ending().is_some() {
                return;
            }
        }
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.door = None;
        self.take_leave();
    }
}

/// Closes the connections that never joined, when the door closes.
struct Handshake(AbortHandle);

impl Drop for Handshake {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Door {
    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let mut handshakes: VecDeque<Handshake> = VecDeque::new();
        loop {
            match listener.accept().await {
                Ok((socket, _)) => {
                    handshakes.retain(|handshake| !handshake.0.is_finished());
                    if handshakes.len() >= MAX_STRANGERS + self.terms.processes as usize {
                        handshakes.pop_front();
                    }
                    handshakes.push_back(Handshake(tokio::spawn(self.clone().admit(socket)).abort_handle()));
                }
                // The connection went away first, or strangers hold every descriptor.
                Err(_) => {
                    handshakes.pop_front();
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }

    async fn admit(self: Arc<Self>, mut socket: TcpStream) {
        let Terms { key, processes, silence_limit } = self.terms.clone();
        let take_seat = |process| lock(&self.seated).insert(process);
        let admitted =
            timeout(HANDSHAKE_TIME, handshake::admit(&mut socket, &key, processes, take_seat)).await;
        let Ok(Ok(Some(process))) = admitted else { return };
        let (session, line_token, (sender, queue)) =
            (self.session.clone(), self.line_token.clone(), line::queue());
        session.attach(process, sender);
        tokio::spawn(async move {
            let take = |message| {
                let is_last = matches!(message, Up::Goodbye);
                session.receive(process, message);
                !is_last
            };
            if let Err(cause) = line::serve(socket, queue, silence_limit, take).await {
                session.lose(process, &cause);
            }
            drop(line_token);
        });
    }
}

/// Tries until the coordinator answers. Names are looked up each time, since a pod's appears only when it starts.
async fn find(addresses: &[String], process: u32, terms: &Terms, patience: Duration) -> Result<TcpStream> {
    let (began, mut pause) = (Instant::now(), RETRY_PAUSE);
    let mut refusal = None;
    loop {
        let mut silence = String::new();
        for address in addresses {
            let time = patience.saturating_sub(began.elapsed()).clamp(RETRY_PAUSE, HANDSHAKE_TIME);
            match knock(address, process, terms, time).await {
                Ok(socket) => return Ok(socket),
                Err(Rebuff::Unanswered(cause)) => silence = cause,
                Err(Rebuff::Refused(cause)) => {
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

async fn knock(address: &str, process: u32, terms: &Terms, time: Duration) -> Result<TcpStream, Rebuff> {
    let unanswered = |cause: std::io::Error| Rebuff::Unanswered(cause.to_string());
    let enter = async |address: SocketAddr| {
        let mut socket = TcpStream::connect(address).await.map_err(unanswered)?;
        // While nothing listens, the kernel may connect a socket to itself, which would keep process 0 from the port.
        if socket.local_addr().is_ok_and(|own| own == address) {
            return Err(unanswered(std::io::ErrorKind::ConnectionRefused.into()));
        }
        handshake::enter(&mut socket, &terms.key, process, terms.processes).await.map(|()| socket)
    };
    let mut outcome = Err(Rebuff::Unanswered("the name has no address".into()));
    for address in address.to_socket_addrs().map_err(unanswered)? {
        outcome = timeout(time, enter(address)).await.unwrap_or(Err(Rebuff::Unanswered("timed out".into())));
        if !matches!(outcome, Err(Rebuff::Unanswered(_))) {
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
