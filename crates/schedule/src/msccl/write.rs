//! Writes a [`Document`] as XML, in the plain form that the runtimes' own loaders need.

use std::fmt;

use super::document::{ACTIONS, BUFFERS, Document, Instruction, PROTOCOLS, spelling};

/// A document with the `name` to give it, which must need no escaping.
pub struct Xml<'a>(pub &'a Document, pub &'a str);

impl fmt::Display for Xml<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self(Document { header, gpus }, name) = self;
        write!(out, r#"<algo name="{name}" proto="{}""#, spelling(&PROTOCOLS, header.protocol))?;
        write!(out, r#" nchannels="{}" nchunksperloop="{}""#, header.channels, header.chunks)?;
        write!(out, r#" ngpus="{}" coll="{}""#, header.ranks, header.collective_name)?;
        let numbers = [
            ("inplace", Some(header.in_place.into())),
            ("outofplace", header.out_of_place.map(u64::from)),
            ("minBytes", header.min_bytes),
            ("maxBytes", header.max_bytes),
            ("nthreads", header.threads.map(u64::from)),
        ];
        for (name, value) in numbers {
            value.map_or(Ok(()), |value| write!(out, r#" {name}="{value}""#))?;
        }
        writeln!(out, ">")?;
        for gpu in gpus {
            let [input, output, scratch] = gpu.chunks;
            writeln!(
                out,
                r#"  <gpu id="{}" i_chunks="{input}" o_chunks="{output}" s_chunks="{scratch}">"#,
                gpu.id
            )?;
            for block in &gpu.blocks {
                let (id, send, receive, channel) = (block.id, block.send, block.receive, block.channel);
                writeln!(out, r#"    <tb id="{id}" send="{send}" recv="{receive}" chan="{channel}">"#)?;
                block.steps.iter().try_for_each(|step| write_step(step, out))?;
                writeln!(out, "    </tb>")?;
            }
            writeln!(out, "  </gpu>")?;
        }
        writeln!(out, "</algo>")
    }
}

fn write_step(step: &Instruction, out: &mut fmt::Formatter<'_>) -> fmt::Result {
    write!(out, r#"      <step s="{}" type="{}""#, step.number, spelling(&ACTIONS, step.action))?;
    for (side, address) in [("src", step.source), ("dst", step.destination)] {
        write!(out, r#" {side}buf="{}" {side}off="{}""#, spelling(&BUFFERS, address.buffer), address.offset)?;
    }
    let (block, number) = step.dependency.unwrap_or((-1, -1));
    writeln!(
        out,
        r#" cnt="{}" depid="{block}" deps="{number}" hasdep="{}"/>"#,
        step.count,
        u8::from(step.signals)
    )
}
