//! CSV files whose columns are found by name.

use std::fmt::Display;
use std::fs::File;
use std::path::Path;
use std::str::FromStr;

use csv::StringRecord;

use crate::error::{Error, Result};

/// One line of a CSV file.
pub struct Line<'a> {
    path: &'a Path,
    header: &'a StringRecord,
    fields: &'a StringRecord,
}

/// Hands each line after the header to `visit`, holding one line at a time.
pub fn read(path: &Path, mut visit: impl FnMut(&Line) -> Result<()>) -> Result<()> {
    let file = File::open(path).map_err(|cause| Error::invalid(path.display(), cause))?;
    let malformed = |cause| Error::invalid(path.display(), cause);
    let mut reader = csv::Reader::from_reader(file);
    let header = reader.headers().map_err(malformed)?.clone();
    let mut fields = StringRecord::new();
    while reader.read_record(&mut fields).map_err(malformed)? {
        visit(&Line { path, header: &header, fields: &fields })?;
    }
    Ok(())
}

/// One line of CSV text, added to `out`.
pub fn write_line(out: &mut Vec<u8>, fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(fields).map_err(|cause| Error::failed("encoding a CSV line", cause))?;
    writer.flush().map_err(|cause| Error::failed("encoding a CSV line", cause))
}

impl Line<'_> {
    fn text(&self, column: &str) -> Option<&str> {
        self.fields.get(self.header.iter().position(|name| name == column)?)
    }

    /// The value in a column that must be there and filled.
    pub fn required<T: FromStr<Err: Display>>(&self, column: &str) -> Result<T> {
        if self.text(column).is_none() {
            return Err(Error::invalid(self.path.display(), format!("it has no column `{column}`")));
        }
        self.optional(column)?.ok_or_else(|| self.fault(column, "it is empty"))
    }

    /// `None` if the column is missing or empty.
    pub fn optional<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>> {
        self.unless(column, "")
    }

    /// `None` if the column is missing, is empty or holds the word `absent`.
    pub fn unless<T: FromStr<Err: Display>>(&self, column: &str, absent: &str) -> Result<Option<T>> {
        self.text(column)
            .filter(|text| !text.is_empty() && *text != absent)
            .map(|text| text.parse().map_err(|cause| self.fault(column, format!("`{text}`: {cause}"))))
            .transpose()
    }

    pub fn fault(&self, column: &str, cause: impl Display) -> Error {
        let line = self.fields.position().map_or(0, csv::Position::line);
        Error::invalid(format!("{}, line {line}, column `{column}`", self.path.display()), cause)
    }
}
