//! A Prometheus Pushgateway, which has a group of series for each run.

use std::time::Duration;

use collbench_core::{Error, Result};
use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Body, Client, Method};

use super::client::{HttpClient, parse_url};
use super::exposition::Exposition;

/// A gateway checks each push against all that it holds, so a full one answers slowly.
const TIMEOUT: Duration = Duration::from_secs(30);
/// A gateway never forgets a group, and every scrape gets all of them. So only the latest runs stay.
const KEPT_RUNS: usize = 50;
/// A Prometheus that scrapes at all has a group after this long.
const SCRAPED_AFTER: Duration = Duration::from_secs(600);
/// How the gateway starts the line that gives the time of a run's push.
const PUSH_TIME: &str = r#"push_time_seconds{instance="",job="collbench",run=""#;

pub struct Gateway(HttpClient);

impl Gateway {
    pub fn new(base_url: &str) -> Result<Self> {
        let url = parse_url("--push", base_url)?;
        HttpClient::new("--push", url, HeaderMap::new(), Client::builder().http1_only().timeout(TIMEOUT))
            .map(Self)
    }

    /// Replaces the run's own group, so that pushing twice is harmless, and then deletes the groups of old runs.
    /// If only that fails, it gives a warning.
    pub fn push(&self, run: &str, text: &Exposition) -> Result<Option<String>> {
        let put = || self.0.request(Method::PUT, &group(run)).header(CONTENT_TYPE, prometheus::TEXT_FORMAT);
        self.0.send(|| put().body(Body::wrap(text.clone()))).map_err(|cause| {
            Error::failed(format!("the metrics were not pushed to {}", self.0.name()), cause)
        })?;
        Ok(self.delete_old_runs().err().map(|error| format!("{error}. Its scrapes will grow with each run")))
    }

    /// A group that is not there is no error.
    pub fn delete(&self, run: &str) -> Result<()> {
        let failure =
            |cause| Error::failed(format!("run {run} was not deleted from {}", self.0.name()), cause);
        self.0.send(|| self.0.request(Method::DELETE, &group(run))).map(drop).map_err(failure)
    }

    fn delete_old_runs(&self) -> Result<()> {
        let failure =
            |cause| Error::failed(format!("old runs were not deleted from {}", self.0.name()), cause);
        let metrics = self.0.send(|| self.0.request(Method::GET, &["metrics"])).map_err(failure)?;
        old_runs(&String::from_utf8_lossy(&metrics)).try_for_each(|run| self.delete(run))
    }
}

fn group(run: &str) -> [&str; 5] {
    ["metrics", "job", "collbench", "run", run]
}

/// The latest push stands for the present, so that only the gateway's own clock counts.
fn old_runs(metrics: &str) -> impl Iterator<Item = &str> {
    let pushes = metrics.lines().filter_map(|line| {
        let (run, rest) = line.strip_prefix(PUSH_TIME)?.split_once('"')?;
        Some((rest.strip_prefix("} ")?.parse::<f64>().ok()?, run))
    });
    let mut pushes = Vec::from_iter(pushes);
    pushes.sort_by(|a, b| b.0.total_cmp(&a.0));
    let scraped = pushes.first().map_or(0.0, |(latest, _)| latest - SCRAPED_AFTER.as_secs_f64());
    pushes.into_iter().skip(KEPT_RUNS).filter(move |(time, _)| *time < scraped).map(|(_, run)| run)
}
