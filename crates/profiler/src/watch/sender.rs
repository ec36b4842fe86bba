//! The thread that sends the queue's news to the watcher. It alone may wait for the watcher.

use std::ffi::{c_int, c_void};
use std::fmt::Write;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::{Duration, Instant};

use super::{Message, Process, queue};

/// Names the watcher's private folder.
pub const FOLDER_VARIABLE: &str = "COLLBENCH_WATCH_FOLDER";
pub const SOCKET_FILE: &str = "socket";

/// The variables by which launchers give a process its rank and the job's size. The inner launchers come first.
const PLACES: [(&str, &str); 4] = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
];

const PERIOD: Duration = Duration::from_millis(50);
/// The longest that a stalled watcher delays the end of a process.
const LONGEST_FLUSH: Duration = Duration::from_millis(250);

struct Connection {
    folder: PathBuf,
    pid: u32,
    began: Instant,
    /// Asks for a last round, and hears when it is sent.
    flushes: Sender<Sender<()>>,
}

static CONNECTION: OnceLock<Option<Connection>> = OnceLock::new();

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
    fn send(socket: c_int, bytes: *const c_void, length: usize, flags: c_int) -> isize;
}

/// Where a process that could not send everything leaves its count of calls, so that the lost ones are counted.
pub fn count_file(folder: &Path, pid: u32) -> PathBuf {
    folder.join(format!("{pid}.calls"))
}

/// `None` if there is no watcher.
pub(super) fn start() -> Option<()> {
    let connect = || {
        let folder = PathBuf::from(std::env::var_os(FOLDER_VARIABLE)?);
        let number = |name| std::env::var(name).ok()?.parse().ok();
        let place = PLACES.iter().find_map(|(rank, world)| Some([number(rank)?, number(world)?]));
        let process = Process { pid: std::process::id(), place };
        let (socket, pid, (flushes, requests)) = (folder.join(SOCKET_FILE), process.pid, channel());
        let thread = std::thread::Builder::new().name("collbench".into());
        thread.spawn(move || run(&socket, process, &requests)).ok()?;
        atexit(flush);
        Some(Connection { folder, pid, began: Instant::now(), flushes })
    };
    CONNECTION.get_or_init(connect).as_ref().map(drop)
}

fn connection() -> Option<&'static Connection> {
    CONNECTION.get()?.as_ref()
}

pub(super) fn now_ns() -> u64 {
    connection().map_or(0, |connection| connection.began.elapsed().as_nanos() as u64)
}

pub(super) fn is_own_process(pid: u32) -> bool {
    connection().is_some_and(|connection| connection.pid == pid)
}

pub(super) extern "C" fn flush() {
    // A forked child has our exit handler, but not our thread.
    let Some(connection) = connection().filter(|it| it.pid == std::process::id()) else { return };
    let (done, is_done) = channel();
    if connection.flushes.send(done).is_ok() && is_done.recv_timeout(LONGEST_FLUSH).is_err() {
        let calls = queue().calls();
        // Without it, the watcher only counts too few.
        let _ = std::fs::write(count_file(&connection.folder, connection.pid), calls.to_string());
    }
}

/// Returns when the watcher is gone.
fn run(socket: &Path, process: Process, flushes: &Receiver<Sender<()>>) -> Option<()> {
    let socket = UnixStream::connect(socket).ok()?;
    let mut text = format!("{}\n", Message::Process(process));
    loop {
        let flush = flushes.recv_timeout(PERIOD).ok();
        let news = queue().take_news(now_ns(), flush.is_some());
        news.iter().try_for_each(|message| writeln!(text, "{message}")).ok()?;
        send_all(&socket, text.as_bytes())?;
        text.clear();
        flush.inspect(|done| _ = done.send(()));
    }
}

/// A plain write would raise SIGPIPE in the job once the watcher is gone.
fn send_all(socket: &UnixStream, mut bytes: &[u8]) -> Option<()> {
    const NO_SIGNAL: c_int = 0x4000;
    while !bytes.is_empty() {
        // SAFETY: the socket is open, and the bytes are a slice.
        let sent = unsafe { send(socket.as_raw_fd(), bytes.as_ptr().cast(), bytes.len(), NO_SIGNAL) };
        match usize::try_from(sent) {
            Ok(sent) => bytes = bytes.get(sent..)?,
            Err(_) if std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted => {}
            Err(_) => return None,
        }
    }
    Some(())
}
