//! Pushing to a Pushgateway.

use super::*;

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
