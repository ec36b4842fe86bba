//! Warnings about settings that contradict an axis. The axis wins.

use collbench_core::Result;
use collbench_core::collective::Protocol;
use collbench_core::settings::{self, Restriction, Settings};
use collbench_run::Engine;

use super::request::Request;

const LEAST_CHANNELS: [&str; 3] = [settings::MIN_NCHANNELS, settings::MIN_NRINGS, settings::MIN_CTAS];
const MOST_CHANNELS: [&str; 3] = [settings::MAX_NCHANNELS, settings::MAX_NRINGS, settings::MAX_CTAS];
/// Each older name, and the one that replaces it.
const REPLACED: [(&str, &str); 2] =
    [(settings::MIN_NRINGS, settings::MIN_NCHANNELS), (settings::MAX_NRINGS, settings::MAX_NCHANNELS)];

impl Request {
    /// Call it once the axes have their defaults.
    pub fn conflicts(&self) -> Result<Vec<String>> {
        let settings = &self.settings;
        let mut conflicts = Vec::new();
        let mut check =
            |name: &str, axis, values: Vec<String>| conflicts.extend(conflict(settings, name, axis, values));
        let is_replaced =
            |name| REPLACED.iter().any(|&(old, new)| old == name && settings.get(new).is_some());
        for name in LEAST_CHANNELS.into_iter().chain(MOST_CHANNELS).filter(|&name| !is_replaced(name)) {
            let Some(bound) = settings.integer(name, i64::MIN..=i64::MAX)? else { continue };
            let is_outside =
                |count: i64| if LEAST_CHANNELS.contains(&name) { count < bound } else { count > bound };
            check(
                name,
                "channels",
                names(self.grid.channels.iter().flatten().filter(|&&count| is_outside(count.into()))),
            );
        }

        let restrictions =
            self.grid.collective.iter().map(|&collective| Restriction::read(settings, collective));
        let restrictions = restrictions.collect::<Result<Vec<_>>>()?;
        let named = Vec::from_iter(self.grid.algorithm.iter().filter_map(|each| each.built_in()));
        let excluded =
            named.iter().filter(|&&each| restrictions.iter().any(|open| !open.allows_algorithm(each)));
        let excludes_files = !self.files.is_empty() && restrictions.iter().any(|open| !open.allows_msccl());
        check(
            settings::ALGO,
            "algorithms",
            names(excluded.map(|each| each.name()).chain(excludes_files.then_some("msccl"))),
        );
        // The algorithm `auto` takes no protocol from the axis.
        // NCCL's cells keep to the setting, unless they ask for Simple.
        let overrides =
            |&&protocol: &&Protocol| protocol == Protocol::Simple || self.grid.engine != [Engine::Nccl];
        let protocols = self
            .grid
            .protocol
            .iter()
            .flatten()
            .filter(|_| !named.is_empty() || !self.files.is_empty())
            .filter(overrides);
        let is_excluded =
            |protocol: &&_| restrictions.iter().any(|open| open.on_protocol(**protocol) == Some(false));
        check(settings::PROTO, "protocols", names(protocols.filter(is_excluded)));

        let threads = settings.integer(settings::THREADS, i64::MIN..=i64::MAX).unwrap_or_default();
        let other_threads = self
            .grid
            .threads
            .iter()
            .flatten()
            .filter(|&&count| threads.is_some_and(|set| set != i64::from(count)));
        check(settings::THREADS, "threads", names(other_threads));

        for name in MOST_CHANNELS.into_iter().filter(|&name| !is_replaced(name)) {
            let Some(most) = settings.integer(name, i64::MIN..=i64::MAX)? else { continue };
            conflicts.extend(self.files.iter().filter(|file| i64::from(file.channels()) > most).map(
                |file| {
                    format!(
                        "{} needs {} channels, so its cells override {name}={most}",
                        file.name(),
                        file.channels()
                    )
                },
            ));
        }
        Ok(conflicts)
    }
}

fn names(values: impl Iterator<Item = impl ToString>) -> Vec<String> {
    values.map(|value| value.to_string()).collect()
}

fn conflict(settings: &Settings, name: &str, axis: &str, values: Vec<String>) -> Option<String> {
    let setting = settings.get(name).filter(|_| !values.is_empty())?;
    Some(format!(
        "{name}={} ({}) conflicts with --{axis} {}: those cells override it, and only `auto` follows it",
        setting.value,
        setting.origin,
        values.join(",")
    ))
}
