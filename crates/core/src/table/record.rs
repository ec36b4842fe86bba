//! One row of a table, whose values are found by the names of their columns.

use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;

use csv::StringRecord;

use super::number::{DecimalMark, whole_number};
use super::split::MAX_FIELDS;
use crate::collective::size;
use crate::{Error, Result};

pub struct Record<'a> {
    pub(super) source: &'a TableSource<'a>,
    pub(super) columns: &'a Columns,
    pub(super) fields: &'a StringRecord,
}

/// Where a table is, and how it was saved.
pub(super) struct TableSource<'a> {
    pub path: &'a Path,
    /// The whole file, unless it is streamed.
    pub text: Option<&'a str>,
    pub header_offset: usize,
    pub separator: u8,
    pub decimal_mark: DecimalMark,
}

/// The names and positions of the columns, by the length of the name. Finding them is most of a row's cost.
#[derive(Default)]
pub(super) struct Columns([Vec<(String, usize)>; 16]);

/// A column's name, without what does not tell names apart.
pub(super) fn column_name(text: &str) -> String {
    text.trim().trim_matches('"').trim().to_lowercase().replace([' ', '-'], "_")
}

/// Old Macs end their lines with a carriage return alone.
pub(super) fn line_end(text: &str) -> char {
    if text.contains('\n') { '\n' } else { '\r' }
}

impl TableSource<'_> {
    /// The file and the line of a record that starts at `position`.
    pub fn place(&self, position: Option<&csv::Position>) -> String {
        let number = position.map_or(0, |position| match self.text {
            // `csv` counts from the end of the record before, and so misses empty lines and half of a CRLF.
            Some(text) => {
                let rest =
                    text[self.header_offset + position.byte() as usize..].trim_start_matches(['\r', '\n']);
                1 + text[..text.len() - rest.len()].matches(line_end(text)).count() as u64
            }
            None => position.line(),
        });
        format!("{}, line {number}", self.path.display())
    }
}

impl Columns {
    pub fn of(path: &Path, header: &StringRecord) -> Result<Self> {
        let mut columns = Self::default();
        let names = header.iter().map(column_name).enumerate().take(MAX_FIELDS);
        for (position, name) in names.filter(|(_, name)| !name.is_empty()) {
            if columns.position(&name).is_some() {
                return Err(Error::invalid(path.display(), format!("it has two columns `{name}`")));
            }
            columns.0[name.len() % columns.0.len()].push((name, position));
        }
        Ok(columns)
    }

    fn position(&self, column: &str) -> Option<usize> {
        let alike = &self.0[column.len() % self.0.len()];
        alike.iter().find(|(name, _)| name == column).map(|&(_, position)| position)
    }
}

impl Record<'_> {
    pub fn has_column(&self, column: &str) -> bool {
        self.columns.position(column).is_some()
    }

    /// In lower case and with underscores, in the header's order.
    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        let mut columns = Vec::from_iter(self.columns.0.iter().flatten());
        columns.sort_by_key(|(_, position)| position);
        columns.into_iter().map(|(name, _)| name.as_str())
    }

    /// The bytes in a column that must be there and filled, such as `1,024` or `1,5M`.
    pub fn size(&self, column: &str) -> Result<u64> {
        let text = self.text(column);
        let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
        let (number, mark) = (number.trim(), self.source.decimal_mark);
        let plain = if number.is_empty() {
            self.required::<String>(column)?.into()
        } else if !unit.is_empty() {
            mark.normalise(number).ok_or_else(|| self.ambiguous(column))? + unit
        } else {
            // Bytes are whole, which may settle what a mark is where no other number does.
            let number = mark.normalise(number).unwrap_or(number.into());
            let whole = whole_number(&number).map_err(|cause| self.fault(column, cause))?;
            if mark != DecimalMark::Unknown && whole != number {
                return Err(self.fault(column, format!("`{text}` is not a whole number")));
            }
            whole.into_owned().into()
        };
        size::parse(&plain).map_err(|cause| self.fault(column, cause))
    }

    /// The value in a column that must be there and filled.
    pub fn required<T: FromStr<Err: Display>>(&self, column: &str) -> Result<T> {
        self.optional(column)?.ok_or_else(|| match self.has_column(column) {
            true => self.fault(column, "it is empty"),
            false => Error::invalid(self.source.path.display(), format!("it has no column `{column}`")),
        })
    }

    /// `None` if the column is missing or empty.
    pub fn optional<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>> {
        self.unless(column, "")
    }

    /// `None` if the column is missing, is empty or holds the word `absent`.
    pub fn unless<T: FromStr<Err: Display>>(&self, column: &str, absent: &str) -> Result<Option<T>> {
        let text = self.text(column);
        let plain = self.source.decimal_mark.normalise(text).ok_or_else(|| self.ambiguous(column))?;
        if plain.is_empty() || plain.eq_ignore_ascii_case(absent) {
            return Ok(None);
        }
        plain.parse().map(Some).map_err(|cause| self.fault(column, format!("`{text}`: {cause}")))
    }

    pub fn fault(&self, column: &str, cause: impl Display) -> Error {
        Error::invalid(format!("{}, column `{column}`", self.source.place(self.fields.position())), cause)
    }

    fn text(&self, column: &str) -> &str {
        self.columns.position(column).and_then(|index| self.fields.get(index)).unwrap_or_default().trim()
    }

    fn ambiguous(&self, column: &str) -> Error {
        let cause = "may have a decimal mark or a thousands separator, and no other number shows which";
        self.fault(column, format!("`{}` {cause}", self.text(column)))
    }
}
