//! The trace file for Perfetto.

use super::*;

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
