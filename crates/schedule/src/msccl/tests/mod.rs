//! Tests of MSCCL files that need the crate's insides.

mod corpus;
mod export;
mod faults;
mod loading;
mod mutants;
mod oracle;
mod schedules;
mod upstream;

use std::path::Path;

use super::source::SourceFile;
use super::{CheckReport, MscclFile};

const ALL_PAIRS: &str = include_str!("../../../../../configs/allreduce-allpairs-4n.xml");

fn source(text: &str) -> SourceFile {
    SourceFile::new(Path::new("test.xml"), text.into())
}

fn load(text: &str) -> MscclFile {
    MscclFile::from_source(source(text)).unwrap()
}

fn report(text: &str) -> CheckReport {
    CheckReport::of(source(text))
}

/// A file from a shorthand. Each GPU is its blocks, separated by `|`. A block is `send recv chan:` and its
/// steps, separated by commas. A step is `type src dst cnt`, then `@block.step` for a dependency and `!` if
/// it signals. An unused operand is `-`.
fn file(header: &str, gpus: &[&str]) -> String {
    let operand = |side: &str, word: &str| {
        let (buffer, offset) = if word == "-" { ("i", "-1") } else { word.split_at(1) };
        format!(r#"{side}buf="{buffer}" {side}off="{offset}""#)
    };
    let mut text =
        format!("<algo name=\"test\" proto=\"Simple\" nchannels=\"2\" ngpus=\"{}\" {header}>\n", gpus.len());
    for (id, gpu) in gpus.iter().enumerate() {
        text += &format!("<gpu id=\"{id}\" i_chunks=\"999\" o_chunks=\"999\" s_chunks=\"999\">\n");
        for (id, (peers, steps)) in gpu.split('|').filter_map(|block| block.split_once(':')).enumerate() {
            let [send, receive, channel] = peers.split_whitespace().collect::<Vec<_>>()[..] else {
                panic!("{peers}")
            };
            text += &format!("<tb id=\"{id}\" send=\"{send}\" recv=\"{receive}\" chan=\"{channel}\">\n");
            for (number, step) in steps.split(',').enumerate() {
                let words: Vec<&str> = step.split_whitespace().collect();
                let dependency = words.iter().find_map(|word| word.strip_prefix('@')?.split_once('.'));
                let ((block, other), signals) =
                    (dependency.unwrap_or(("-1", "-1")), u8::from(words.contains(&"!")));
                let (kind, source, destination, count) =
                    (words[0], operand("src", words[1]), operand("dst", words[2]), words[3]);
                text +=
                    &format!("<step s=\"{number}\" type=\"{kind}\" {source} {destination} cnt=\"{count}\" ");
                text += &format!("depid=\"{block}\" deps=\"{other}\" hasdep=\"{signals}\"/>\n");
            }
            text += "</tb>\n";
        }
        text += "</gpu>\n";
    }
    text + "</algo>\n"
}

fn header(collective: &str, chunks: u32, in_place: bool) -> String {
    format!(r#"coll="{collective}" nchunksperloop="{chunks}" inplace="{}""#, u8::from(in_place))
}
