//! How two processes prove to each other that they belong to one job, without sending its secret.
//!
//! Every message has a fixed size. The coordinator speaks first, so nothing is sent to a port that something
//! else holds. Neither side gives up once the process's number may have been taken, since it could not join again.

use std::io;
use std::time::Duration;

use bytemuck::{Pod, Zeroable, bytes_of, bytes_of_mut};
use collbench_core::Result;
use ring::hmac;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::secret::random;

const NAME: [u8; 12] = *b"collbench\0\0\0";
/// Changes with the handshake, the frames and the messages.
const PROTOCOL: u32 = 2;

type Proof = [u8; 32];

/// What shows that a process belongs to a job.
#[derive(Clone)]
pub struct JobKey(hmac::Key);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Greeting {
    name: [u8; 12],
    protocol: u32,
    nonce: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct JoinRequest {
    process: u32,
    processes: u32,
    nonce: [u8; 16],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Answer {
    verdict: u32,
    processes: u32,
}

const WELCOME: u32 = 0;
const WRONG_KEY: u32 = 1;
const WRONG_SIZE: u32 = 2;
const TAKEN: u32 = 3;

/// Why a process was not let in.
#[derive(Debug, PartialEq)]
pub enum JoinError {
    /// The coordinator may not be there yet.
    Unanswered(String),
    /// Asking again would not help.
    Refused(String),
}

impl JobKey {
    pub fn new(parts: &[&[u8]]) -> Self {
        let mut digest = ring::digest::Context::new(&ring::digest::SHA256);
        for part in parts {
            digest.update(&(part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        Self(hmac::Key::new(hmac::HMAC_SHA256, digest.finish().as_ref()))
    }

    fn prove(&self, transcript: &[&[u8]]) -> hmac::Tag {
        hmac::sign(&self.0, &transcript.concat())
    }

    fn accepts(&self, transcript: &[&[u8]], proof: &Proof) -> bool {
        hmac::verify(&self.0, &transcript.concat(), proof).is_ok()
    }
}

/// The coordinator's side, which waits `time` for the claim. `register` says whether a process's number was still free.
pub async fn admit(
    socket: &mut TcpStream,
    key: &JobKey,
    processes: u32,
    time: Duration,
    register: impl FnOnce(u32) -> bool,
) -> io::Result<Option<u32>> {
    let greeting = Greeting { name: NAME, protocol: PROTOCOL, nonce: random().map_err(io::Error::other)? };
    socket.write_all(bytes_of(&greeting)).await?;
    let claim = async { io::Result::Ok((read(socket).await?, read(socket).await?)) };
    let (claim, proof): (JoinRequest, Proof) = timeout(time, claim).await??;
    let verdict = if !key.accepts(&[bytes_of(&greeting), bytes_of(&claim)], &proof) {
        WRONG_KEY
    } else if claim.processes != processes || claim.process >= processes {
        WRONG_SIZE
    } else if register(claim.process) {
        WELCOME
    } else {
        TAKEN
    };
    let answer = Answer { verdict, processes };
    let proof = key.prove(&[bytes_of(&greeting), bytes_of(&claim), bytes_of(&answer)]);
    // A stranger gets nothing against which to try guesses.
    let proof = if verdict == WRONG_KEY { &[0; size_of::<Proof>()] } else { proof.as_ref() };
    // The number is taken by now, so a failure here must show as the loss of its process.
    let _ = socket.write_all(&[bytes_of(&answer), proof].concat()).await;
    Ok((verdict == WELCOME).then_some(claim.process))
}

/// The side of every other process, which waits `time` for the greeting.
pub async fn enter(
    socket: &mut TcpStream,
    key: &JobKey,
    process: u32,
    processes: u32,
    time: Duration,
) -> Result<(), JoinError> {
    let unanswered = |cause: io::Error| JoinError::Unanswered(cause.to_string());
    let greeting: Greeting =
        timeout(time, read(socket)).await.map_err(|late| unanswered(late.into()))?.map_err(unanswered)?;
    if greeting.name != NAME {
        return Err(JoinError::Refused("another program listens there".into()));
    }
    if greeting.protocol != PROTOCOL {
        return Err(JoinError::Refused("process 0 is another version of collbench".into()));
    }
    let nonce = random().map_err(|cause| JoinError::Refused(cause.to_string()))?;
    let claim = JoinRequest { process, processes, nonce };
    let proof = key.prove(&[bytes_of(&greeting), bytes_of(&claim)]);
    socket.write_all(&[bytes_of(&claim), proof.as_ref()].concat()).await.map_err(unanswered)?;
    let answer: Answer = read(socket).await.map_err(unanswered)?;
    let proof: Proof = read(socket).await.map_err(unanswered)?;
    let is_ours = key.accepts(&[bytes_of(&greeting), bytes_of(&claim), bytes_of(&answer)], &proof);
    Err(JoinError::Refused(match answer.verdict {
        _ if !is_ours => "it belongs to another job, or COLLBENCH_TOKEN differs".into(),
        WELCOME => return Ok(()),
        TAKEN => format!("the job already has a process {process}"),
        _ => format!("its job has {} processes, and this one was told of {processes}", answer.processes),
    }))
}

async fn read<T: Pod>(socket: &mut TcpStream) -> io::Result<T> {
    let mut value = T::zeroed();
    socket.read_exact(bytes_of_mut(&mut value)).await?;
    Ok(value)
}
