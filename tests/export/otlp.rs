//! Spans and metrics over OTLP, against OpenTelemetry's own definitions, Google's gRPC and VictoriaMetrics.

use std::process::Command;

use serde_json::{Value, json};

use crate::peers::{Decoder, Prometheus, get};
use crate::servers::{DASHBOARDS, PHASES, assert_scraped, panels};
use crate::sweep::{Folder, SMALL, expect};

const PROTOCOL: &str = "OTEL_EXPORTER_OTLP_PROTOCOL";
/// Each protocol, and the decoder's argument for it.
const PROTOCOLS: [(&str, &[&str]); 2] = [("http/protobuf", &[]), ("grpc", &["--grpc"])];

/// The decoder got every step of the run's folder, once, in traces that hold together.
fn assert_decoded(received: &Value, folder: &Folder) {
    let (kernel, proxy) = folder.steps();
    assert_eq!([&received["spans"]["kernel.step"], &received["spans"]["proxy.step"]], [kernel, proxy]);
    let all: u64 = received["spans"].as_object().unwrap().values().map(|count| count.as_u64().unwrap()).sum();
    assert_eq!([&received["distinct"], &received["dangling"]], [all, 0]);
    assert_eq!(received["links"]["proxy.step"], proxy / 2);
    assert!(received["links"]["kernel.step"].as_u64().unwrap() > 0);
    for (source, phases) in PHASES {
        for phase in phases {
            let attribute = format!("{source}.step collbench.{phase}_ns");
            assert_eq!(
                received["phase_ns"][&attribute],
                folder.sum("total_ns", source, phase),
                "{attribute}"
            );
        }
    }
    let sizes = received["trace_bytes"].as_object().unwrap();
    assert!(folder.table("results.csv").iter().all(|row| sizes.contains_key(&row["trace_id"])));
    assert!(sizes.values().all(|bytes| bytes.as_u64().unwrap() < 5_000_000));
}

/// The decoder got the final metrics of the run's folder.
fn assert_measured(received: &Value, folder: &Folder) {
    let sum = |name: &str, label: &str| {
        let values = received["values"].as_object().unwrap().iter();
        let chosen =
            values.filter(|(key, _)| key.starts_with(&format!("collbench_{name},")) && key.contains(label));
        chosen.map(|(_, value)| value.as_f64().unwrap()).reduce(|a, b| a + b).expect(name)
    };
    assert_eq!(
        [sum("running", ""), sum("cells_total", ",status=ok,"), sum("cell_info", "")],
        [0.0, 16.0, 16.0]
    );
    assert_eq!(sum("kernel_step_seconds", ",phase=move,"), folder.steps().0 as f64);
}

#[test]
#[ignore = "needs grpcio and opentelemetry-proto for Python"]
fn real_decoder_receives_every_step_and_metric() {
    for (protocol, arguments) in PROTOCOLS {
        let (decoder, folder) = (Decoder::start(arguments), Folder::new());
        let mut sweep = folder.sweep(&format!("{SMALL} --otlp http://{}", decoder.address));
        let (_, stderr) = expect(0, sweep.env(PROTOCOL, protocol));
        assert!(!stderr.contains("delivered"), "{stderr}");
        let received = decoder.received();
        assert_decoded(&received, &folder);
        assert_measured(&received, &folder);
        assert_eq!(received["resource"]["service.name"], "collbench");
        assert_eq!(received["resource"]["collbench.run"], folder.id());
    }
}

#[test]
#[ignore = "needs opentelemetry-proto for Python"]
fn real_decoder_receives_a_burst_of_500_000_spans() {
    // Tiny FIFO slots make one operation of over 500,000 steps.
    let folder = Folder::new();
    let mut sweep = folder.sweep("--sizes 20M --algorithms ring --protocols simple --channels 16");
    expect(0, sweep.env("NCCL_BUFFSIZE", "4096"));
    let decoder = Decoder::start(&[]);
    expect(0, &mut folder.export(&format!("--otlp http://{}", decoder.address)));
    let received = decoder.received();
    assert!(received["distinct"].as_u64().unwrap() >= 500_000, "{}", received["spans"]);
    assert_decoded(&received, &folder);
}

