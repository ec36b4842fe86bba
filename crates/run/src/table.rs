//! CSV files whose columns are found by name.

use std::fmt::Display;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Take};
use std::path::Path;
use std::str::FromStr;

use collbench_core::collective::size;
use collbench_core::settings::sheet;
use collbench_core::{Error, Result};
use collbench_files::read_data;
use csv::StringRecord;

use super::dialect::{self, DecimalMark, MAX_COLUMNS, MAX_ROW_BYTES, Start};

/// Such rows are kept in memory.
const MAX_SAVED_ROWS: usize = 1_000_000;

/// One line of a CSV file.
pub struct Line<'a> {
    table: &'a Table<'a>,
    fields: &'a StringRecord,
}

struct Table<'a> {
    path: &'a Path,
    /// The names and positions of the columns, by the length of the name. Finding them is most of a row's cost.
    columns: [Vec<(String, usize)>; 16],
    width: usize,
    lines_above: u64,
    decimal_mark: DecimalMark,
}

/// Hands each line of one of a run's tables to `visit`. It holds one line at a time, unless another
/// program has saved the file.
pub fn read(path: &Path, mut visit: impl FnMut(&Line) -> Result<()>) -> Result<()> {
    let unreadable = |cause| Error::invalid(path.display(), cause);
    let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
    let start = file.fill_buf().map_err(unreadable)?;
    if !start.is_empty() && !start.starts_with(b"cell,") {
        return read_saved(path, &read_data(path)?, &["cell"], visit);
    }
    let reader = csv::ReaderBuilder::new().flexible(true).from_reader(file.take(MAX_ROW_BYTES as u64));
    Table::new(path, 0).visit(reader, |line| match line.fields.len() == line.table.width {
        true => visit(line),
        false => Err(line.wrong_width()),
    })
}

/// Whether the text has a header with most of `columns`.
pub fn has_header(text: &str, columns: &[&str]) -> bool {
    dialect::find_header(text, columns).is_some()
}

/// A table's last line, where it has no line end.
pub struct UnendedLine {
    pub number: usize,
    pub offset: usize,
    /// `None` if the line stops before the last column.
    pub end: Option<LastField>,
}

pub struct LastField {
    pub column: String,
    pub value: String,
    /// The length of the same field on the line above.
    pub length_above: usize,
}

/// The header is found as in `read_saved`.
pub fn unended_line(text: &str, columns: &[&str]) -> Option<UnendedLine> {
    let start = dialect::find_header(text, columns)?;
    let offset = text.rfind(['\n', '\r']).filter(|&end| end > start.offset)? + 1;
    let fields = |text: &str| {
        let mut format = csv::ReaderBuilder::new();
        format.delimiter(start.separator).from_reader(text.as_bytes()).headers().ok().cloned()
    };
    let header = fields(&text[start.offset..])?;
    let line = fields(&text[offset..]).filter(|line| line.iter().any(|field| !field.trim().is_empty()))?;
    let last = header.len().checked_sub(1)?;
    let above = fields(text[..offset].trim_end().rsplit(['\n', '\r']).next()?)?;
    let end = line.get(last).map(|value| LastField {
        column: dialect::column_name(&header[last]),
        value: value.trim().to_owned(),
        length_above: above.get(last).map_or(0, |field| field.trim().len()),
    });
    let number = text.matches(if text.contains('\n') { '\n' } else { '\r' }).count() + 1;
    Some(UnendedLine { number, offset, end })
}

