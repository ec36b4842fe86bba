//! Metrics over OTLP.

use opentelemetry_proto::tonic::collector::metrics::v1::{
    ExportMetricsPartialSuccess, ExportMetricsServiceRequest, ExportMetricsServiceResponse,
};
use opentelemetry_proto::tonic::metrics::v1::metric::Data;
use opentelemetry_proto::tonic::metrics::v1::{Metric, number_data_point};

use super::*;

const TEXT: &str = r#"# HELP wait_seconds A wait.
# TYPE wait_seconds histogram
wait_seconds_bucket{run="r",le="0.5"} 2
wait_seconds_bucket{run="r",le="1"} 2
wait_seconds_bucket{run="r",le="+Inf"} 7
wait_seconds_sum{run="r"} 9.5
wait_seconds_count{run="r"} 7
# HELP calls_total The calls.
# TYPE calls_total counter
calls_total{run="r",env="",note="a=\"b\"} \\,\n"} 3
"#;

fn collector(url: &str) -> Collector {
    Collector::configure(Signal::Metrics, Some(url), &|_| None).unwrap().unwrap()
}

fn metrics_in(body: &[u8]) -> Vec<Metric> {
    let mut request = ExportMetricsServiceRequest::decode(body).unwrap();
    request.resource_metrics.remove(0).scope_metrics.remove(0).metrics
}

/// The values of a request's gauges of one name.
fn gauges(body: &[u8], name: &str) -> Vec<f64> {
    let points = metrics_in(body).into_iter().filter(|it| it.name == name).flat_map(|it| match it.data {
        Some(Data::Gauge(gauge)) => gauge.data_points,
        other => panic!("{other:?}"),
    });
    let number = |value| match value {
        Some(number_data_point::Value::AsDouble(value)) => value,
        other => panic!("{other:?}"),
    };
    points.map(|point| number(point.value)).collect()
}

#[test]
fn counters_and_histograms_keep_their_meaning() {
    let (address, requests) = server(vec![(200, vec![])]);
    let sent =
        collector(&format!("http://{address}")).send_metrics(TEXT.to_owned().into(), &Default::default());
    assert_eq!(sent, Ok(2));
    let (head, body) = requests.try_recv().unwrap();
    assert!(head.starts_with("POST /v1/metrics "), "{head}");
    let [wait, calls] = &metrics_in(&body)[..] else { panic!() };
    assert_eq!([&wait.name, &calls.name, &calls.description], ["wait_seconds", "calls_total", "The calls."]);
    let (Some(Data::Histogram(wait)), Some(Data::Sum(calls))) = (&wait.data, &calls.data) else { panic!() };
    assert_eq!(
        (wait.aggregation_temporality, calls.aggregation_temporality, calls.is_monotonic),
        (2, 2, true)
    );
    let point = &wait.data_points[0];
    assert_eq!((&point.explicit_bounds[..], &point.bucket_counts[..]), (&[0.5, 1.0][..], &[2, 0, 5][..]));
    assert_eq!((point.count, point.sum, point.attributes.len()), (7, Some(9.5), 1));
    assert!(0 < point.start_time_unix_nano && point.start_time_unix_nano <= point.time_unix_nano);
    let labels = [("run", "r"), ("note", "a=\"b\"} \\,\n")];
    let labels = labels.map(|(name, value)| otlp::attribute(name.into(), value));
    assert_eq!(calls.data_points[0].attributes, labels);
}

#[test]
fn a_damaged_line_is_reported_and_the_others_are_sent() {
    let (address, _requests) = server(vec![(200, vec![])]);
    let text = format!("{TEXT}calls_total{{run=\"r 4\n").into();
    let error = collector(&format!("http://{address}")).send_metrics(text, &Default::default()).unwrap_err();
    assert_eq!(error.to_string(), "the metrics have 1 malformed line. The other 2 points were delivered");
}