#[test]
#[ignore = "needs grpcio and opentelemetry-proto for Python, and openssl"]
fn real_decoder_is_reached_over_tls_by_variables() {
    let folder = Folder::swept(SMALL);
    let [certificate, key] =
        ["tls.crt", "tls.key"].map(|name| folder.file(name).to_str().unwrap().to_owned());
    let request = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -subj /CN=test \
                   -addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=critical,CA:FALSE";
    expect(
        0,
        Command::new("openssl").args(request.split_whitespace()).args([
            "-out",
            &certificate,
            "-keyout",
            &key,
        ]),
    );
    for (protocol, arguments) in PROTOCOLS {
        let decoder = Decoder::start(&[arguments, &["--tls", &certificate, &key]].concat());
        let mut export = folder.export("");
        export.envs([
            ("OTEL_EXPORTER_OTLP_ENDPOINT", format!("https://{}", decoder.address).as_str()),
            ("OTEL_EXPORTER_OTLP_CLIENT_CERTIFICATE", &certificate),
            ("OTEL_EXPORTER_OTLP_CLIENT_KEY", &key),
            ("OTEL_EXPORTER_OTLP_HEADERS", "authorization=Bearer%20abc"),
            ("OTEL_EXPORTER_OTLP_COMPRESSION", "gzip"),
            (PROTOCOL, protocol),
            ("OTEL_SERVICE_NAME", "nightly"),
            ("OTEL_RESOURCE_ATTRIBUTES", "cluster=north"),
        ]);
        let (_, untrusted) = expect(1, &mut export);
        assert!(untrusted.contains("certificate"), "{untrusted}");

        expect(0, export.env("OTEL_EXPORTER_OTLP_CERTIFICATE", &certificate));
        let received = decoder.received();
        assert_decoded(&received, &folder);
        assert_eq!(
            [&received["resource"]["service.name"], &received["resource"]["cluster"]],
            ["nightly", "north"]
        );
        assert_measured(&received, &folder);
        assert_eq!(received["headers"]["authorization"], "Bearer abc");
        // A gRPC server does not show how a message was compressed.
        assert!(protocol == "grpc" || received["headers"]["content-encoding"] == "gzip");
    }
}

#[test]
#[ignore = "needs opentelemetry-proto for Python"]
fn real_decoder_gets_spans_during_the_sweep_and_never_during_an_operation() {
    let (decoder, folder) = (Decoder::start(&["--delay", "0.2"]), Folder::new());
    let cells = "--sizes 1K,2K,4K,8K,16K,32K --algorithms ring,tree --protocols simple --channels 1";
    expect(0, &mut folder.sweep(&format!("{cells} --otlp http://{}", decoder.address)));
    let received = decoder.received();
    let [requests, operations] = ["requests_ns", "operations_ns"]
        .map(|key| serde_json::from_value::<Vec<(u64, u64)>>(received[key].clone()).unwrap());
    let last_start = operations.iter().max().unwrap().0;
    assert!(requests.iter().filter(|request| request.1 < last_start).count() >= 5, "{requests:?}");
    for (request, operation) in requests.iter().flat_map(|it| operations.iter().map(move |op| (it, op))) {
        assert!(request.1 < operation.0 || operation.1 < request.0, "{request:?} and {operation:?}");
    }
}

#[test]
#[ignore = "needs grpcio and opentelemetry-proto for Python"]
fn real_grpc_statuses_are_retried_or_reported() {
    let folder = Folder::swept("--sizes 4K --algorithms ring --protocols ll --channels 1");
    for (arguments, code, expected) in [
        ("--answers UNAVAILABLE ABORTED", 0, "delivered "),
        ("--answers PERMISSION_DENIED", 1, "it answered gRPC status 7 100% not today"),
        ("--answers RESOURCE_EXHAUSTED", 1, "it answered gRPC status 8"),
        ("--gzip --answers REJECT", 1, "error: 7 of "),
        ("--no-metrics", 0, "set OTEL_METRICS_EXPORTER=none"),
    ] {
        let decoder = Decoder::start(&Vec::from_iter(["--grpc"].into_iter().chain(arguments.split(' '))));
        let mut export = folder.export(&format!("--otlp {}", decoder.address));
        export.env(PROTOCOL, "grpc").env("OTEL_EXPORTER_OTLP_INSECURE", "true");
        let (stdout, stderr) = expect(code, &mut export);
        assert!(format!("{stdout}{stderr}").contains(expected), "{arguments}: {stdout}{stderr}");
        let steps = decoder.received()["spans"]["kernel.step"].as_u64();
        assert_eq!(steps == Some(folder.steps().0), code == 0, "{arguments}");
    }
}

#[test]
#[ignore = "needs opentelemetry-proto for Python"]
fn real_decoder_gets_the_metrics_of_a_bare_table_and_a_refusal_of_them_fails() {
    let folder = Folder::swept(SMALL);
    for (arguments, code) in [(&[][..], 0), (&["--no-metrics"], 1)] {
        let (decoder, mut export) = (Decoder::start(arguments), crate::sweep::collbench());
        export.arg("export").arg(folder.file("results.csv"));
        let (result, _) =
            expect(code, export.args(["--json", "--otlp", &format!("http://{}", decoder.address)]));
        let points = decoder.received()["values"].as_object().unwrap().len();
        assert_eq!(result.parse::<Value>().unwrap()["metric_points"], json!((code == 0).then_some(points)));
    }
}

#[test]
#[ignore = "needs VictoriaMetrics and Grafana's packages for Node.js"]
fn real_victoria_metrics_fills_the_dashboards_over_otlp_alone() {
    let server = Prometheus::receiving_otlp();
    let folder = Folder::swept(&format!("{SMALL} --otlp http://{}/opentelemetry/v1/metrics", server.address));
    // Until then, queries may see a part of what has arrived.
    get(&server.address, "/internal/force_flush").unwrap();
    assert_scraped(&server, &folder);
    let shown = panels(&server, ["sweep", "steps"].map(|name| format!("{DASHBOARDS}/{name}.json")));
    assert_eq!(shown["collbench-sweep/Progress"]["Value"], json!([1]));
    assert_eq!(shown["collbench-steps/Waiting for data"]["rank\\peer"], json!(["0", "1", "2", "3"]));
}
