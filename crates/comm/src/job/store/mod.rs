//! Launchers' key stores, through which process 0 hands every other process one line of text.

mod pmi;
mod pmix;
mod torch;

use std::io;
use std::sync::mpsc;
use std::time::Duration;

use collbench_core::{Error, Result};

/// The key under which the text is put.
const KEY: &str = "collbench";

#[derive(Clone, Debug, PartialEq)]
pub enum KeyStore {
    /// PMI-1, on a socket that the launcher left open.
    Pmi { descriptor: i32 },
    /// PMIx, through its library.
    Pmix,
    /// torchrun's `TCPStore`.
    Torch { address: String },
}

/// Who asks a store, and what it has to tell.
struct StoreClient {
    process: u32,
    identity: String,
    /// Only process 0 has one. It holds no spaces.
    text: Option<String>,
}

impl KeyStore {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Pmi { .. } => "PMI",
            Self::Pmix => "PMIx",
            Self::Torch { .. } => "torchrun's store",
        }
    }

    /// Process 0's `text`. The error is `Unsupported` if the store cannot be used here at all.
    pub fn share(
        &self,
        process: u32,
        identity: &str,
        text: Option<String>,
        patience: Duration,
    ) -> Result<String> {
        let (store, client) = (self.clone(), StoreClient { process, identity: identity.into(), text });
        let (tell, outcome) = mpsc::channel();
        // A store's barrier has no deadline, so its thread may have to be left behind.
        std::thread::spawn(move || {
            tell.send(match store {
                Self::Pmi { descriptor } => pmi::share(descriptor, &client),
                Self::Pmix => pmix::share(&client),
                Self::Torch { address } => torch::share(&address, &client),
            })
        });
        match outcome.recv_timeout(patience) {
            Ok(Ok(text)) => Ok(text),
            Ok(Err(cause)) if cause.kind() == io::ErrorKind::Unsupported => {
                Err(Error::Unsupported(format!("{} cannot be used ({cause})", self.name())))
            }
            Ok(Err(cause)) => Err(Error::failed(
                format!("meeting through {}", self.name()),
                format!("{cause}. --rendezvous HOST:PORT does without it"),
            )),
            Err(_) => Err(Error::Timeout(format!(
                "process {process} waited {} for the others in {}",
                humantime::format_duration(patience),
                self.name()
            ))),
        }
    }
}

fn unusable(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, cause.to_string())
}
