//! Reads the kinds of value that several flags take.

use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use collbench_core::collective::{names, size};
use collbench_core::{Error, Result};
use collbench_run::axes::parse;

/// One flag's comma-separated values. To clap, a plain `Vec` would mean a repeated flag.
pub type List<T> = Vec<T>;
/// `None` is `auto`. To clap, a plain `Option` would mean a flag without its value.
pub type OrAuto<T> = Option<T>;

pub fn list<T: FromStr<Err = Error>>(text: &str) -> Result<List<T>> {
    parse::items(text)?.into_iter().map(str::parse).collect()
}

/// Takes a suffix too, as in `4K`.
pub fn count(least: u32, most: u32) -> impl Fn(&str) -> Result<u32> + Clone {
    move |text| parse::within(size::parse(text)?, least, most)
}

pub fn duration(text: &str) -> Result<Duration> {
    const YEAR: Duration = Duration::from_secs(365 * 86_400);
    // To humantime, `2M` is two months.
    let time = humantime::parse_duration(&text.trim().to_ascii_lowercase()).ok().filter(|&time| time <= YEAR);
    time.ok_or_else(|| {
        Error::Invalid(format!("`{text}` is not a time of up to a year, such as 50ms, 30s or 2m"))
    })
}

pub fn switch(text: &str) -> Result<bool> {
    names::find("value", text, &[(true, &["on", "true", "yes", "1"]), (false, &["off", "false", "no", "0"])])
}

/// The paths in a comma-separated list, relative to `folder`. The name of a file or of its folder may have a comma.
pub fn listed_paths(folder: &Path, list: &Path) -> Vec<PathBuf> {
    let whole = folder.join(list);
    let is_in_a_folder = whole.parent().is_some_and(Path::is_dir)
        && whole.file_name().is_some_and(|name| !name.as_encoded_bytes().contains(&b','));
    match list.to_str().filter(|_| !whole.exists() && !is_in_a_folder) {
        Some(text) => text.split(',').map(|item| folder.join(item.trim())).collect(),
        None => vec![whole],
    }
}
