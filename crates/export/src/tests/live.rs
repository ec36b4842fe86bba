//! Spans that leave while a sweep runs.

use super::*;

/// Runs a cell for each of `before_cell`'s calls. Gives the warnings.
fn sweep_cells(options: Destinations, cells: u32, mut before_cell: impl FnMut(u32)) -> Vec<String> {
    let (_dir, mut writer, exporters) = start(manifest(cells), options);
    let mut exporters = exporters.unwrap();
    for cell in 0..cells {
        before_cell(cell);
        let mut candidates = [measured(cell, vec![ring_trace(4, 1, 1)])];
        writer.record(&mut candidates).unwrap();
        exporters.record(&candidates);
    }
    exporters.finish(&writer).unwrap()
}

/// The cells of the operations that have arrived since the last call.
fn cells_in(requests: &mpsc::Receiver<(String, Vec<u8>)>) -> Vec<i64> {
    let spans = requests.try_iter().flat_map(|(_, body)| spans_in(&body));
    spans.filter(|span| span.name == "operation").map(|span| integer(&span, "cell")).collect()
}

#[test]
fn a_cell_s_spans_have_left_before_the_next_is_timed() {
    let (address, requests) = server(vec![(200, vec![])]);
    let mut arrived = Vec::new();
    assert_eq!(sweep_cells(to_collector(&address), 3, |_| arrived.push(cells_in(&requests))), [""; 0]);
    arrived.push(cells_in(&requests));
    assert_eq!(arrived, [vec![], vec![0], vec![1], vec![2]]);
}

#[test]
fn steps_that_no_trace_has_are_mentioned_only_to_those_who_send_traces() {
    let (address, _requests) = server(vec![(200, vec![])]);
    for (options, mentions) in [(Destinations::default(), 0), (to_collector(&address), 1)] {
        // Each cell of so long a plan has room for 2,000 steps.
        let (_dir, mut writer, exporters) = start(manifest(1000), options);
        writer.record(&mut [measured(0, vec![ring_trace(4, 1, 600)])]).unwrap();
        let warnings = exporters.unwrap().finish(&writer).unwrap();
        assert_eq!(
            warnings.iter().filter(|it| it.starts_with("4800 of 4800 traced steps")).count(),
            mentions
        );
    }
}

#[test]
fn a_collector_that_starts_late_misses_nothing() {
    // A port that is bound but not listening refuses connections.
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    let address = socket.local_addr().unwrap().as_socket().unwrap().to_string();
    let mut requests = None;
    let warnings = sweep_cells(to_collector(&address), 3, |cell| {
        if cell == 2 {
            socket.listen(8).unwrap();
            requests = Some(serve(socket.try_clone().unwrap().into(), vec![(200, vec![])]));
        }
    });
    assert_eq!((warnings, cells_in(&requests.unwrap())), (vec![], vec![0, 1, 2]));
}

#[test]
fn a_silent_collector_is_not_waited_for_after_every_cell() {
    let (dir, _) = sweep(Destinations::default(), vec![ring_trace(4, 1, 600)]);
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", silent.local_addr().unwrap());
    let collector = configure(Some(&url), &[("_TIMEOUT", "500")]).unwrap().unwrap();
    let mut spans = collector.span_batches(&Run::open(dir.path()).unwrap()).unwrap();
    let mut delivery = otlp::Delivery::default();
    for _cell in 0..5 {
        delivery.send_until(std::time::Instant::now() + Duration::from_secs(60), &collector, &mut spans);
    }
    silent.set_nonblocking(true).unwrap();
    assert_eq!((silent.incoming().map_while(Result::ok).count(), spans.count()), (1, 4));
}
