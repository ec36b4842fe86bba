//! Tuner rules, and the CSV that NVIDIA's example tuner plugin reads them from.

mod header;

use std::fmt::{self, Write};

use header::RuleColumns;
use serde::{Deserialize, Serialize};

use crate::collective::{Algorithm, Collective, MAX_CHANNELS, Protocol};
use crate::{Error, Result, table};

const COLUMNS: [&str; 10] = [
    "collective",
    "min_bytes",
    "max_bytes",
    "algorithm",
    "protocol",
    "channels",
    "nNodes",
    "nRanks",
    "numPipeOps",
    "regBuff",
];
const REQUIRED_COLUMNS: usize = 8;
/// Starts a row that NCCL cannot run. NVIDIA's plugin takes it for a comment.
pub const NATIVE_PREFIX: &str = "#native ";
/// Ends the rules. The rows below it only keep NVIDIA's plugin from running other calls on one channel.
pub const FALLBACK_LINE: &str = "#fallback";

/// One row. The first that matches a call, and that can run, decides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rule {
    pub collective: Collective,
    /// Inclusive bounds on the larger buffer.
    pub min_bytes: u64,
    pub max_bytes: u64,
    pub algorithm: Algorithm,
    pub protocol: Protocol,
    /// `None` leaves the count to the engine.
    pub channels: Option<u32>,
    /// From here on, `None` matches anything.
    pub nodes: Option<u32>,
    pub ranks: Option<u32>,
    /// The calls in a group.
    pub calls: Option<u32>,
    /// Whether peers may address the buffers.
    pub registered: Option<bool>,
}

/// The rules of one file.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RuleFile {
    pub name: String,
    pub rules: Vec<Rule>,
    /// The line of each rule.
    pub lines: Vec<u32>,
    /// Where NVIDIA's plugin would silently do something else than the file seems to say.
    pub warnings: Vec<String>,
}

/// `name` is the file's, for messages.
pub fn parse(name: &str, text: &str) -> Result<RuleFile> {
    let mut file = RuleFile { name: name.into(), ..RuleFile::default() };
    let (mut misspelt, mut on_one_channel, mut title) = (None, None, None);
    let mut top = table::lines(text).take(table::MAX_TITLE_LINES);
    let has_header = top.any(|(line, _)| RuleColumns::of(line).is_some());
    let mut header = None;
    for (line, number) in table::lines(text) {
        if line.trim_end_matches([',', ';', ' ', '\t']) == FALLBACK_LINE {
            break;
        }
        let refuse = |cause| Error::invalid(format!("{name}:{number}"), cause);
        let row = line.strip_prefix(NATIVE_PREFIX).unwrap_or(line);
        if let Some(found) = RuleColumns::of(row) {
            header = Some(found.map_err(refuse)?);
            continue;
        }
        let written = table::fields(row);
        let Some(first) = written.first() else { continue };
        let may_be_rule = first.parse::<Collective>().is_ok() || has_figures(&written);
        let fields = match &header {
            None if has_header && !may_be_rule => continue,
            _ if file.rules.is_empty() && is_title(&written) => {
                title.get_or_insert(number);
                continue;
            }
            Some(header) => header.arrange(&written).map_err(refuse)?,
            None => written.iter().map(String::as_str).collect(),
        };
        let plain: Vec<_> =
            fields.iter().copied().map(table::whole_number).collect::<Result<_>>().map_err(refuse)?;
        let fields = Vec::from_iter(plain.iter().map(AsRef::as_ref));
        let rule = Rule::from_fields(&fields).map_err(refuse)?;
        let algorithm = rule.algorithm.name_in_rules();
        let names = [(0, rule.collective.name()), (3, &algorithm), (4, rule.protocol.name())];
        if line.contains([';', '"']) && !line.contains('#')
            || !line.contains(',')
            || fields != written
            || names.iter().any(|&(column, name)| fields[column] != name)
        {
            misspelt.get_or_insert(number);
        }
        if fields[5] == "-1" {
            on_one_channel.get_or_insert(number);
        }
        file.rules.push(rule);
        file.lines.push(number);
    }
    if let Some(number) = title.filter(|_| file.rules.is_empty()) {
        return Err(Error::invalid(format!("{name}:{number}"), "this is no rule, and none follows it"));
    }
    let warnings = [
        (
            misspelt,
            "would misread this row: it needs plain commas and digits, and its own lower-case names and order of columns",
        ),
        (on_one_channel, "runs -1 channels as 1; write 0 for the engine's own choice, as it is taken here"),
    ];
    let warn =
        |(line, text): (Option<u32>, _)| Some(format!("{name}:{}: NVIDIA's example plugin {text}", line?));
    file.warnings = warnings.into_iter().filter_map(warn).collect();
    Ok(file)
}

