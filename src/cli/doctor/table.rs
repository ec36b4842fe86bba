//! A diagnosis as text: a column for each kind of node, and the lines in which they differ first.

use std::collections::BTreeMap;
use std::fmt::Write;

use collbench_core::collective::distinct;
use collbench_core::collective::names::counted;

use super::{Diagnosis, NodeGroup};

/// More kinds than this go into further tables.
const COLUMNS: usize = 4;
/// A heading or a field names this many hosts or values at most.
const NAMED: usize = 3;

pub fn show(diagnosis: &Diagnosis) -> String {
    let Diagnosis { launcher, processes, met, groups, differences } = diagnosis;
    let nodes: usize = groups.iter().map(|group| group.hosts.len()).sum();
    let mut text = match launcher {
        Some(launcher) => {
            let nodes = counted(nodes, "node");
            format!("{processes} processes on {nodes}, started by {launcher}. They met {met}.\n")
        }
        None => "One process. Under srun, mpirun or torchrun, this compares the nodes.\n".into(),
    };
    let all = groups.iter().flat_map(|group| &group.items).map(|item| &item.name);
    let names = distinct(differences.iter().chain(all));
    groups.chunks(COLUMNS).for_each(|groups| text += &table(groups, &names, differences));

    let mut advice: BTreeMap<&String, Vec<&String>> = BTreeMap::new();
    for group in groups {
        group.advice.iter().for_each(|line| advice.entry(line).or_default().extend(&group.hosts));
    }
    let mut advice = Vec::from_iter(advice);
    advice.sort_by_key(|(_, hosts)| hosts.len());
    text.extend((!advice.is_empty()).then_some("\nTo mend:\n"));
    for (line, hosts) in advice {
        let place =
            if hosts.len() == nodes { String::new() } else { format!("On {}: ", abridge(hosts, ", ")) };
        let _ = writeln!(text, "- {place}{line}");
    }
    match differences.as_slice() {
        [] if nodes > 1 => text + "\nThe nodes are alike.",
        [] => text.trim_end().into(),
        _ => text + &format!("\nThey differ in {}.", differences.join(", ")),
    }
}

fn table(groups: &[NodeGroup], names: &[&String], differences: &[String]) -> String {
    let mark = |name: &String| format!("{} {name}", if differences.contains(name) { '!' } else { ' ' });
    let mut columns =
        vec![Vec::from_iter([String::new()].into_iter().chain(names.iter().map(|name| mark(name))))];
    for group in groups {
        let field = |name: &&String| {
            let item = group.items.iter().find(|item| item.name == **name);
            item.map_or("-".into(), |item| abridge(item.values.iter().collect(), " or "))
        };
        columns.push(
            [abridge(group.hosts.iter().collect(), ", ")]
                .into_iter()
                .chain(names.iter().map(field))
                .collect(),
        );
    }
    let width = |column: &[String]| column.iter().map(|field| field.chars().count()).max().unwrap_or(0);
    let line = |row: usize| {
        let fields = columns.iter().map(|column| format!("{:<1$}   ", column[row], width(column)));
        format!("\n{}", fields.collect::<String>().trim_end())
    };
    (0..=names.len()).map(line).collect::<String>() + "\n"
}

fn abridge(all: Vec<&String>, separator: &str) -> String {
    let named = Vec::from_iter(all.iter().take(NAMED).map(|each| each.as_str())).join(separator);
    if all.len() > NAMED { format!("{named} and {} more", all.len() - NAMED) } else { named }
}
