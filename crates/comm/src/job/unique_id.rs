//! Joining by an id that rank 0 makes and the program hands round, as with NCCL.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Mutex;

use collbench_core::settings::Settings;
use collbench_core::threads::lock;
use collbench_core::{Error, Result};
use serde::{Deserialize, Serialize};

use super::control_thread::{ControlThread, JoinTerms};
use super::handshake::JobKey;
use super::launcher::check_numbers;
use super::message::{decode, encode};
use super::{Interface, Job, JoinOptions, Origin, listen, random, silence_limit};

/// Tells an id of this library from NCCL's, and from zeroes.
const MAGIC: [u8; 8] = *b"collb id";

/// The sockets of the ids that this process has made and not yet used, by secret.
static LISTENERS: Mutex<BTreeMap<u128, TcpListener>> = Mutex::new(BTreeMap::new());

/// Where the ranks of one new communicator meet, and the secret that lets them in.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct UniqueId {
    secret: u128,
    address: SocketAddr,
}

impl UniqueId {
    /// The length of [`UniqueId::to_bytes`], which is that of NCCL's id.
    pub const BYTES: usize = 128;

    /// Starts listening on the interface that `NCCL_SOCKET_IFNAME` selects. Only the process of rank 0 may call this.
    pub fn new() -> Result<Self> {
        Self::on(Interface::find(&collbench_files::load_settings()?.0)?.address)
    }

    /// The same, on this address of the host.
    pub fn on(address: IpAddr) -> Result<Self> {
        let listening =
            listen((address, 0).into()).and_then(|listener| Ok((listener.local_addr()?, listener)));
        let (address, listener) =
            listening.map_err(|cause| Error::failed(format!("listening on {address}"), cause))?;
        let secret = random()?;
        lock(&LISTENERS).insert(secret, listener);
        Ok(Self { secret, address })
    }

    /// The id as it is handed to the other ranks.
    pub fn to_bytes(self) -> [u8; Self::BYTES] {
        let encoded = [&MAGIC[..], &encode(&self).unwrap_or_default()].concat();
        std::array::from_fn(|at| encoded.get(at).copied().unwrap_or(0))
    }

    /// The id that gave these bytes.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        let id = bytes.strip_prefix(&MAGIC).and_then(|rest| decode(rest).ok());
        id.ok_or_else(|| Error::Invalid("the unique id was not made by collbench's library".into()))
    }
}

impl Job {
    /// Joins the other ranks that have `id`. Each counts as a process of the job, even beside another.
    pub(crate) fn join_by_id(
        id: UniqueId,
        rank: u32,
        ranks: u32,
        options: &JoinOptions,
        settings: &Settings,
    ) -> Result<Self> {
        check_numbers(rank, ranks, "the rank", "the number of ranks")?;
        let key = JobKey::new(&[&id.secret.to_le_bytes()]);
        let terms = JoinTerms { key, processes: ranks, silence_limit: silence_limit(options.timeout) };
        let control_thread = if rank == 0 {
            let cause = "a unique id serves one communicator, and rank 0's process must have made it";
            let listener = lock(&LISTENERS).remove(&id.secret).ok_or_else(|| Error::Invalid(cause.into()))?;
            ControlThread::host(listener, terms)?
        } else {
            ControlThread::call(&[id.address.to_string()], rank, terms, options.join_timeout)?
        };
        let origin = Origin { description: "by a unique id".into(), ..Origin::default() };
        Self::connected(control_thread, origin, ranks, options, settings)
    }
}