/// Whether a line's fields are too few to be a rule gone wrong, and neither start nor read like one.
fn is_title(fields: &[String]) -> bool {
    let first_word = fields[0].split_whitespace().next().unwrap_or_default();
    fields.len() <= 2 && first_word.parse::<Collective>().is_err() && !has_figures(fields)
}

/// Whether a line holds four of a rule's five numbers, whatever sets them apart.
fn has_figures(fields: &[String]) -> bool {
    let words = fields.iter().flat_map(|field| field.split([',', ';', ' ', '\t']));
    words.filter(|word| word.parse::<i128>().is_ok()).count() >= 4
}

/// The rules as a file, under a comment that names the columns.
pub fn write(rules: &[Rule]) -> String {
    let mut text = format!("# {}\n", COLUMNS.join(","));
    rules.iter().for_each(|rule| _ = writeln!(text, "{rule}"));
    text
}

impl Rule {
    /// Whether NCCL has the algorithm, and asks a tuner about the collective.
    pub fn suits_nccl(&self) -> bool {
        self.algorithm.is_in_nccl() && super::is_tunable(self.collective)
    }

    fn from_fields(fields: &[&str]) -> Result<Self> {
        if !(REQUIRED_COLUMNS..=COLUMNS.len()).contains(&fields.len()) {
            let (required, optional) = COLUMNS.split_at(REQUIRED_COLUMNS);
            let columns = format!("{}[,{}]", required.join(","), optional.join(","));
            return Err(Error::Invalid(format!("it has {} fields, and a rule is {columns}", fields.len())));
        }
        let bad = |column: usize, what: &str| {
            Error::invalid(COLUMNS[column], format!("{:.40?} is not {what}", fields[column]))
        };
        let bytes = |column: usize| match fields[column] {
            "-1" if column == 2 => Ok(u64::MAX),
            text => text.parse().map_err(|_| bad(column, "a number of bytes in plain digits")),
        };
        let or_any = |column: usize, least: u32, most: u32| match fields.get(column) {
            None | Some(&"-1") => Ok(None),
            Some(text) => {
                let number = text.parse().ok().filter(|number| (least..=most).contains(number));
                number.map(Some).ok_or_else(|| bad(column, &format!("-1 or a number from {least} to {most}")))
            }
        };
        let rule = Self {
            collective: fields[0].parse()?,
            min_bytes: bytes(1)?,
            max_bytes: bytes(2)?,
            algorithm: fields[3].parse()?,
            protocol: fields[4].parse()?,
            channels: or_any(5, 0, MAX_CHANNELS)?.filter(|&channels| channels > 0),
            nodes: or_any(6, 1, i32::MAX as u32)?,
            ranks: or_any(7, 1, i32::MAX as u32)?,
            calls: or_any(8, 1, i32::MAX as u32)?,
            registered: or_any(9, 0, 1)?.map(|flag| flag == 1),
        };
        if rule.min_bytes > rule.max_bytes {
            return Err(Error::Invalid("min_bytes is above max_bytes, so the rule matches nothing".into()));
        }
        Ok(rule)
    }
}

