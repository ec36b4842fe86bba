//! The exporters, against stand-in servers on loopback. `tests/export/servers.rs` uses the real ones.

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
use super::otlp::OtlpExporter;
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
    let (address, (report, requests)) = (listener.local_addr().unwrap().to_string(), mpsc::channel());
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
    (address, requests)
}

fn to_collector(address: &str) -> Destinations {
    Destinations { otlp: Some(format!("http://{address}")), ..Destinations::default() }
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

fn configure(flag: Option<&str>, variables: &[(&str, &str)]) -> Result<Option<OtlpExporter>> {
    let lookup = |name: &str| {
        variables.iter().find(|(key, _)| name.ends_with(key)).map(|(_, value)| value.to_string())
    };
    OtlpExporter::configure(flag, &lookup)
}

#[test]
fn the_endpoint_follows_the_sweep_and_closes_with_it() {
    let options = Destinations { listen: Some("127.0.0.1:0".into()), ..Destinations::default() };
    let (dir, mut writer, exporters) = start(manifest(2), options);
    let mut exporters = exporters.unwrap();
    let address = exporters.listening_on().unwrap();
    let mut silent_client = TcpStream::connect(address).unwrap();
    assert_eq!(sample(&get(address, "/metrics"), "collbench_cells_total", &["\"ok\""]), 0.0);
    assert!(get(address, "/other").starts_with("HTTP/1.0 404"));

    let mut candidates =
        [measured(0, vec![Trace { dropped: 5, ..ring_trace(4, 2, 3) }]), measured(1, vec![])];
    (candidates[1].row.status, candidates[1].row.timing) = (Status::Wrong, None);
    writer.record(&mut candidates).unwrap();
    exporters.record(&candidates);
    let text = get(address, "/metrics");
    for (name, labels, value) in [
        ("running", &[][..], 1.0),
        ("cells_planned", &[], 2.0),
        ("cells_total", &["\"wrong\""], 1.0),
        ("events_dropped_total", &[], 5.0),
        ("operation_seconds", &[], 8e-6),
        ("bus_bandwidth_bytes_per_second", &["bytes=\"1024\""], 192e6),
        ("kernel_step_seconds_count", &["\"move\""], 24.0),
        ("kernel_step_seconds_bucket", &["\"send_wait\"", "le=\"0.0000001\""], 24.0),
        ("kernel_step_seconds_bucket", &["\"recv_wait\"", "le=\"0.0000002\""], 0.0),
        ("kernel_step_seconds_bucket", &["\"recv_wait\"", "le=\"0.0000005\""], 16.0),
        ("proxy_step_seconds_count", &["\"recv_flush\""], 12.0),
        ("rank_step_seconds_total", &["rank=\"2\"", "\"alpha\"", "\"move\""], 4200e-9),
        ("link_wait_seconds_total", &["rank=\"2\"", "peer=\"1\"", "\"recv_wait\""], 1200e-9),
        ("link_wire_bytes_total", &["rank=\"1\"", "peer=\"2\""], 6144.0),
        ("link_wire_messages_total", &["rank=\"1\"", "peer=\"2\""], 6.0),
    ] {
        let found = sample(&text, &format!("collbench_{name}"), labels);
        assert!((found - value).abs() <= value * 1e-12, "{name} {labels:?} is {found}");
    }

    let warnings = exporters.finish(&writer).unwrap();
    assert!(matches!(&warnings[..], [only] if only.starts_with("5 steps overflowed")), "{warnings:?}");
    let stored = std::fs::read_to_string(dir.path().join("metrics.prom")).unwrap();
    assert_eq!(sample(&stored, "collbench_running", &[]), 0.0);
    exporters.linger();
    // A server that still ran would close this too, but only after 30 s of silence.
    silent_client.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
    assert_eq!(silent_client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_port_without_an_address_is_on_loopback() {
    for port in [":0", "0"] {
        let endpoint = MetricsServer::bind(port, Default::default()).unwrap();
        assert_eq!(endpoint.address().ip(), std::net::Ipv4Addr::LOCALHOST);
    }
}

#[test]
fn a_bad_destination_names_its_flag_and_no_password() {
    let busy = TcpListener::bind("127.0.0.1:0").unwrap();
    for (flag, options) in [
        (
            "--listen",
            Destinations { listen: Some(busy.local_addr().unwrap().to_string()), ..Destinations::default() },
        ),
        ("--listen", Destinations { listen: Some(":65536".into()), ..Destinations::default() }),
        (
            "--push",
            Destinations { push: Some("me:hunter2@127.0.0.1:9091".into()), ..Destinations::default() },
        ),
        ("--otlp", to_collector("me:hunter2@127.0.0.1:port")),
    ] {
        let Err(Error::Invalid(message)) = start(manifest(1), options).2 else {
            panic!("{flag} was accepted")
        };
        assert!(message.starts_with(flag) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn labels_get_names_that_prometheus_accepts() {
    let text = |keys: &[&str]| {
        let labels = keys.iter().map(|key| (key.to_string(), "a \"b\"".to_owned())).collect();
        start(RunInfo { labels, ..manifest(1) }, Destinations::default())
            .2
            .map(|exporters| std::io::read_to_string(exporters.metrics.text()).unwrap())
    };
    let labels = [
        "fabric_kind=\"a \\\"b\\\"\"",
        "label_job=",
        "label_run=",
        "label_8x=",
        "collbench_version=\"1.2.3\"",
    ];
    assert_eq!(
        sample(&text(&["fabric-kind", "job", "run", "8x"]).unwrap(), "collbench_run_info", &labels),
        1.0
    );
    assert!(text(&["a-b", "a.b"]).unwrap_err().to_string().starts_with("--label a.b"));
}

#[test]
fn a_thousand_cells_at_64_ranks_stay_under_50_000_series() {
    // The worst case: every pair of ranks talks through proxies, and there are hundreds of algorithms.
    let mut all_pairs = Trace::default();
    for distance in 1..64 {
        let mut trace = ring_trace(64, 1, 2);
        let peer = |rank| (rank + distance) % 64;
        for step in &mut trace.kernel {
            step.phase_ns = [1; 4];
            [&mut step.sent, &mut step.received]
                .into_iter()
                .flatten()
                .for_each(|end| end.peer = peer(step.rank));
        }
        for (rank, mut step) in (0..64).flat_map(|rank| trace.proxy.iter().map(move |step| (rank, *step))) {
            (step.rank, step.message.peer) = (rank, peer(rank));
            all_pairs.proxy.push(step);
        }
        all_pairs.kernel.append(&mut trace.kernel);
    }
    let mut one_link = ring_trace(2, 1, 2);
    one_link.kernel[0].phase_ns = [1; 4];
    let mut metrics = start(manifest(1000), Destinations::default()).2.unwrap().metrics;
    for number in 0..1000 {
        let mut cell = measured(number, vec![if number == 0 { all_pairs.clone() } else { one_link.clone() }]);
        let used = &mut cell.row.used;
        used.algorithm = Some(format!("msccl:{}", number / 3).into());
        used.protocol = Some(collbench_core::collective::Protocol::ALL[number as usize % 3]);
        metrics.add_turn(&[cell]);
    }
    let text = std::io::read_to_string(metrics.text()).unwrap();
    assert_eq!(text.matches("\ncollbench_link_").count(), 5 * 64 * 63);
    let series = text.lines().filter(|line| !line.starts_with('#')).count();
    assert!(series < 50_000, "{series}");
}

#[test]
fn spans_form_a_tree_and_receives_link_to_their_sends() {
    let (address, requests) = server(vec![(200, vec![])]);
    // A channel of one rank alone is too large for a trace.
    let trace = ring_trace(4, 1, 4500);
    let (dir, warnings) = sweep(to_collector(&address), vec![trace.clone()]);
    assert_eq!(warnings, [""; 0]);
    let spans: Vec<Span> = requests.try_iter().flat_map(|(_, body)| spans_in(&body)).collect();
    let by_id: HashMap<_, _> = spans.iter().map(|span| (&span.span_id, span)).collect();
    assert_eq!(by_id.len(), spans.len());
    let named = |name: &'static str| spans.iter().filter(move |span| span.name == name);
    assert_eq!(
        (named("kernel.step").count(), named("proxy.step").count()),
        (trace.kernel.len(), trace.proxy.len())
    );

    let row = &Run::open(dir.path()).unwrap().rows[0];
    assert_eq!(spans[0].trace_id, row.trace_id.unwrap().to_be_bytes());
    assert_eq!((spans[0].start_time_unix_nano, integer(&spans[0], "bytes")), (START_NS, 1024));
    assert_eq!(spans[0].links.len() + 1, named("operation").count());
    for trace_id in spans.iter().map(|span| &span.trace_id).collect::<HashSet<_>>() {
        let sizes: Vec<_> =
            spans.iter().filter(|span| &span.trace_id == trace_id).map(Span::encoded_len).collect();
        assert!(sizes.len() <= spans::MOST_SPANS_PER_TRACE && sizes.iter().sum::<usize>() < 4_000_000);
    }
    for span in spans.iter().filter(|span| span.name != "operation") {
        let parent = by_id[&span.parent_span_id];
        assert_eq!(parent.name, if span.name == "channel" { "operation" } else { "channel" });
        assert_eq!(parent.trace_id, span.trace_id);
        assert!(parent.start_time_unix_nano <= span.start_time_unix_nano);
        assert!(parent.end_time_unix_nano >= span.end_time_unix_nano);
    }
    for span in named("kernel.step").filter(|span| integer(span, "step") > 0) {
        let sender = by_id[&span.links[0].span_id];
        assert_eq!((&sender.trace_id, &sender.name), (&span.links[0].trace_id, &span.name));
        assert_eq!(integer(sender, "rank"), integer(span, "peer"));
        assert_eq!(integer(sender, "step") + 1, integer(span, "step"));
        assert_eq!((integer(span, "recv_wait_ns"), integer(span, "move_ns")), (300, 600));
    }
    assert_eq!(named("proxy.step").filter(|span| !span.links.is_empty()).count(), trace.proxy.len() / 2);
}

#[test]
fn what_a_collector_does_not_take_is_counted() {
    let partial = wire::ExportTracePartialSuccess { rejected_spans: 7, error_message: "too old".into() };
    let rejection = wire::ExportTraceServiceResponse { partial_success: Some(partial) }.encode_to_vec();
    let fine = || (200, vec![]);
    for (replies, expected, cause) in [
        (vec![fine(), (500, b"disk full".into())], "3805 of 4805 spans", "disk full"),
        (vec![fine(), (500, vec![]), (400, b"too large".into()), fine()], "2000 of 4805 spans", "too large"),
        (vec![(200, rejection), fine()], "7 of 4805 spans", "too old"),
        (vec![(200, b"<html>Sign in</html>".into())], "4805 of 4805 spans", "not OTLP"),
        (vec![(302, vec![])], "4805 of 4805 spans", "302"),
    ] {
        let (address, _requests) = server(replies);
        let (_, warnings) =
            sweep(to_collector(&format!("me:hunter2@{address}")), vec![ring_trace(4, 1, 600)]);
        let [warning] = &warnings[..] else { panic!("{warnings:?}") };
        assert!(warning.starts_with(expected) && warning.contains(cause), "{warning}");
        assert!(!warning.contains("hunter2"), "{warning}");
    }
}

#[test]
fn credentials_that_a_server_repeats_are_hidden() {
    let (dir, _) = sweep(Destinations::default(), vec![ring_trace(4, 1, 1)]);
    let echo = "Denied /?k=top%2Dsecret top-secret me:hunter2\nBasic bWU6aHVudGVyMg== x-key%3Dhunter3. Try some more";
    let partial = wire::ExportTracePartialSuccess { rejected_spans: 1, error_message: echo.into() };
    let rejection = wire::ExportTraceServiceResponse { partial_success: Some(partial) }.encode_to_vec();
    for reply in [(401, echo.into()), (200, rejection)] {
        let (address, _requests) = server(vec![reply]);
        let url = format!("http://me:hunter2@{address}/?k=top%2Dsecret");
        let collector = configure(Some(&url), &[("_HEADERS", "x-key=hunter3")]).unwrap().unwrap();
        let message = collector.send(&Run::open(dir.path()).unwrap()).unwrap_err().to_string();
        let hidden = "Denied /?***=***%*** ***-*** ***:*** *** ***== x-key%***. Try some more";
        assert!(message.contains(hidden), "{message}");
    }
}

#[test]
fn a_busy_collector_is_tried_again() {
    let (address, requests) = server(vec![(503, vec![]), (200, vec![])]);
    assert_eq!(sweep(to_collector(&address), vec![ring_trace(4, 1, 1)]).1, [""; 0]);
    assert_eq!(requests.try_iter().map(|(_, body)| spans_in(&body).len()).collect::<Vec<_>>(), [13, 13]);
}

#[test]
fn no_request_overflows_the_default_queue_of_jaeger_and_no_broken_connection_loses_a_span() {
    let fine = || (200, vec![]);
    let (address, requests) = server(vec![(RESET, vec![]), fine(), (CLOSE, vec![]), (RESET, vec![]), fine()]);
    assert_eq!(sweep(to_collector(&address), vec![ring_trace(4, 1, 600)]).1, [""; 0]);
    let batches = Vec::from_iter(requests.try_iter().map(|(_, body)| spans_in(&body)));
    assert_eq!(Vec::from_iter(batches.iter().map(Vec::len)), [1000, 1000, 1000, 1000, 1000, 1000, 1000, 805]);
    let answered = [1, 4, 5, 6, 7].iter().flat_map(|&turn| &batches[turn]);
    assert_eq!(HashSet::<_>::from_iter(answered.map(|span| &span.span_id)).len(), 4805);
}

#[test]
fn an_answer_that_is_cut_off_counts_by_its_status_and_doubles_no_span() {
    let fine = || (200, vec![]);
    for (replies, batches, expected) in [
        (vec![fine(), (CUT + 200, vec![]), fine()], 5, "did not confirm 1000 of 4805 spans"),
        (vec![(CUT + 200, vec![])], 5, "did not confirm 4805 of 4805 spans"),
        (vec![(CUT + 200, vec![]), (CUT + 400, vec![]), fine()], 5, "1000 of 4805 spans were not delivered"),
        (vec![(CUT + 503, vec![]), (CUT + 200, vec![]), fine()], 6, "did not confirm 1000 of 4805 spans"),
    ] {
        let (address, requests) = server(replies);
        let (_, warnings) = sweep(to_collector(&address), vec![ring_trace(4, 1, 600)]);
        assert!(matches!(&warnings[..], [only] if only.contains(expected)), "{warnings:?}");
        assert_eq!(requests.try_iter().count(), batches, "{expected}");
    }
    let (warnings, requests) = pushed(vec![(CUT + 200, vec![]), fine()]);
    assert_eq!(warnings, [""; 0]);
    assert_eq!(requests, ["PUT ID", "PUT ID", "GET /metrics"]);
}

#[test]
fn a_collector_that_keeps_failing_is_given_up() {
    let (address, requests) = server(vec![(500, vec![])]);
    let (_, warnings) = sweep(to_collector(&address), vec![ring_trace(4, 1, 600)]);
    assert!(warnings[0].starts_with("4805 of 4805 spans"), "{warnings:?}");
    assert_eq!(requests.try_iter().count(), 3);
}

#[test]
fn a_connection_that_breaks_in_the_tls_handshake_is_tried_again() {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("https://{}", listener.local_addr().unwrap()).parse().unwrap();
    let (report, connections) = mpsc::channel();
    std::thread::spawn(move || listener.incoming().try_for_each(|stream| report.send(stream.is_ok())));
    let client = reqwest::Client::builder().tls_certs_only([]);
    let receiver = client::HttpClient::new("--otlp", url, Default::default(), client).unwrap();
    assert!(receiver.send(|| receiver.post()).is_err());
    assert_eq!(connections.try_iter().count(), 5);
}

#[test]
fn absent_and_silent_receivers_cost_only_a_warning() {
    // A port that is bound but not listening refuses connections, and no other test can take it.
    let absent = tokio::net::TcpSocket::new_v4().unwrap();
    absent.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let address = absent.local_addr().unwrap().to_string();
    let options = Destinations { push: Some(format!("http://{address}")), ..to_collector(&address) };
    let (dir, warnings) = sweep(options, vec![ring_trace(4, 1, 1)]);
    assert!(warnings[0].contains("not pushed") && warnings[0].contains("refused"), "{warnings:?}");
    assert!(warnings[1].starts_with("13 of 13 spans") && warnings[1].contains("--otlp"), "{warnings:?}");

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let collector = configure(Some(&url), &[("_TIMEOUT", "50")]).unwrap().unwrap();
    let message = collector.send(&Run::open(dir.path()).unwrap()).unwrap_err().to_string();
    assert!(message.starts_with("13 of 13 spans") && message.contains("timed out"), "{message}");
}

#[test]
fn a_push_replaces_the_run_s_group() {
    let (address, requests) = server(vec![(200, vec![])]);
    let options =
        Destinations { push: Some(format!("http://me:pass@{address}/base/")), ..Destinations::default() };
    let (dir, _) = sweep(options, vec![]);
    let ((head, body), run) = (requests.try_recv().unwrap(), Run::open(dir.path()).unwrap());
    assert!(head.starts_with(&format!("PUT /base/metrics/job/collbench/run/{} ", run.info.id)), "{head}");
    assert!(head.contains("authorization: Basic bWU6cGFzcw=="), "{head}");
    assert_eq!(String::from_utf8(body).ok(), run.final_metrics().unwrap());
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

#[test]
fn a_push_outlasts_a_reset_and_a_gateway_that_lists_nothing() {
    let (warnings, requests) = pushed(vec![(RESET, vec![]), (200, vec![]), (403, vec![])]);
    assert_eq!(requests, ["PUT ID", "PUT ID", "GET /metrics"]);
    assert!(matches!(&warnings[..], [only] if only.starts_with("old runs were not deleted")), "{warnings:?}");
}

#[test]
fn a_push_deletes_only_its_own_kind_of_group_beyond_the_latest_50_and_once_scraped() {
    let line =
        |labels: &str, age_s: u32| format!("push_time_seconds{{{labels}}} {:e}\n", 1.8e9 - f64::from(age_s));
    for (runs, interval_s, deleted) in [(50, 9000, 0..0), (53, 9000, 50..53), (64, 10, 61..64)] {
        let own = |run: u32| line(&format!(r#"instance="",job="collbench",run="r{run}""#), run * interval_s);
        let others =
            [r#"instance="",job="other",run="a""#, r#"instance="",job="collbench",run="b",site="c""#];
        let listing = String::from_iter((0..runs).rev().map(own).chain(others.map(|it| line(it, 9_000_000))));
        let (warnings, requests) = pushed(vec![(200, vec![]), (200, listing.into()), (202, vec![])]);
        assert_eq!(warnings, [""; 0]);
        assert_eq!(requests[2..], Vec::from_iter(deleted.map(|run| format!("DELETE r{run}"))));
    }
}

#[test]
fn variables_choose_the_endpoint_headers_and_compression() {
    let (dir, _) = sweep(Destinations::default(), vec![ring_trace(4, 1, 1)]);
    let (address, requests) = server(vec![(200, vec![])]);
    let url = format!("http://{address}/custom");
    for (variable, path) in [("OTLP_ENDPOINT", "/custom/v1/traces"), ("TRACES_ENDPOINT", "/custom")] {
        let variables =
            [(variable, url.as_str()), ("_HEADERS", "x-key=a%20b=, x-team = c"), ("_COMPRESSION", "gzip")];
        let collector = configure(None, &variables).unwrap().unwrap();
        assert_eq!(collector.send(&Run::open(dir.path()).unwrap()), Ok(13));
        let (head, body) = requests.try_recv().unwrap();
        for part in [&format!("POST {path} "), "x-key: a b=\r", "x-team: c\r", "content-encoding: gzip"] {
            assert!(head.contains(part), "{head}");
        }
        let mut plain = Vec::new();
        flate2::read::GzDecoder::new(&body[..]).read_to_end(&mut plain).unwrap();
        assert_eq!(spans_in(&plain).len(), 13);
    }
    assert!(configure(None, &[("_ENDPOINT", &url), ("SDK_DISABLED", "true")]).unwrap().is_none());
    assert!(configure(None, &[("_ENDPOINT", &url), ("TRACES_EXPORTER", "none")]).unwrap().is_none());
}

#[test]
fn a_bad_variable_is_named() {
    for bad in [
        ("OTLP_PROTOCOL", "grpc"),
        ("OTLP_TIMEOUT", "10s"),
        ("OTLP_HEADERS", "Bearer hunter2"),
        ("OTLP_COMPRESSION", "zstd"),
        ("OTLP_CERTIFICATE", "Cargo.toml"),
        ("OTLP_CLIENT_KEY", "Cargo.toml"),
    ] {
        let variables = [("_ENDPOINT", "http://127.0.0.1:4318"), bad];
        let Err(Error::Invalid(message)) = configure(None, &variables) else {
            panic!("{bad:?} was accepted")
        };
        assert!(message.contains(bad.0) && !message.contains("hunter2"), "{message}");
    }
}

#[test]
fn a_killed_sweep_is_served_without_what_it_cannot_know() {
    let (dir, _) = sweep(Destinations::default(), vec![ring_trace(4, 2, 3)]);
    let (run, options) = (
        Run::open(dir.path()).unwrap(),
        Destinations { listen: Some("127.0.0.1:0".into()), ..Destinations::default() },
    );
    let served = || {
        let replay = Replay::new(&run, &options, false).unwrap();
        let reply = get(replay.listening_on().unwrap(), "/metrics");
        (reply.split_once("\r\n\r\n").unwrap().1.to_owned(), replay.lacks_histograms())
    };
    let whole = run.final_metrics().unwrap().unwrap();
    assert_eq!(served(), (whole.clone(), false));

    std::fs::remove_file(dir.path().join("metrics.prom")).unwrap();
    let (rebuilt, lacks_histograms) = served();
    assert!(lacks_histograms && !rebuilt.contains("_bucket") && !rebuilt.contains("dropped"), "{rebuilt}");
    for (name, labels) in
        [("collbench_operation_seconds", &[][..]), ("collbench_link_wire_bytes_total", &["rank=\"1\""])]
    {
        assert_eq!(sample(&rebuilt, name, labels), sample(&whole, name, labels));
    }
}

#[test]
fn a_kernel_of_nccl_is_nowhere_called_moving() {
    let (address, requests) = server(vec![(200, vec![])]);
    let (dir, mut writer, exporters) = start(manifest(1), to_collector(&address));
    let mut trace = ring_trace(4, 1, 1);
    for step in &mut trace.kernel {
        (step.sent, step.phase_ns) = (None, [0, 0, 0, 5000]);
    }
    let (mut exporters, mut candidates) = (exporters.unwrap(), [measured(0, vec![trace])]);
    candidates[0].row.cell.engine = Engine::Nccl;
    writer.record(&mut candidates).unwrap();
    exporters.record(&candidates);
    exporters.finish(&writer).unwrap();
    let run = Run::open(dir.path()).unwrap();
    write_perfetto(&run, None, &dir.path().join("trace.json")).unwrap();

    let read = |name| std::fs::read_to_string(dir.path().join(name)).unwrap();
    let rebuilt = std::io::read_to_string(Metrics::rebuilt(&run).unwrap()).unwrap();
    let spans = String::from_utf8_lossy(&requests.try_recv().unwrap().1).into_owned();
    for text in [read("metrics.prom"), read("steps.csv"), read("trace.json"), rebuilt, spans] {
        assert!(text.contains("unsplit") && !text.contains("move") && !text.contains("dep_wait"), "{text}");
    }
    let labels = ["engine=\"nccl\"", "\"unsplit\""];
    assert_eq!(sample(&read("metrics.prom"), "collbench_kernel_step_seconds_count", &labels), 4.0);
}

#[test]
fn rows_with_the_same_axes_give_one_series() {
    let (dir, _) = sweep(Destinations::default(), vec![]);
    let mut run = Run::open(dir.path()).unwrap();
    run.rows.push(run.rows[0].clone());
    run.rows[1].timing.as_mut().unwrap().median_us = 2.0;
    let text = std::io::read_to_string(Metrics::rebuilt(&run).unwrap()).unwrap();
    assert_eq!(sample(&text, "collbench_operation_seconds", &[]), 2e-6);
    assert_eq!(sample(&text, "collbench_cells_total", &["\"ok\""]), 2.0);
}

#[test]
fn perfetto_tracks_never_overlap_and_arrows_point_forwards() {
    let (dir, _) = sweep(Destinations::default(), vec![ring_trace(4, 2, 5)]);
    let (run, path) = (Run::open(dir.path()).unwrap(), dir.path().join("trace.json"));
    assert_eq!(write_perfetto(&run, Some(0), &path).unwrap().steps, 80);
    let document: serde_json::Value = serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    let events = document["traceEvents"].as_array().unwrap();
    let time = |event: &serde_json::Value, key| event[key].as_f64().unwrap();
    let steps: Vec<_> =
        events.iter().filter(|event| event["name"].as_str().unwrap().ends_with(".step")).collect();
    assert_eq!(steps.len(), 80);
    let mut busy_to = HashMap::new();
    for step in steps {
        let earlier = busy_to.insert(step["tid"].as_u64(), time(step, "ts") + time(step, "dur"));
        assert!(earlier.unwrap_or(0.0) <= time(step, "ts"), "{step}");
    }
    let ends: Vec<_> = events.iter().filter(|event| event["cat"] == "message").collect();
    assert_eq!(ends.len() / 2, 4 * 2 * 4 + 2 * 2 * 5);
    for arrow in ends.chunks(2) {
        assert!(time(arrow[0], "ts") <= time(arrow[1], "ts"));
        assert_eq!((time(arrow[1], "pid") - time(arrow[0], "pid")).rem_euclid(4.0), 1.0);
    }

    assert!(write_perfetto(&run, Some(9), &path).unwrap_err().to_string().starts_with("--cell 9"));
    let results = dir.path().join("results.csv");
    assert!(write_perfetto(&run, None, &results).unwrap_err().to_string().contains("own files"));
    assert_eq!(Run::open(dir.path()).unwrap().rows, run.rows);
}

/// A collector is configured, and nothing is sent to it. No refusal may quote a header.
#[test]
fn fuzz_otlp_variables() {
    let seed = b"http://me:pw@127.0.0.1:4318/base\na=b%20c, x-key=d\n500\ngzip\nhttp/protobuf";
    collbench_testing::fuzz::run(&[seed], |bytes| {
        let text = String::from_utf8_lossy(bytes);
        // Other variables may be quoted, so the mark must be in the headers alone.
        if text.contains("hidden") {
            return;
        }
        let suffixes = ["ENDPOINT", "HEADERS", "TIMEOUT", "COMPRESSION", "PROTOCOL"];
        let variable = |name: &str| {
            let suffix = name.strip_prefix("OTEL_EXPORTER_OTLP_")?;
            let (_, value) = suffixes.iter().zip(text.lines()).find(|(each, _)| **each == suffix)?;
            Some(if suffix == "HEADERS" { format!("{value}hidden") } else { value.into() })
        };
        match super::otlp::OtlpExporter::configure(None, &variable) {
            Ok(collector) => assert!(collector.is_some() || text.is_empty()),
            Err(refusal) => assert!(bytes != seed && !refusal.to_string().contains("hidden")),
        }
    });
}