/// Like `read`, for the text of a file that a person or a spreadsheet may have saved: with any separator,
/// decimal mark and letter case, title lines and empty rows. The header is the first line with most of `columns`.
pub fn read_saved(
    path: &Path,
    text: &str,
    columns: &[&str],
    mut visit: impl FnMut(&Line) -> Result<()>,
) -> Result<()> {
    let Start { separator, offset, lines_above } = dialect::find_header(text, columns).ok_or_else(|| {
        Error::invalid(path.display(), format!("it has no header with the columns {}", columns.join(", ")))
    })?;
    let text = &text[offset..];
    // Before any row takes memory.
    let mut rows = text.split(['\n', '\r']).filter(|line| line.contains(char::is_alphanumeric)).skip(1);
    if rows.nth(MAX_SAVED_ROWS).is_some() {
        return Err(Error::invalid(path.display(), format!("it has more than {MAX_SAVED_ROWS} rows")));
    }
    let reader = || {
        let text = text.as_bytes().take(MAX_ROW_BYTES as u64);
        csv::ReaderBuilder::new().delimiter(separator).flexible(true).from_reader(text)
    };
    let mut table = Table::new(path, lines_above);
    // Between commas, a number can hold a comma only in quotes.
    let mut quoted = text.split('"').skip(1).step_by(2);
    if separator != b',' || quoted.any(|field| field.contains(',') && dialect::is_number(field.trim())) {
        table.decimal_mark = table.find_decimal_mark(reader())?;
    }
    let last_line = (!text.ends_with(['\n', '\r'])).then(|| lines_above + text.lines().count() as u64);
    table.visit(reader(), |line| {
        // Spreadsheets leave out empty fields at a row's end, but a file cut short may end inside a number.
        let (fields, columns) = (line.fields.len(), line.table.width);
        let is_cut = fields < columns && Some(line.number()) == last_line;
        if is_cut || line.fields.iter().skip(columns).any(|extra| !extra.trim().is_empty()) {
            return Err(line.wrong_width());
        }
        visit(line)
    })
}

/// One line of CSV text, added to `out`.
pub fn write_line(out: &mut Vec<u8>, fields: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    writer.write_record(fields).map_err(|cause| Error::failed("encoding a CSV line", cause))?;
    writer.flush().map_err(|cause| Error::failed("encoding a CSV line", cause))
}

impl<'a> Table<'a> {
    fn new(path: &'a Path, lines_above: u64) -> Self {
        Self { path, columns: Default::default(), width: 0, lines_above, decimal_mark: DecimalMark::Point }
    }

    fn position(&self, column: &str) -> Option<usize> {
        let alike = &self.columns[column.len() % self.columns.len()];
        alike.iter().find(|(name, _)| name == column).map(|&(_, position)| position)
    }

    fn visit(
        mut self,
        mut reader: csv::Reader<Take<impl Read>>,
        mut visit: impl FnMut(&Line) -> Result<()>,
    ) -> Result<()> {
        let malformed = |cause| Error::invalid(self.path.display(), cause);
        let header = reader.headers().map_err(malformed)?.clone();
        self.width = header.len();
        for (position, name) in header.iter().map(dialect::column_name).enumerate().take(MAX_COLUMNS) {
            if !name.is_empty() && self.position(&name).is_some() {
                return Err(Error::invalid(self.path.display(), format!("it has two columns `{name}`")));
            }
            self.columns[name.len() % self.columns.len()].push((name, position));
        }
        let mut fields = StringRecord::new();
        while self.read_row(&mut reader, &mut fields)? {
            // Files that were joined repeat their header.
            if fields != header && fields.iter().any(|field| !field.trim().is_empty()) {
                visit(&Line { table: &self, fields: &fields })?;
            }
        }
        Ok(())
    }

    /// Says whether there was one.
    fn read_row(&self, reader: &mut csv::Reader<Take<impl Read>>, fields: &mut StringRecord) -> Result<bool> {
        reader.get_mut().set_limit(MAX_ROW_BYTES as u64);
        let read = reader.read_record(fields);
        if reader.get_ref().limit() == 0 {
            let cause =
                format!("the row is longer than {}. A quote may be open", size::format(MAX_ROW_BYTES as u64));
            return Err(Error::invalid(Line { table: self, fields }.place(), cause));
        }
        read.map_err(|cause| Error::invalid(self.path.display(), cause))
    }