impl fmt::Display for Rule {
    /// The row, with all ten columns.
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { collective, min_bytes, max_bytes, protocol, .. } = self;
        let (algorithm, channels) = (self.algorithm.name_in_rules(), self.channels.unwrap_or(0));
        write!(formatter, "{collective},{min_bytes},{max_bytes},{algorithm},{protocol},{channels}")?;
        [self.nodes, self.ranks, self.calls, self.registered.map(u32::from)]
            .into_iter()
            .try_for_each(|value| write!(formatter, ",{}", value.map_or(-1, i64::from)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str =
        "# site\nallreduce,0,65536,collnet_direct,ll,4,2,16\n\nalltoall, 1 ,-1,direct,simple,0,-1,-1,1,0\n";

    #[test]
    fn rules_are_read_and_written_back() {
        let file = parse("t.conf", TEXT).unwrap();
        let written = write(&file.rules);
        let rows = [
            "allreduce,0,65536,collnet_direct,ll,4,2,16,-1,-1",
            "alltoall,1,18446744073709551615,direct,simple,0,-1,-1,1,0",
        ];
        assert_eq!(Vec::from_iter(written.lines().skip(1)), rows);
        assert_eq!(parse("t.conf", &written).unwrap().rules, file.rules);
        assert_eq!((file.lines, file.warnings.len()), (vec![2, 4], 0));
        assert_eq!([0, 1].map(|rule| file.rules[rule].suits_nccl()), [true, false]);
        assert_eq!(file.rules[0].algorithm, Algorithm::CollNetDirect);
        assert_eq!(Algorithm::NvlsTree.name_in_rules(), "nvls_tree");
    }

    #[test]
    fn a_spreadsheets_file_is_read_with_warnings() {
        let header = "Collective_Type;min_bytes;max_bytes;algorithm;protocol;channels;nNodes;nRanks;;\r\n";
        let file = parse("t.csv", &format!("{header};;;\r\n\"AllReduce\";0;8;Ring;LL;-1;1;4;;\r\n")).unwrap();
        assert_eq!(file.rules[0].to_string(), "allreduce,0,8,ring,ll,0,1,4,-1,-1");
        assert!(file.warnings[0].starts_with("t.csv:3: NVIDIA's example plugin would misread"));
        assert!(file.warnings[1].contains("runs -1 channels as 1"));
    }

    #[test]
    fn a_header_may_reorder_the_columns_below_a_title() {
        let header = "sep=;\nRules for H100\nnote;nRanks;nNodes;Collective;Min Bytes;Max Bytes;algorithm;protocol;channels";
        let file = parse("t.csv", &format!("{header}\nnew;16;2;allreduce;0,0;65.536;ring;ll;4")).unwrap();
        assert_eq!(file.rules[0].to_string(), "allreduce,0,65536,ring,ll,4,2,16,-1,-1");
        assert!(file.warnings[0].starts_with("t.csv:4: NVIDIA's example plugin would misread"));
    }

    #[test]
    fn a_header_in_a_comment_orders_the_columns_too() {
        let names = "collective,min_bytes,max_bytes,algorithm,protocol,nRanks,nNodes,channels";
        for header in [
            format!("# {names}"),
            format!("#{names}[,numPipeOps[,regBuff]]"),
            format!("## Format: {}", names.replace("collective", "collective_type")),
            format!("\"# {names}\";;;"),
            format!("# {}", names.replace(',', " ")),
            format!("# {}\n# by algorithm, protocol, channels", names.replace(',', ", ")),
            format!("# {}\n# {names}", COLUMNS.join(",")),
            names.replace("protocol", "# protocol"),
            "# coll,min,max,algo,proto,ranks,nodes,nChannels".into(),
        ] {
            let file = parse("t.conf", &format!("{header}\nallreduce,0,8,ring,ll,16,2,4 # {names}")).unwrap();
            assert_eq!(
                write(&file.rules).lines().last(),
                Some("allreduce,0,8,ring,ll,4,2,16,-1,-1"),
                "{header}"
            );
            assert!(file.warnings[0].contains("would misread"), "{header}");
        }
        let file = parse("t.conf", &format!("# {names},regBuff\nallreduce,0,8,ring,ll,16,2,4,1")).unwrap();
        assert_eq!(file.rules[0].to_string(), "allreduce,0,8,ring,ll,4,2,16,-1,1");
    }

    #[test]
    fn a_header_that_leaves_a_column_in_doubt_is_refused() {
        let read = |end: &str, more: &str| {
            let text = format!(
                "# collective,min_bytes,max_bytes,algorithm,protocol,{end}\nallreduce,0,8,ring,ll,4,2,16{more}"
            );
            parse("t.conf", &text).map(|file| file.rules[0].to_string()).map_err(|error| error.to_string())
        };
        assert_eq!(read("channels,hosts,nRanks", "").unwrap(), "allreduce,0,8,ring,ll,4,2,16,-1,-1");
        assert_eq!(read("channels,gpus,hosts", "").unwrap(), "allreduce,0,8,ring,ll,4,16,2,-1,-1");
        for sizes in ["min_KiB,max_KiB", "min_bytes (KiB),max_bytes (KiB)"] {
            let header = format!("# collective,{sizes},algorithm,protocol,channels,nNodes,nRanks");
            let error = parse("t.conf", &format!("{header}\nallreduce,0,8,ring,ll,4,2,16")).unwrap_err();
            assert!(error.to_string().contains("lacks `min_bytes`"), "{error}");
        }
        for (end, more, cause) in [
            ("channels,nNodes,ranks_per_node", "", "t.conf:1: the header lacks `nRanks`"),
            ("channels,nNodes,nRanksPerNode", "", "t.conf:1: the header lacks `nRanks`"),
            ("channels,racks,nRanks", "", "t.conf:1: the header lacks `nNodes`"),
            ("channels,nRanks,racks", "", "t.conf:1: the header lacks `nNodes`"),
            ("channels,nRanks,numPipeOps", "", "t.conf:1: the header lacks `nNodes`"),
            ("channels,nNodes,nRanks,channels", ",1", "t.conf:1: the header repeats `channels`"),
            ("channels,nNodes,nRanks", ",1,1,1", "t.conf:2: it has 11 fields"),
        ] {
            assert!(read(end, more).unwrap_err().starts_with(cause), "{end}");
        }
    }

    #[test]
    fn a_title_needs_no_header_but_is_not_a_file_by_itself() {
        let file = parse("t.csv", "sep=,\nRules for H100,,,\nallreduce,0,8,ring,ll,4,2,16").unwrap();
        assert_eq!(file.lines, [3]);
        assert!(
            parse("nccl.conf", "NCCL_ALGO=Ring").unwrap_err().to_string().contains(":1: this is no rule")
        );
    }

    #[test]
    fn a_first_rule_is_never_taken_for_a_title() {
        let rule = "allreduce,9,16,ring,ll,4,2,16";
        for rest in [rule.to_owned(), format!("{}\n{rule}", COLUMNS.join(","))] {
            let read = |first: &str| parse("t.conf", &format!("{first}\n{rest}"));
            assert_eq!(read("allreduce,0,8,tree,ll,2,-1,4\t# small").unwrap().rules.len(), 2);
            assert_eq!(read("Rules for 8 GPUs, 2026-01-02 10:31").unwrap().rules.len(), 1);
            for damaged in [
                "allreduce,0,8,tree,ll,2,-1,4;",
                "allreduce,0,8,tree\tll,2,-1,4",
                "alreduce 0 8 tree ll 2 -1 4",
            ] {
                assert!(read(damaged).unwrap_err().to_string().starts_with("t.conf:1: "), "{damaged}");
            }
        }
    }

    #[test]
    fn a_bad_row_is_refused_with_its_line() {
        for (row, cause) in [
            ("allreduce,0,8,rign,ll,0,1,4", "Did you mean `ring`?"),
            ("allreduce,0,1M,ring,ll,0,1,4", "max_bytes: \"1M\" is not a number of bytes"),
            ("allreduce,9,8,ring,ll,0,1,4", "min_bytes is above max_bytes"),
            ("allreduce,0,8,ring,ll,112,1,4", "from 0 to 64"),
            ("allreduce,0,8,ring,ll,0,,4", "nNodes: \"\""),
            ("allreduce,0,8,ring,ll,0", "it has 6 fields"),
            ("allreduce;0;64.000;ring;ll;0;1;4", "`64.000` may have a decimal mark or a thousands separator"),
        ] {
            let message = parse("t.conf", &format!("#\n{row}")).unwrap_err().to_string();
            assert!(message.starts_with("t.conf:2: ") && message.contains(cause), "{message}");
        }
    }
}
