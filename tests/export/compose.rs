//! The compose file, which no test can run. These check it against the files that it must agree with.

use serde_json::Value;

const COMPOSE: &str = include_str!("../../dashboards/compose.yml");

#[test]
fn every_image_is_pinned_and_grafana_to_the_version_that_checks_the_dashboards() {
    let images = Vec::from_iter(COMPOSE.lines().filter_map(|line| line.trim().strip_prefix("image: ")));
    for image in &images {
        let version = image.split_once(':').map_or("", |(_, tag)| tag.trim_start_matches('v'));
        assert_eq!(version.split('.').filter_map(|part| part.parse::<u32>().ok()).count(), 3, "{image}");
    }
    let packages: Value = include_str!("../peers/package.json").parse().unwrap();
    let checked = format!("grafana/grafana:{}", packages["dependencies"]["@grafana/data"].as_str().unwrap());
    assert!(images.contains(&checked.as_str()), "{images:?}");
}

#[test]
fn the_dashboard_that_cells_link_to_asks_a_provisioned_source_for_the_trace() {
    let dashboard: Value = include_str!("../../dashboards/json/trace.json").parse().unwrap();
    let variables = &dashboard["templating"]["list"];
    assert_eq!([&dashboard["uid"], &variables[1]["name"]], ["collbench-trace", "trace_id"]);
    assert_eq!(dashboard["panels"][0]["targets"][0]["query"], "${trace_id}");
    let sources = include_str!("../../dashboards/provisioning/datasources/collbench.yml");
    assert!(sources.contains(&format!("type: {}\n", variables[0]["query"].as_str().unwrap())));
}
