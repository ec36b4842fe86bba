//! A control connection between two processes: framed messages, and heartbeats that show both to be alive.
//!
//! A frame is a 32-bit little-endian length and a postcard body. An empty frame is a heartbeat.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use super::message::MAX_MESSAGE_BYTES;

/// A frame's buffer grows by this much as its bytes come, whatever length it claims.
const GROWTH_BYTES: usize = 1 << 20;
/// Room for the usual messages of a node's ranks. The coordinator has such a buffer for each process.
const BUFFER_BYTES: usize = 1 << 10;
const HEARTBEATS_IN_LIMIT: u32 = 8;
/// Heartbeats come at least this often for each thousand processes, since the coordinator serves them all.
const HEARTBEAT_PERIOD: Duration = Duration::from_secs(1);

/// A message that is ready to be sent. All connections that carry it share one copy.
#[derive(Clone)]
pub struct Frame(Arc<Vec<u8>>);

impl Frame {
    pub fn of(message: &impl Serialize) -> Self {
        let mut frame =
            postcard::to_extend(message, vec![0; 4]).expect("every list in a message knows its length");
        // The reader refuses one that is too long.
        let length = u32::try_from(frame.len() - 4).unwrap_or(u32::MAX);
        frame[..4].copy_from_slice(&length.to_le_bytes());
        Self(frame.into())
    }

    pub fn body(&self) -> &[u8] {
        &self.0[4..]
    }
}

/// Sends what is queued and hands on what comes, until `take` says that it has had the last message.
/// Otherwise the error says how the other end was lost.
pub async fn serve<In: DeserializeOwned>(
    socket: TcpStream,
    queue: UnboundedReceiver<Frame>,
    silence_limit: Duration,
    processes: u32,
    mut take: impl FnMut(In) -> bool,
) -> Result<(), String> {
    let period = (silence_limit / HEARTBEATS_IN_LIMIT).min(HEARTBEAT_PERIOD * processes.div_ceil(1000));
    socket.set_nodelay(true).map_err(|cause| cause.to_string())?;
    let (reading, writing) = socket.into_split();
    // A failed write shows as a failed read too, after whatever the other end had still to say.
    let writer = tokio::spawn(write(writing, queue, period));
    let mut reader =
        Reader { socket: BufReader::with_capacity(BUFFER_BYTES, reading), period, silence_limit };
    let outcome = loop {
        match reader.message().await.map(&mut take) {
            Ok(true) => {}
            ended => break ended.map(drop),
        }
    };
    writer.abort();
    outcome
}

async fn write(
    mut socket: OwnedWriteHalf,
    mut queue: UnboundedReceiver<Frame>,
    period: Duration,
) -> io::Result<()> {
    loop {
        match timeout(period, queue.recv()).await {
            Ok(Some(frame)) => socket.write_all(&frame.0).await?,
            Ok(None) => return Ok(()),
            Err(_) => socket.write_all(&[0; 4]).await?,
        }
    }
}

struct Reader {
    socket: BufReader<OwnedReadHalf>,
    period: Duration,
    silence_limit: Duration,
}

impl Reader {
    async fn message<T: DeserializeOwned>(&mut self) -> Result<T, String> {
        let mut length = [0; 4];
        while length == [0; 4] {
            self.fill(&mut length).await?;
        }
        let length = u32::from_le_bytes(length) as usize;
        if length > MAX_MESSAGE_BYTES {
            return Err(format!(
                "it announced a message of {length} bytes, over the limit of {MAX_MESSAGE_BYTES}"
            ));
        }
        let mut body = Vec::new();
        while body.len() < length {
            let filled = body.len();
            body.resize(length.min(filled + GROWTH_BYTES), 0);
            self.fill(&mut body[filled..]).await?;
        }
        postcard::from_bytes(&body).map_err(|cause| format!("it sent a malformed message ({cause})"))
    }

    /// Silence is counted in periods and not by the clock, so that a job that was suspended as a whole goes on.
    async fn fill(&mut self, mut buffer: &mut [u8]) -> Result<(), String> {
        let mut silence = Duration::ZERO;
        while !buffer.is_empty() {
            match timeout(self.period, self.socket.read(buffer)).await {
                Ok(Ok(0)) => return Err("its connection closed, so it has died".into()),
                Ok(Ok(bytes)) => (buffer, silence) = (&mut buffer[bytes..], Duration::ZERO),
                Ok(Err(cause)) if cause.kind() == io::ErrorKind::ConnectionReset => {
                    return Err("its connection was reset, so it has died".into());
                }
                Ok(Err(cause)) => return Err(format!("its connection failed ({cause})")),
                Err(_) => silence += self.period,
            }
            if silence >= self.silence_limit {
                let limit = humantime::format_duration(self.silence_limit);
                return Err(format!("it has been silent for {limit}, so it is stopped or cut off"));
            }
        }
        Ok(())
    }
}
