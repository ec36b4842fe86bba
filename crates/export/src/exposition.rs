//! Metrics in Prometheus's text format, in shared pieces so that a snapshot copies almost nothing.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::io::{self, Read};
use std::pin::Pin;
use std::task::{Context, Poll};

use hyper::body::{Body, Bytes, Frame, SizeHint};

/// A text that no longer changes. Reading consumes it, and a clone is cheap.
#[derive(Clone, Default)]
pub struct Exposition(VecDeque<Bytes>);

impl From<String> for Exposition {
    fn from(text: String) -> Self {
        Self::from_iter([text.into()])
    }
}

impl FromIterator<Bytes> for Exposition {
    fn from_iter<I: IntoIterator<Item = Bytes>>(pieces: I) -> Self {
        Self(pieces.into_iter().filter(|piece| !piece.is_empty()).collect())
    }
}

impl Read for Exposition {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Some(piece) = self.0.front_mut() else { return Ok(0) };
        let part = piece.split_to(piece.len().min(buffer.len()));
        buffer[..part.len()].copy_from_slice(&part);
        if piece.is_empty() {
            self.0.pop_front();
        }
        Ok(part.len())
    }
}

impl Body for Exposition {
    type Data = Bytes;
    type Error = Infallible;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        _: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Infallible>>> {
        Poll::Ready(self.0.pop_front().map(|piece| Ok(Frame::data(piece))))
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.0.iter().map(|piece| piece.len() as u64).sum())
    }
}