#[test]
fn a_large_family_is_split_and_rejected_points_are_counted() {
    let families = Families::new("r");
    let mut family = families.gauges("time", "Help.", &["cell"]);
    (0..2500).for_each(|cell| *family.at(&[format!("{cell:04}")]) = cell.into());
    let partial = ExportMetricsPartialSuccess { rejected_data_points: 7, error_message: "too many".into() };
    let rejection = ExportMetricsServiceResponse { partial_success: Some(partial) }.encode_to_vec();
    let (address, requests) = server(vec![(200, rejection), (200, vec![])]);
    let text = families.text([&family]).into();
    let error = collector(&format!("http://{address}")).send_metrics(text, &Default::default()).unwrap_err();
    let message = error.to_string();
    assert!(message.starts_with("7 of 2500 metric points") && message.contains("too many"), "{message}");
    let batches = Vec::from_iter(requests.try_iter().map(|(_, body)| gauges(&body, "time")));
    assert_eq!(Vec::from_iter(batches.iter().map(Vec::len)), [1000, 1000, 500]);
    assert_eq!(batches.concat(), Vec::from_iter((0..2500).map(f64::from)));
}

#[test]
fn a_sweep_sends_metrics_while_it_runs_and_when_it_has_ended() {
    let (address, requests) = server(vec![(200, vec![])]);
    let options =
        Destinations { otlp: Some(format!("http://{address}/v1/metrics")), ..Destinations::default() };
    assert_eq!(sweep(options, vec![ring_trace(4, 1, 1)]).1, [""; 0]);
    let seen = |(_, body): (_, Vec<u8>)| {
        ["collbench_running", "collbench_operation_seconds"].map(|name| gauges(&body, name)[0])
    };
    assert_eq!(Vec::from_iter(requests.try_iter().map(seen)), [[1.0, 8e-6], [0.0, 8e-6]]);
}

#[test]
fn a_server_of_traces_alone_costs_one_warning_with_the_cure() {
    let (address, _requests) = server(vec![(404, vec![]), (200, vec![]), (404, vec![])]);
    let options = Destinations { otlp: Some(format!("http://{address}")), ..Destinations::default() };
    let (_, warnings) = sweep(options, vec![ring_trace(4, 1, 1)]);
    assert!(matches!(&warnings[..], [only] if only.ends_with("OTEL_METRICS_EXPORTER=none")), "{warnings:?}");
}

#[test]
fn a_publisher_serves_at_once_and_sends_the_last_text_at_its_end() {
    let (address, requests) = server(vec![(200, vec![])]);
    let publisher = Publisher::start(Some("0"), Some(&format!("http://{address}")), "r", "node7").unwrap();
    for calls in [1, 2] {
        let text = format!("# TYPE calls gauge\ncalls{{run=\"r\"}} {calls}\n");
        publisher.publish(text.clone());
        assert!(get(publisher.listening_on().unwrap(), "/metrics").ends_with(&text));
    }
    assert_eq!(publisher.finish(), None);
    let (_, body) = requests.try_iter().last().unwrap();
    assert_eq!(gauges(&body, "calls"), [2.0]);
    let resource =
        ExportMetricsServiceRequest::decode(&body[..]).unwrap().resource_metrics.remove(0).resource;
    let instance = otlp::attribute("service.instance.id".into(), "node7");
    assert!(resource.unwrap().attributes.contains(&instance));
}

#[test]
fn a_publisher_reports_a_failing_collector_and_outwaits_no_silent_one() {
    let (failing, _requests) = server(vec![(500, b"disk full".into())]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    for (address, cause) in [(failing, "disk full"), (silent.local_addr().unwrap().to_string(), "within 5s")]
    {
        let publisher = Publisher::start(None, Some(&format!("http://{address}")), "r", "n").unwrap();
        publisher.publish(TEXT.into());
        let warning = publisher.finish().unwrap();
        assert!(warning.contains(cause), "{warning}");
    }
}

/// Nothing is sent to the collector.
#[test]
fn fuzz_metrics_text() {
    let collector = collector("http://127.0.0.1:4318");
    collbench_testing::fuzz::run(&[TEXT.as_bytes()], |bytes| {
        let text = String::from_utf8_lossy(bytes).into_owned().into();
        let batches = collector.metric_batches(text, &Default::default()).count();
        assert!(batches == 1 || bytes != TEXT.as_bytes());
    });
}
