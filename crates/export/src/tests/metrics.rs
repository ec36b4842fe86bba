//! The metrics and their endpoint.

use super::*;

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
