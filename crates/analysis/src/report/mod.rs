//! One HTML page that works offline. Its text and tables are written here, so they read without scripts.
//! `page/` draws the charts from the data that the page carries.

mod advice;
mod data;
mod differences;
mod html;
mod nodes;
mod runs;
mod steps;

use std::io::{self, Write};
use std::path::Path;

use collbench_core::{Error, Result};
use collbench_files::save_with;
use collbench_run::Run;

use super::nodes::Checkup;
use super::tune;
use data::Data;
use html::escape;

/// plotly.js, gzipped and in base64 by `build.rs`.
const PLOTLY: &str = include_str!(concat!(env!("OUT_DIR"), "/plotly.js.gz.base64"));
const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/model.js"),
    include_str!("page/plot.js"),
    include_str!("page/curves.js"),
    include_str!("page/choices.js"),
    include_str!("page/steps.js"),
    include_str!("page/nodes.js"),
    include_str!("page/main.js"),
);
/// `{{name}}` marks where a part goes.
const TEMPLATE: &str = include_str!("page/page.html");

/// Writes the page, with the timelines of `cells` in full. The result says what had to be left out.
pub fn write(runs: &[Run], cells: &[u32], out: &Path) -> Result<Vec<String>> {
    if let Some(run) = runs.iter().find(|run| run.owns(out)) {
        return Err(Error::invalid(out.display(), format!("it is a part of the run {}", run.name())));
    }
    let names = runs::short_names(runs);
    let checkups = Vec::from_iter(runs.iter().map(Checkup::of));
    let (advice, mut data) = std::thread::scope(|scope| {
        let advice = scope.spawn(|| tune::for_report(runs));
        let data = Data::of(runs, &names);
        (advice.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)), data)
    });
    let warnings = steps::add(&mut data, runs, cells)?;
    data.limits = advice.as_ref().ok().map(advice::Limits::of);
    data.matrices = nodes::matrices(&checkups, &names);
    let write_part = |file: &mut dyn Write, name: &str| {
        let text: &str = match name {
            "title" => &escape(&names.join(", ")),
            "style" => STYLE,
            "overview" => &runs::overview(runs, &names),
            "nodes" => &nodes::section(&checkups, &names),
            "advice" => &advice::section(&advice, runs.len()),
            "differences" => &differences::section(runs, &names),
            "problems" => &runs::problems(runs, &names, &warnings),
            "details" => &runs::details(runs, &names),
            "version" => env!("CARGO_PKG_VERSION"),
            "data" => return html::write_json(file, &data),
            "plotly" => PLOTLY,
            "script" => SCRIPT,
            _ => unreachable!("the template has no part `{name}`"),
        };
        file.write_all(text.as_bytes())
    };
    save_with(out, |file| fill(file, write_part)).map_err(|cause| Error::invalid(out.display(), cause))?;
    Ok(warnings)
}

/// Writes the template, with each part in its place.
fn fill(file: &mut dyn Write, write_part: impl Fn(&mut dyn Write, &str) -> io::Result<()>) -> io::Result<()> {
    TEMPLATE.split("{{").try_for_each(|piece| match piece.split_once("}}") {
        Some((name, rest)) => write_part(file, name).and_then(|()| file.write_all(rest.as_bytes())),
        None => file.write_all(piece.as_bytes()),
    })
}
