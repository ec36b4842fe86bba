//! Walks through a JSON document of any length, and holds only the value at hand.
//!
//! `serde_json` can read from a stream itself, but byte by byte, and several times slower than from a slice.

use std::io::{self, Read};

use serde::Deserialize;

const CHUNK_BYTES: usize = 256 << 10;
/// Of one value.
const MAX_BYTES: usize = 64 << 20;

pub struct JsonStream<'r> {
    input: &'r mut dyn Read,
    buffer: Vec<u8>,
    /// What is before this has been read.
    start: usize,
}

impl<'r> JsonStream<'r> {
    pub fn new(input: &'r mut dyn Read) -> Self {
        Self { input, buffer: Vec::new(), start: 0 }
    }

    /// Passes white space and the `,` or `:` between two values, and gives the byte after them.
    pub fn peek(&mut self) -> io::Result<u8> {
        loop {
            match self.buffer.get(self.start) {
                Some(byte) if byte.is_ascii_whitespace() || matches!(byte, b',' | b':') => self.start += 1,
                Some(byte) => return Ok(*byte),
                None => self.refill()?,
            }
        }
    }

    /// Passes the next byte if it is `bracket`.
    pub fn passes(&mut self, bracket: u8) -> io::Result<bool> {
        let is_next = self.peek()? == bracket;
        self.start += usize::from(is_next);
        Ok(is_next)
    }

    /// Hands `parse` all that is at hand, from the next value on, until that is enough. It says how much it used.
    /// Invalid JSON gives `InvalidData`, and is not passed.
    pub fn next_with<T>(
        &mut self,
        mut parse: impl FnMut(&[u8]) -> serde_json::Result<(T, usize)>,
    ) -> io::Result<T> {
        self.peek()?;
        loop {
            let at_hand = &self.buffer[self.start..];
            match parse(at_hand) {
                // A number that reaches the end may go on.
                Ok((value, length)) if length < at_hand.len() || !at_hand[length - 1].is_ascii_digit() => {
                    self.start += length;
                    return Ok(value);
                }
                Err(error) if !error.is_eof() && !is_at_end(&error, at_hand) => return Err(error.into()),
                _ => self.refill()?,
            }
        }
    }

    pub fn next<T: serde::de::DeserializeOwned>(&mut self) -> io::Result<T> {
        self.next_with(|bytes| first(bytes))
    }

    /// Passes the start of an invalid value, and all before the next object whose first key is `key`.
    pub fn skip_to_object(&mut self, key: &str) -> io::Result<()> {
        const LOOK_AHEAD: usize = 64;
        let key = format!("\"{key}\"");
        loop {
            self.start += 1;
            while self.buffer.len() - self.start < LOOK_AHEAD {
                self.refill()?;
            }
            if let [b'{', rest @ ..] = &self.buffer[self.start..self.start + LOOK_AHEAD]
                && rest.trim_ascii_start().starts_with(key.as_bytes())
            {
                return Ok(());
            }
        }
    }

    /// Reads more. At the end that is `UnexpectedEof`, since a document is never read beyond its last bracket.
    fn refill(&mut self) -> io::Result<()> {
        self.buffer.drain(..self.start);
        self.start = 0;
        let held = self.buffer.len();
        if held > MAX_BYTES {
            return Err(io::Error::other(format!("one value in it is larger than {} MiB", MAX_BYTES >> 20)));
        }
        let outcome = self.input.take(held.max(CHUNK_BYTES) as u64).read_to_end(&mut self.buffer);
        match outcome {
            // What came before an error is good.
            _ if self.buffer.len() > held => Ok(()),
            Ok(_) => Err(io::ErrorKind::UnexpectedEof.into()),
            Err(error) => Err(io::Error::new(io::ErrorKind::UnexpectedEof, error)),
        }
    }
}

/// Whether the error is at the last byte. A number that is cut after its `.` is invalid, and not just unfinished.
fn is_at_end(error: &serde_json::Error, bytes: &[u8]) -> bool {
    let mut lines =
        bytes.splitn(error.line() + 1, |byte| *byte == b'\n').skip(error.line().saturating_sub(1));
    lines.next().is_some_and(|line| error.column() >= line.len()) && lines.next().is_none()
}

/// The value that `bytes` start with, and its length.
pub fn first<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> serde_json::Result<(T, usize)> {
    let mut values = serde_json::Deserializer::from_slice(bytes).into_iter();
    let value = values.next().unwrap_or_else(|| serde_json::from_slice(bytes))?;
    Ok((value, values.byte_offset()))
}

/// Whether `head` is the start of an object, and holds one of these keys.
pub fn is_object_with(head: &[u8], keys: &[&str]) -> bool {
    let has = |key: &&str| contains(head, format!("\"{key}\"").as_bytes());
    head.trim_ascii_start().starts_with(b"{") && keys.iter().any(has)
}

pub fn contains(bytes: &[u8], part: &[u8]) -> bool {
    bytes.windows(part.len()).any(|window| window[0] == part[0] && window == part)
}
