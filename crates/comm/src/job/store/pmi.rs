//! PMI-1, which MPICH, Intel MPI and `srun --mpi=pmi2` speak: lines of `cmd=NAME key=value` on a socket.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;

use super::{KEY, StoreClient, unusable};

const MAX_LINE_BYTES: u64 = 4096;

pub fn share(descriptor: i32, client: &StoreClient) -> io::Result<String> {
    // A wrapper or a container may have closed it.
    let is_socket =
        std::fs::metadata(format!("/proc/self/fd/{descriptor}")).map(|it| it.file_type().is_socket());
    if !is_socket.unwrap_or(false) {
        return Err(unusable(format!("PMI_FD is {descriptor}, which is not an open socket")));
    }
    // SAFETY: the launcher opened this socket for us, and nothing else in the process uses it.
    let mut server = Server(BufReader::new(unsafe { UnixStream::from_raw_fd(descriptor) }));
    server.ask("init pmi_version=1 pmi_subversion=1")?;
    let space = server.fetch("get_my_kvsname", "kvsname")?;
    if let Some(text) = &client.text {
        server.ask(&format!("put kvsname={space} key={KEY} value={text}"))?;
    }
    server.ask("barrier_in")?;
    let text = server.fetch(&format!("get kvsname={space} key={KEY}"), "value")?;
    server.ask("finalize")?;
    Ok(text)
}

struct Server(BufReader<UnixStream>);

impl Server {
    fn ask(&mut self, command: &str) -> io::Result<HashMap<String, String>> {
        self.0.get_mut().write_all(format!("cmd={command}\n").as_bytes())?;
        let mut line = String::new();
        self.0.by_ref().take(MAX_LINE_BYTES).read_line(&mut line)?;
        let pairs = line.split_whitespace().filter_map(|field| field.split_once('='));
        let fields: HashMap<String, String> = pairs.map(|(key, value)| (key.into(), value.into())).collect();
        if !fields.contains_key("cmd") || fields.get("rc").is_some_and(|code| code != "0") {
            return Err(refusal(command));
        }
        Ok(fields)
    }

    fn fetch(&mut self, command: &str, field: &str) -> io::Result<String> {
        self.ask(command)?.remove(field).ok_or_else(|| refusal(command))
    }
}

/// Names only the verb, since the rest may hold the secret.
fn refusal(command: &str) -> io::Error {
    io::Error::other(format!("the launcher refused `{}`", command.split(' ').next().unwrap_or_default()))
}
