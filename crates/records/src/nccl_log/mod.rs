//! Reads `NCCL_DEBUG` logs: of one process or many, alone or among a job's other output.

mod line;
mod process;
mod setup;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use encoding_rs_io::DecodeReaderBytesBuilder;
use line::{Message, Text, messages, time_in};
use process::{Process, version_in};
pub use setup::{Fact, Plugin, Setup, Warning};

use crate::Record;

/// NCCL's lines have at most a few kilobytes, but a progress bar may go on for ever.
const MOST_LINE_BYTES: u64 = 1 << 20;

#[derive(Default)]
struct Log {
    /// By process number and host.
    processes: BTreeMap<u32, Vec<Process>>,
    /// What the file's lines say without naming a process.
    banners: BTreeSet<String>,
    time_outs: Setup,
    garbled: Vec<u64>,
}

/// A file without NCCL's messages has no records.
pub fn read(path: &Path, input: &mut dyn BufRead) -> Vec<Record> {
    let mut input = BufReader::new(DecodeReaderBytesBuilder::new().build(input));
    let (mut log, mut bytes, mut number) = (Log::default(), Vec::new(), 0);
    let is_cut_off = loop {
        bytes.clear();
        let outcome = input.by_ref().take(MOST_LINE_BYTES).read_until(b'\n', &mut bytes);
        // A folder may hold checkpoints too.
        if log.processes.is_empty() && bytes.contains(&0) {
            return Vec::new();
        }
        let before = log.garbled.len();
        for line in String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).split('\r') {
            number += 1;
            log.note(line, number);
        }
        if outcome.is_err() || !bytes.ends_with(b"\n") && (bytes.len() as u64) < MOST_LINE_BYTES {
            break outcome.is_err() || log.garbled.len() > before;
        }
    };
    log.into_records(path).into_iter().map(|record| Record { is_cut_off, ..record }).collect()
}

impl Log {
    fn note(&mut self, line: &str, number: u64) {
        if !line.as_bytes().windows(4).any(|four| four.eq_ignore_ascii_case(b"nccl")) {
            return;
        }
        let written = Vec::from_iter(without_colours(line).split_whitespace()).join(" ");
        let line = Text { written: &written, lower: &written.to_ascii_lowercase() };
        let warning = |text: Text, before: &str, is_own| Warning {
            line: number,
            time: time_in(before),
            text: text.written.into(),
            is_own,
            was_survived: false,
        };
        let messages = messages(line);
        for message in &messages {
            let process = self.process(message);
            if message.is_warning {
                process.setup.warn(warning(message.text, message.before, true));
                process.setup.note(message.text);
            } else if process.note(message).is_none() {
                self.garbled.push(number);
            }
        }
        if messages.is_empty() {
            if line.has("watchdog caught collective operation timeout") {
                let text = line.starting_at("[rank ").or(line.starting_at("watchdog caught")).unwrap_or(line);
                self.time_outs.warn(warning(text, line.written, false));
                self.time_outs.facts.insert(Fact::TimedOut);
            } else if line.has(": opcount ") {
                self.garbled.push(number);
            } else if line.has("+cuda") {
                self.banners.extend(version_in(line));
            }
        }
    }

    /// Containers may share a host name and a process id.
    fn process(&mut self, message @ &Message { host, pid, text, .. }: &Message) -> &mut Process {
        let (alike, label) = (self.processes.entry(pid).or_default(), message.label());
        let has_label =
            |process: &Process| process.label.as_deref().zip(label).is_none_or(|(own, label)| own == label);
        let latest = alike.iter().rposition(|it| it.host.as_deref() == Some(host) && has_label(it));
        let at = latest.filter(|&at| !alike[at].is_ended_by(text)).unwrap_or_else(|| {
            let mut process = Process::default();
            (process.host, process.setup.pid) = (Some(host.into()), Some(pid));
            process.label = label.map(String::from);
            alike.push(process);
            alike.len() - 1
        });
        &mut alike[at]
    }

    /// The first also carries what is known only of the file.
    fn into_records(self, path: &Path) -> Vec<Record> {
        let mut processes = Vec::from_iter(self.processes.into_values().flatten());
        processes.sort_by(|a, b| a.host.cmp(&b.host));
        if processes.is_empty() && !self.time_outs.warnings.is_empty() {
            processes.push(Process::default());
        }
        let (has_gaps, only_banner) =
            (!self.garbled.is_empty(), self.banners.first().filter(|_| self.banners.len() == 1));
        for process in processes.iter_mut().filter(|process| process.version.is_none()) {
            process.version = only_banner.cloned();
        }
        if let Some(Process { setup, .. }) = processes.first_mut() {
            setup.other_versions = if only_banner.is_some() { BTreeSet::new() } else { self.banners.clone() };
            setup.warnings.extend(self.time_outs.warnings);
            setup.facts.extend(self.time_outs.facts);
            setup.garbled = self.garbled;
        }
        processes.into_iter().flat_map(|process| process.into_records(path, has_gaps)).collect()
    }
}

/// A terminal's code starts with an escape, and ends with a letter.
fn without_colours(line: &str) -> String {
    let mut parts = line.split('\x1b');
    let first = parts.next().unwrap_or_default();
    let after_codes = parts.filter_map(|part| Some(part.split_once(|it: char| it.is_ascii_alphabetic())?.1));
    [first].into_iter().chain(after_codes).collect()
}
