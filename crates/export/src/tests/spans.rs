//! Spans and their delivery over OTLP.

use super::*;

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
        assert!(sizes.len() <= otlp::spans::MOST_SPANS_PER_TRACE && sizes.iter().sum::<usize>() < 4_000_000);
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
        let message = collector.send_spans(&Run::open(dir.path()).unwrap()).unwrap_err().to_string();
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
    let message = collector.send_spans(&Run::open(dir.path()).unwrap()).unwrap_err().to_string();
    assert!(message.starts_with("13 of 13 spans") && message.contains("timed out"), "{message}");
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
        assert_eq!(collector.send_spans(&Run::open(dir.path()).unwrap()), Ok(13));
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

/// Nothing is sent.
#[test]
fn the_usual_port_of_the_other_protocol_gets_a_hint() {
    for (port, protocol, hint) in
        [(4317, "http/protobuf", Some("grpc")), (4318, "grpc", Some("http/protobuf")), (4317, "grpc", None)]
    {
        let url = format!("http://127.0.0.1:{port}");
        let collector = configure(Some(&url), &[("_PROTOCOL", protocol)]).unwrap().unwrap();
        assert_eq!(collector.protocol_hint().split_once("PROTOCOL=").map(|(_, value)| value), hint);
    }
}

#[test]
fn a_bad_variable_is_named() {
    for bad in [
        ("OTLP_PROTOCOL", "http/json"),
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
        match Collector::configure(Signal::Traces, None, &variable) {
            Ok(collector) => assert!(collector.is_some() || text.is_empty() || text.contains("metrics")),
            Err(refusal) => assert!(bytes != seed && !refusal.to_string().contains("hidden")),
        }
    });
}
