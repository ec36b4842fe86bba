//! One HTML page that works offline and needs no script. The template escapes all that it is given.

mod timeline;

use std::io::{self, Write};

use askama::Template;
use collbench_analysis::report::STYLE;
use collbench_records::Records;

use crate::{Diagnosis, words};
use timeline::Timeline;

/// Items of a list that show before it is cut short.
const MOST_ROWS: usize = 200;

#[derive(Template)]
#[template(path = "page.html")]
pub struct Page<'a> {
    name: &'a str,
    job: &'a Diagnosis,
    headings: Vec<&'static str>,
    calls: Vec<Vec<String>>,
    timeline: Option<Timeline>,
}

impl<'a> Page<'a> {
    pub fn new(name: &'a str, records: &Records, job: &'a Diagnosis) -> Self {
        let (headings, calls) = job.call_table();
        Self { name, job, headings, calls, timeline: Timeline::of(&records.records, job) }
    }

    pub fn write(&self, out: &mut dyn Write) -> io::Result<()> {
        self.write_into(out)
    }

    /// The columns from `size` on hold numbers.
    fn class_of(&self, column: &usize) -> &'static str {
        let is_text = matches!(self.headings[*column], "groups" | "looks like" | "collective" | "type");
        if is_text { "" } else { "number" }
    }
}
