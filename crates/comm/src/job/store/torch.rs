//! The `TCPStore` that torchrun keeps on `MASTER_PORT`, as PyTorch has spoken it since 2.2.
//!
//! A query is a byte and its arguments. A text is a 64-bit length and its bytes, in the host's byte order.

use std::io::{self, Read, Write};
use std::net::TcpStream;

use super::{KEY, StoreClient};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const ADD: u8 = 4;
const WAIT: u8 = 6;
const MAGIC: u32 = 0x3C85_F7CE;
const MAX_TEXT_BYTES: u64 = 1024;

pub fn share(address: &str, client: &StoreClient) -> io::Result<String> {
    let connected = TcpStream::connect(address);
    let mut store = connected.map_err(|cause| io::Error::other(format!("{address}: {cause}")))?;
    let prefix = format!("/{KEY}/{}", client.identity);
    ask(&mut store, VALIDATE, &[&MAGIC.to_ne_bytes()])?;
    // The store outlives us, and a script may run collbench again, so each time has a key of its own.
    ask(&mut store, ADD, &[&text(&format!("{prefix}/visits/{}", client.process)), &1i64.to_ne_bytes()])?;
    let key = text(&format!("{prefix}/{}", i64::from_ne_bytes(read(&mut store)?)));
    if let Some(own) = &client.text {
        ask(&mut store, SET, &[&key, &text(own)])?;
    }
    ask(&mut store, WAIT, &[&1u64.to_ne_bytes(), &key])?;
    read::<1>(&mut store)?;
    ask(&mut store, GET, &[&key])?;
    let length = u64::from_ne_bytes(read(&mut store)?);
    let mut shared = String::new();
    store.take(length.min(MAX_TEXT_BYTES)).read_to_string(&mut shared)?;
    Ok(shared)
}

fn ask(store: &mut TcpStream, query: u8, arguments: &[&[u8]]) -> io::Result<()> {
    store.write_all(&[&[query][..], &arguments.concat()].concat())
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_ne_bytes(), text.as_bytes()].concat()
}

fn read<const BYTES: usize>(store: &mut TcpStream) -> io::Result<[u8; BYTES]> {
    let mut bytes = [0; BYTES];
    store.read_exact(&mut bytes).map(|()| bytes)
}
