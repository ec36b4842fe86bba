//! The line that names the columns of a tuner file. NVIDIA's plugin needs it to be a comment, so it often is one.

use super::{COLUMNS, REQUIRED_COLUMNS, has_figures};
use crate::collective::names::fold;
use crate::{Error, Result, table};

/// What else people call each of `COLUMNS`.
const ALIASES: [&[&str]; COLUMNS.len()] = [
    &["coll", "colltype"],
    &["min", "minsize"],
    &["max", "maxsize"],
    &["algo"],
    &["proto"],
    &["nchannels", "numchannels"],
    &["nodes", "numnodes", "hosts"],
    &["ranks", "numranks", "gpus", "ngpus", "worldsize"],
    &["pipeops"],
    &["registered"],
];
/// A line that names fewer columns is a title or a remark.
const FEWEST_NAMES: usize = 5;

/// Where a header puts each of `COLUMNS`.
pub struct RuleColumns {
    positions: [Option<usize>; COLUMNS.len()],
    /// The most fields that a row may have.
    width: usize,
}

impl RuleColumns {
    /// `None` if the line is no header, and an error if it is one that leaves a column in doubt.
    pub fn of(line: &str) -> Option<Result<Self>> {
        let fields = table::fields(line);
        if has_figures(&fields) {
            return None;
        }
        // A spreadsheet quotes and pads the comment, and moves its `#` with the column.
        let uncommented = line.replace(['#', '"'], "");
        let uncommented = table::fields(uncommented.trim_end_matches([',', ';', ' ', '\t']));
        let by_spaces =
            Vec::from_iter(uncommented.iter().flat_map(|field| field.split_whitespace()).map(String::from));
        let is_list = |words: &Vec<String>| words.len() <= COLUMNS.len() && words.len() >= REQUIRED_COLUMNS;
        let by_spaces = Some(by_spaces).filter(|words| uncommented.len() == 1 && is_list(words));
        let readings = [by_spaces.unwrap_or_default(), uncommented, fields]
            .map(|fields| Vec::from_iter(fields.iter().map(|name| plain(name))));
        let named =
            |names: &Vec<String>| (0..COLUMNS.len()).filter_map(|column| position(names, column)).count();
        readings
            .into_iter()
            .max_by_key(named)
            .filter(|names| named(names) >= FEWEST_NAMES)
            .map(|names| Self::new(&names))
    }

    fn new(names: &[String]) -> Result<Self> {
        let named: [_; COLUMNS.len()] = std::array::from_fn(|column| position(names, column));
        let is_in_order = named.iter().enumerate().all(|(column, at)| at.is_none_or(|at| at == column));
        let refuse = |cause: &str, column: usize| {
            let columns = COLUMNS.join(",");
            Err(Error::Invalid(format!(
                "the header {cause} `{}`. The columns are {columns}",
                COLUMNS[column]
            )))
        };
        let mut positions = named;
        for (column, at) in positions.iter_mut().enumerate() {
            match *at {
                Some(at) if names[at + 1..].contains(&names[at]) => return refuse("repeats", column),
                Some(_) => {}
                None if column < REQUIRED_COLUMNS && (column < names.len() || !is_in_order) => {
                    return refuse("lacks", column);
                }
                // A header may stop short of the last columns, and the rows still have them.
                None => *at = (column >= names.len()).then_some(column),
            }
        }
        Ok(Self { positions, width: names.len().max(COLUMNS.len()) })
    }

    /// A row's fields in the order of `COLUMNS`.
    pub fn arrange<'a>(&self, written: &'a [String]) -> Result<Vec<&'a str>> {
        if written.len() > self.width {
            return Err(Error::Invalid(format!(
                "it has {} fields, more than the header names",
                written.len()
            )));
        }
        let mut fields =
            Vec::from(self.positions.map(|at| at.and_then(|at| written.get(at)).map_or("", String::as_str)));
        while fields.len() > REQUIRED_COLUMNS && fields.last() == Some(&"") {
            fields.pop();
        }
        fields[REQUIRED_COLUMNS..]
            .iter_mut()
            .filter(|field| field.is_empty())
            .for_each(|field| *field = "-1");
        Ok(fields)
    }
}

/// Without a lead-in such as `Format:`, and without the brackets that mark optional columns.
fn plain(name: &str) -> String {
    fold(name.rsplit(':').next().unwrap_or(name)).replace([' ', '[', ']'], "")
}

/// An exact name wins over one that only starts alike, such as `collective_type`.
fn position(names: &[String], column: usize) -> Option<usize> {
    let own = plain(COLUMNS[column]);
    let exact = names.iter().position(|name| *name == own);
    let alias = || names.iter().position(|name| ALIASES[column].contains(&name.as_str()));
    // A unit or a ratio, as in `max_bytes (KiB)` and `nRanksPerNode`, makes it another quantity.
    let means_the_same = |rest: &str| match own.ends_with("bytes") {
        true => ["(bytes)", "(b)", "(inclusive)"].contains(&rest),
        false => !rest.trim_start_matches('(').starts_with("per") && !rest.starts_with('/'),
    };
    let alike = || names.iter().position(|name| name.strip_prefix(&own).is_some_and(means_the_same));
    exact.or_else(alike).or_else(alias)
}