    /// A spreadsheet that opens a file with the other mark reads 11.704 as 11704, so a mixture is refused.
    fn find_decimal_mark(&self, mut reader: csv::Reader<Take<impl Read>>) -> Result<DecimalMark> {
        let mut first: Option<(DecimalMark, String)> = None;
        let mut fields = StringRecord::new();
        while self.read_row(&mut reader, &mut fields)? {
            for field in fields.iter().map(str::trim) {
                let Some(mark) = DecimalMark::shown_by(field) else { continue };
                let (first_mark, example) = first.get_or_insert_with(|| (mark, field.to_owned()));
                if mark != *first_mark {
                    let cause = format!(
                        "`{field}` and `{example}` differ in their decimal mark. Use the original file"
                    );
                    return Err(Error::invalid(Line { table: self, fields: &fields }.place(), cause));
                }
            }
        }
        Ok(first.map_or(DecimalMark::Unknown, |(mark, _)| mark))
    }
}

impl Line<'_> {
    pub fn has_column(&self, column: &str) -> bool {
        self.table.position(column).is_some()
    }

    /// As `dialect::column_name` spells them, in the header's order.
    pub fn column_names(&self) -> impl Iterator<Item = &str> {
        let mut columns = Vec::from_iter(self.table.columns.iter().flatten());
        columns.sort_by_key(|(_, position)| position);
        columns.into_iter().map(|(name, _)| name.as_str()).filter(|name| !name.is_empty())
    }

    /// The bytes in a column that must be there and filled, such as `1,024` or `1,5M`.
    pub fn size(&self, column: &str) -> Result<u64> {
        let text = self.text(column);
        let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
        let (number, mark) = (number.trim(), self.table.decimal_mark);
        let plain = if number.is_empty() {
            self.required::<String>(column)?.into()
        } else if !unit.is_empty() {
            mark.normalise(number).ok_or_else(|| self.ambiguous(column))? + unit
        } else {
            // Bytes are whole, which may settle what a mark is where no other number does.
            let number = mark.normalise(number).unwrap_or(number.into());
            let whole = sheet::whole_number(&number).map_err(|cause| self.fault(column, cause))?;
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
            false => Error::invalid(self.table.path.display(), format!("it has no column `{column}`")),
        })
    }

    /// `None` if the column is missing or empty.
    pub fn optional<T: FromStr<Err: Display>>(&self, column: &str) -> Result<Option<T>> {
        self.unless(column, "")
    }

    /// `None` if the column is missing, is empty or holds the word `absent`.
    pub fn unless<T: FromStr<Err: Display>>(&self, column: &str, absent: &str) -> Result<Option<T>> {
        let text = self.text(column);
        let plain = self.table.decimal_mark.normalise(text).ok_or_else(|| self.ambiguous(column))?;
        if plain.is_empty() || plain.eq_ignore_ascii_case(absent) {
            return Ok(None);
        }
        plain.parse().map(Some).map_err(|cause| self.fault(column, format!("`{text}`: {cause}")))
    }

    pub fn fault(&self, column: &str, cause: impl Display) -> Error {
        Error::invalid(format!("{}, column `{column}`", self.place()), cause)
    }

    fn text(&self, column: &str) -> &str {
        self.table.position(column).and_then(|index| self.fields.get(index)).unwrap_or_default().trim()
    }

    fn ambiguous(&self, column: &str) -> Error {
        let cause = "may have a decimal mark or a thousands separator, and no other number shows which";
        self.fault(column, format!("`{}` {cause}", self.text(column)))
    }

    fn wrong_width(&self) -> Error {
        let (fields, columns) = (self.fields.len(), self.table.width);
        Error::invalid(self.place(), format!("it has {fields} fields, and the header has {columns}"))
    }

    fn number(&self) -> u64 {
        self.table.lines_above + self.fields.position().map_or(0, csv::Position::line)
    }

    fn place(&self) -> String {
        format!("{}, line {}", self.table.path.display(), self.number())
    }
}
