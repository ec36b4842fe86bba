//! A gRPC call with one message each way, which is an HTTP/2 request with its status in the trailers.

use std::io::Read;

use flate2::read::GzDecoder;
use percent_encoding::percent_decode;
use reqwest::header::{CONTENT_TYPE, HeaderValue, TE};

use super::Signal;
use crate::client::{HttpClient, Reply, SendError};

/// An answer holds only a count and a sentence.
const MAX_ANSWER_BYTES: u64 = 1 << 20;

const OK: u8 = 0;
const RESOURCE_EXHAUSTED: u8 = 8;
const UNIMPLEMENTED: u8 = 12;
/// OTLP asks for another try after `CANCELLED`, `DEADLINE_EXCEEDED`, `ABORTED`, `OUT_OF_RANGE`, `UNAVAILABLE` and
/// `DATA_LOSS`.
const TEMPORARY: [u8; 6] = [1, 4, 10, 11, 14, 15];

pub fn path(signal: Signal) -> &'static str {
    match signal {
        Signal::Traces => "/opentelemetry.proto.collector.trace.v1.TraceService/Export",
        Signal::Metrics => "/opentelemetry.proto.collector.metrics.v1.MetricsService/Export",
    }
}

/// Returns the answer's message.
pub fn call(client: &HttpClient, message: &[u8], is_gzip: bool) -> Result<Vec<u8>, SendError> {
    let length = u32::try_from(message.len()).map_err(|cause| SendError::Failed(cause.to_string()))?;
    let body = [&[u8::from(is_gzip)][..], &length.to_be_bytes(), message].concat();
    let request = client.post().header(CONTENT_TYPE, "application/grpc").header(TE, "trailers").body(body);
    let request = if is_gzip { request.header("grpc-encoding", "gzip") } else { request };
    let Reply { headers, body } = client.send_once(request)?;

    let not_grpc = || SendError::Failed("its answer is not gRPC".into());
    let status = headers.get("grpc-status").and_then(|value| value.to_str().ok()?.parse().ok());
    let status = status.ok_or_else(not_grpc)?;
    let said = percent_decode(headers.get("grpc-message").map_or(&[], HeaderValue::as_bytes));
    let cause = format!("it answered gRPC status {status} {}", client.secrets.quote(&Vec::from_iter(said)));
    let cause = cause.trim_end().to_owned();
    // A server that limits the rate adds details on when to retry. One that finds the message too large adds none.
    let is_throttled = status == RESOURCE_EXHAUSTED && headers.contains_key("grpc-status-details-bin");
    match status {
        OK => read_message(&body).ok_or_else(not_grpc),
        UNIMPLEMENTED => Err(SendError::NotServed(cause)),
        _ if is_throttled || TEMPORARY.contains(&status) => {
            Err(SendError::Temporary { cause, asked_pause: None })
        }
        _ => Err(SendError::Failed(cause)),
    }
}

/// Servers compress an answer as the request was compressed.
fn read_message(body: &[u8]) -> Option<Vec<u8>> {
    let (&[is_gzip, length @ ..], message) = body.split_first_chunk::<5>()?;
    let message = message.get(..u32::from_be_bytes(length) as usize)?;
    if is_gzip == 0 {
        return Some(message.to_vec());
    }
    let mut plain = Vec::new();
    GzDecoder::new(message).take(MAX_ANSWER_BYTES).read_to_end(&mut plain).ok()?;
    Some(plain)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzz_grpc_answer() {
        let packed = crate::otlp::compress(b"abc").unwrap();
        let seeds = [b"\0\0\0\0\x03abc".to_vec(), [&[1, 0, 0, 0, packed.len() as u8], &packed[..]].concat()];
        collbench_testing::fuzz::run(&[&seeds[0], &seeds[1]], |bytes| {
            let message = read_message(bytes);
            assert!(message.as_deref() == Some(b"abc") || seeds.iter().all(|seed| seed != bytes));
        });
    }
}
