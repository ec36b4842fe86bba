//! The exporters, against stand-in servers on loopback. `tests/export/servers.rs` uses the real ones.

mod live;
mod metrics;
mod perfetto;
mod points;
mod push;
mod spans;

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::mpsc;

use collbench_core::event::Trace;
use collbench_core::{Error, Result};
use collbench_run::samples::{START_NS, manifest, measured, ring_trace};
use collbench_run::{Engine, Run, RunInfo, RunWriter, Status};
use opentelemetry_proto::tonic::collector::trace::v1 as wire;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::Span;
use prost::Message;
use tempfile::TempDir;

use super::metrics::Metrics;
use super::otlp::{Collector, Signal};
use super::server::MetricsServer;
use super::*;

fn start(manifest: RunInfo, options: Destinations) -> (TempDir, RunWriter, Result<Exporters>) {
    let dir = tempfile::tempdir().unwrap();
    let writer = RunWriter::create(dir.path(), manifest).unwrap();
    let exporters = Exporters::start(options, &writer);
    (dir, writer, exporters)
}

/// Sweeps one cell, and returns its folder and the warnings.
fn sweep(options: Destinations, traces: Vec<Trace>) -> (TempDir, Vec<String>) {
    let (dir, mut writer, exporters) = start(manifest(1), options);
    let (mut exporters, mut candidates) = (exporters.unwrap(), [measured(0, traces)]);
    writer.record(&mut candidates).unwrap();
    exporters.record(&candidates);
    (dir, exporters.finish(&writer).unwrap())
}

/// The value of the one series of `name` that has all of `labels`.
fn sample(text: &str, name: &str, labels: &[&str]) -> f64 {
    let wanted = |line: &&str| {
        line.starts_with(&format!("{name}{{")) && labels.iter().all(|label| line.contains(label))
    };
    let lines: Vec<&str> = text.lines().filter(wanted).collect();
    assert_eq!(lines.len(), 1, "{name} {labels:?}: {lines:?}");
    lines[0].rsplit(' ').next().unwrap().parse().unwrap()
}

fn get(address: SocketAddr, path: &str) -> String {
    let mut stream = TcpStream::connect(address).unwrap();
    write!(stream, "GET {path} HTTP/1.0\r\n\r\n").unwrap();
    std::io::read_to_string(stream).unwrap()
}

/// In place of a status, these make a server close or reset the connection once it has read the request.
const CLOSE: u16 = 0;
const RESET: u16 = 1;
/// Added to a status, it makes a server close the connection before the last byte of its answer.
const CUT: u16 = 1000;

/// A server that gives `replies` in turn and then repeats the last. It reports each request's head and body.
fn server(replies: Vec<(u16, Vec<u8>)>) -> (String, mpsc::Receiver<(String, Vec<u8>)>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    (listener.local_addr().unwrap().to_string(), serve(listener, replies))
}

fn serve(listener: TcpListener, replies: Vec<(u16, Vec<u8>)>) -> mpsc::Receiver<(String, Vec<u8>)> {
    let (report, requests) = mpsc::channel();
    std::thread::spawn(move || {
        for (turn, stream) in listener.incoming().enumerate() {
            let (mut reader, mut head) = (BufReader::new(stream.unwrap()), String::new());
            while reader.read_line(&mut head).unwrap() > 2 {}
            let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
            let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
            reader.read_exact(&mut body).unwrap();
            report.send((head, body)).unwrap();
            let (status, reply) = &replies[turn.min(replies.len() - 1)];
            if [CLOSE, RESET].contains(status) {
                let linger = (*status == RESET).then_some(Duration::ZERO);
                socket2::SockRef::from(reader.get_ref()).set_linger(linger).unwrap();
                continue;
            }
            let (length, status) = (reply.len() + usize::from(status / CUT), status % CUT);
            let head =
                format!("HTTP/1.1 {status} X\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
            reader.get_mut().write_all(&[head.as_bytes(), reply].concat()).unwrap();
        }
    });
    requests
}

fn to_collector(address: &str) -> Destinations {
    Destinations { otlp: Some(format!("http://{address}/v1/traces")), ..Destinations::default() }
}

fn spans_in(body: &[u8]) -> Vec<Span> {
    wire::ExportTraceServiceRequest::decode(body)
        .unwrap()
        .resource_spans
        .remove(0)
        .scope_spans
        .remove(0)
        .spans
}

fn integer(span: &Span, name: &str) -> i64 {
    let found = span.attributes.iter().find(|attribute| attribute.key == format!("collbench.{name}"));
    match found.and_then(|attribute| attribute.value.as_ref()?.value.as_ref()) {
        Some(Value::IntValue(value)) => *value,
        other => panic!("{name} of {} is {other:?}", span.name),
    }
}

fn configure(flag: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<Collector>> {
    let lookup = |name: &str| {
        variables.iter().find(|(key, _)| name.ends_with(key)).map(|(_, value)| value.to_string())
    };
    Collector::configure(Signal::Traces, flag, &lookup)
}

/// The warnings of a sweep that pushes, and the method and the run of each request.
fn pushed(replies: Vec<(u16, Vec<u8>)>) -> (Vec<String>, Vec<String>) {
    let (address, requests) = server(replies);
    let (dir, warnings) =
        sweep(Destinations { push: Some(format!("http://{address}")), ..Destinations::default() }, vec![]);
    let id = Run::open(dir.path()).unwrap().info.id;
    let line = |head: String| head.split(" HTTP").next().unwrap().replace(&id, "ID");
    (
        warnings,
        requests.try_iter().map(|(head, _)| line(head).replace("/metrics/job/collbench/run/", "")).collect(),
    )
}
