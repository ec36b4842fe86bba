//! Standard output, standard error and output files. Names from users' files pass through here as plain text.

use std::borrow::Cow;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use collbench_core::{Error, Result};
use collbench_run::{Run, redact_text};

/// A longer line of a message quotes something that was never meant as input, and loses its middle.
const MAX_LINE_CHARS: usize = 4000;

/// Whether `--json` asks this process for a document, and none has been printed.
static OWES_DOCUMENT: AtomicBool = AtomicBool::new(false);

/// From now on, an error is printed as a JSON document too, unless a result comes first.
pub fn owe_document() {
    OWES_DOCUMENT.store(true, Ordering::Relaxed);
}

/// Writes the error that ends the process to standard error, and as the JSON document if that is still owed.
pub fn tell_error(error: &Error) {
    tell(format_args!("error: {error}"));
    print_error(error);
}

fn print_error(error: &Error) {
    let kind = match error {
        Error::Invalid(_) => "invalid",
        Error::Unsupported(_) => "unsupported",
        Error::Timeout(_) => "timeout",
        Error::Failed(_) => "failed",
    };
    if OWES_DOCUMENT.swap(false, Ordering::Relaxed) {
        // Standard error has the message, and the exit code stays that of the first error.
        let _ = print_json(&serde_json::json!({ "error": fit_to_tell(&error.to_string()), "kind": kind }));
    }
}

/// Writes a message to standard error.
pub fn tell(message: impl Display) {
    // In one write, so that the lines of a job's processes do not mix. With standard error gone, there is nobody to tell.
    let _ = std::io::stderr().write_all(format!("{}\n", fit_to_tell(&message.to_string())).as_bytes());
}

/// Writes a result to standard output. A reader that has seen enough, such as `head`, is no error.
pub fn print(result: impl Display) -> Result<()> {
    OWES_DOCUMENT.store(false, Ordering::Relaxed);
    match writeln!(io::stdout(), "{}", without_controls(&result.to_string())) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::failed("standard output", error))
        }
        _ => Ok(()),
    }
}

pub fn print_json(result: &impl serde::Serialize) -> Result<()> {
    print(serde_json::to_string_pretty(result).map_err(|cause| Error::failed("encoding JSON", cause))?)
}

/// Lines whose fields are aligned on the right.
pub fn columns<Line: AsRef<[String]>>(lines: &[Line]) -> String {
    let width =
        |column: usize| lines.iter().map(|line| line.as_ref()[column].chars().count()).max().unwrap_or(0);
    let widths = Vec::from_iter((0..lines.first().map_or(0, |line| line.as_ref().len())).map(width));
    let pad = |(field, width): (&String, &usize)| format!("  {field:>width$}");
    let line = |line: &Line| {
        String::from_iter(line.as_ref().iter().zip(&widths).map(pad)).trim_end().to_owned() + "\n"
    };
    lines.iter().map(line).collect()
}

/// Prints clap's help or refusal, which quotes the argument that it did not expect.
pub fn tell_usage(usage: &clap::Error) {
    let text = usage.to_string();
    if fit_to_tell(&text) == text {
        _ = usage.print()
    } else {
        tell(text.trim_end())
    }
    if usage.use_stderr() {
        print_error(&Error::Invalid(text.trim_start_matches("error: ").trim_end().into()));
    }
}

/// Refuses an output file that would destroy measurements.
pub fn spare_runs(path: &Path) -> Result<()> {
    match Run::is_data_file(path) {
        true => Err(Error::invalid(path.display(), "it is a part of the run in that folder")),
        false => Ok(()),
    }
}

fn fit_to_tell(message: &str) -> String {
    without_controls(&redact_text(message)).split_inclusive('\n').map(shorten).collect()
}

fn shorten(line: &str) -> Cow<'_, str> {
    let offsets = || line.char_indices().map(|(offset, _)| offset);
    match offsets().nth(MAX_LINE_CHARS / 2).zip(offsets().nth_back(MAX_LINE_CHARS / 2)) {
        Some((head, tail)) if head < tail => format!("{} … {}", &line[..head], &line[tail..]).into(),
        _ => line.into(),
    }
}

/// A terminal would obey them.
fn without_controls(text: &str) -> Cow<'_, str> {
    let is_obeyed = |each: char| each.is_control() && !matches!(each, '\n' | '\t');
    if text.contains(is_obeyed) { text.replace(is_obeyed, "\u{fffd}").into() } else { text.into() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_holds_no_password_no_escape_and_no_endless_line() {
        assert_eq!(
            fit_to_tell("`http://me:secret@a/?k=secret` or 'https://b/#secret':\n\x1b[2Jok"),
            "`http://***@a/?***` or 'https://b/#***':\n\u{fffd}[2Jok"
        );
        let long = fit_to_tell(&format!("file: {}: cause", "é".repeat(1 << 16)));
        assert!(long.starts_with("file: é") && long.ends_with("é: cause") && long.chars().count() < 4010);
    }
}
