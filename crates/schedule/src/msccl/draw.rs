//! Draws a file as an SVG: a row for each block, time from left to right, and the critical path or the
//! first fault marked.

use std::collections::{BTreeMap, HashSet};
use std::fmt::{self, Write};
use std::path::Path;

use collbench_core::collective::names::counted;
use collbench_core::{Error, Result};
use itertools::Itertools;
use quick_xml::escape::escape;

use super::check::{CheckedFile, Steps, check};
use super::document::{
    ACTIONS, Action, BUFFERS, Document, FileFault, FileLocation, Gpu, Instruction, spelling,
};
use super::source::SourceFile;
use super::timeline::{Edge, Timeline};
use crate::verify::{FaultKind, StepId};

/// Viewers give up on much more than this.
const MAX_DRAWN_STEPS: usize = 20_000;

// In pixels.
const MARGIN: u32 = 16;
const LABEL_WIDTH: u32 = 250;
const LEAST_WIDTH: u32 = 900;
const ROW_HEIGHT: u32 = 38;
const BOX_HEIGHT: u32 = 30;
const LINE_HEIGHT: u32 = 18;
const GPU_GAP: u32 = 8;
/// Characters of a caption that fit the least width.
const LINE_CHARS: usize = 115;

const STYLE: &str = "text{font:12px sans-serif;fill:#1f2937}.title{font-size:16px;font-weight:bold}\
.gpu{font-weight:bold}.label{fill:#4b5563;font-size:11px}.band{fill:#f3f4f6}\
.type,.chunks{text-anchor:middle}.type{font-size:11px;font-weight:bold}.chunks{font-size:9px}\
.step{stroke:#6b7280}.send{fill:#bfdbfe}.receive{fill:#bbf7d0}.forward{fill:#ddd6fe}.local{fill:#fef3c7}\
.nop{fill:#fff}path.message,path.wait,path.block{fill:none}.message{stroke:#2563eb;stroke-opacity:.45}\
.wait{stroke:#374151;stroke-opacity:.6;stroke-dasharray:4 3}.block{stroke:#9ca3af}\
.critical{stroke:#ea580c;stroke-width:3;stroke-opacity:1}.fault{stroke:#dc2626;stroke-width:3;stroke-opacity:1}";

pub struct Drawing {
    /// Missing if the attributes or ids are wrong.
    pub svg: Option<String>,
    /// The file's faults, a line each.
    pub faults: Vec<String>,
}

/// Draws the file at `path`: the blocks of `gpus`, or all if that is empty.
pub fn draw(path: &Path, gpus: &[u32]) -> Result<Drawing> {
    draw_source(SourceFile::read(path)?, gpus)
}

pub(super) fn draw_source(source: SourceFile, gpus: &[u32]) -> Result<Drawing> {
    let SourceFile { path, text, .. } = source;
    let CheckedFile { document, faults, .. } = check(text, None);
    let Some(document) = document else { return Ok(Drawing { svg: None, faults: faults.lines(&path) }) };
    if let Some(gpu) = gpus.iter().find(|&&gpu| gpu >= document.header.ranks) {
        return Err(Error::invalid("--gpus", format_args!("{} has no gpu {gpu}", path.display())));
    }
    let shown: Vec<&Gpu> =
        document.gpus.iter().filter(|gpu| gpus.is_empty() || gpus.contains(&(gpu.id as u32))).collect();
    let steps: usize = shown.iter().flat_map(|gpu| &gpu.blocks).map(|block| block.steps.len()).sum();
    if steps > MAX_DRAWN_STEPS {
        let cause = format!(
            "{steps} steps are too many to draw (at most {MAX_DRAWN_STEPS}); choose some ranks with --gpus"
        );
        return Err(Error::invalid(path.display(), cause));
    }
    let title = path.file_name().unwrap_or_default().to_string_lossy();
    let mut svg = String::new();
    Picture::new(&document, shown, faults.sorted().first())
        .write(&title, &mut svg)
        .map_err(|cause| Error::failed("drawing", cause))?;
    Ok(Drawing { svg: Some(svg), faults: faults.lines(&path) })
}

struct Picture<'a> {
    document: &'a Document,
    /// Each GPU that is drawn, by id, with the top of its band.
    bands: BTreeMap<i32, (&'a Gpu, u32)>,
    height: u32,
    ids: Steps<'a>,
    timeline: Timeline,
    caption: Vec<String>,
    /// The style of what is marked, and the steps and links that have it.
    mark: &'static str,
    marked: HashSet<StepId>,
    marked_links: HashSet<(StepId, StepId)>,
    /// A block or GPU that is at fault as a whole.
    marked_site: Option<FileLocation>,
}

fn box_width(step: &Instruction) -> u32 {
    if step.action == Action::Nop { 12 } else { 16 + 6 * chunks(step).chars().count().max(5) as u32 }
}

/// The chunks that a step reads and writes, as in `i2→o4` or `s0..3`.
fn chunks(step: &Instruction) -> String {
    let source = step.reads().last().filter(|&source| Some(source) != step.writes());
    let mut ranges = source.into_iter().chain(step.writes()).map(|address| {
        let (buffer, first) = (spelling(&BUFFERS, address.buffer), i64::from(address.offset));
        match step.count {
            1 => format!("{buffer}{first}"),
            count => format!("{buffer}{first}..{}", first + i64::from(count) - 1),
        }
    });
    ranges.join("→")
}

impl<'a> Picture<'a> {
    fn new(document: &'a Document, shown: Vec<&'a Gpu>, fault: Option<&FileFault>) -> Self {
        let ids = Steps::of(document);
        let sites = fault.into_iter().flat_map(|fault| [&fault.site].into_iter().chain(&fault.related));
        let faulty: Vec<StepId> =
            sites.filter_map(|site| Some(ids.id(site.gpu?, site.block?, site.step?))).collect();
        let stuck =
            if fault.is_some_and(|fault| fault.kind == FaultKind::Deadlock) { &faulty[..] } else { &[] };
        let timeline =
            Timeline::of(document, stuck, box_width, |link| if link == Edge::Block { 8 } else { 36 });
        let (mark, marked) =
            if fault.is_some() { ("fault", &faulty) } else { ("critical", &timeline.critical_path) };
        let marked_links = marked.windows(2).map(|pair| (pair[0], pair[1])).collect();
        let marked = marked.iter().copied().collect();
        let caption = match fault {
            Some(fault) => format!("Red, line {}: {}: {}", fault.site.line, fault.kind, fault.message),
            None => {
                let steps = counted(timeline.critical_steps, "step");
                let messages = counted(timeline.critical_messages, "message");
                format!("Valid. Orange is the critical path: {steps}, with {messages} on the way.")
            }
        };
        let caption = wrap(&caption);
        let (mut bands, mut top) = (BTreeMap::new(), legend_top(&caption) + LINE_HEIGHT + GPU_GAP);
        for gpu in shown {
            bands.insert(gpu.id, (gpu, top));
            top += band_height(gpu) + GPU_GAP;
        }
        let height = top - GPU_GAP + MARGIN;
        let marked_site = fault.map(|fault| fault.site).filter(|site| site.step.is_none());
        Self { document, bands, height, ids, timeline, caption, mark, marked, marked_links, marked_site }
    }

    /// The (left, right, middle) of a step's box, if it is drawn.
    fn edges(&self, id: StepId) -> Option<(u32, u32, u32)> {
        let (site, step) = self.ids.find(id);
        let (_, band_top) = self.bands.get(&site.gpu?)?;
        let left = LABEL_WIDTH + self.timeline.starts[id as usize];
        Some((left, left + box_width(step), box_top(*band_top, site.block?) + BOX_HEIGHT / 2))
    }

    fn write(&self, title: &str, svg: &mut String) -> fmt::Result {
        let steps = 0..self.timeline.starts.len() as StepId;
        let rights = steps.clone().filter_map(|id| Some(self.edges(id)?.1 + 2 * MARGIN));
        let (width, height) = (rights.fold(LEAST_WIDTH, u32::max), self.height);
        writeln!(
            svg,
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}">"#
        )?;
        writeln!(svg, r##"<style>{STYLE}</style><rect width="100%" height="100%" fill="#fff"/>"##)?;
        self.write_heading(title, svg)?;
        for &(gpu, top) in self.bands.values() {
            self.write_band(gpu, top, width, svg)?;
        }
        // Marked links go over the others.
        for marked in [false, true] {
            steps.clone().try_for_each(|id| self.write_links(id, marked, svg))?;
        }
        steps.clone().try_for_each(|id| self.write_step(id, svg))?;
        writeln!(svg, "</svg>")
    }

    fn write_heading(&self, title: &str, svg: &mut String) -> fmt::Result {
        let header = &self.document.header;
        let title: String = title.chars().filter(|c| !c.is_control()).collect();
        let title = format!("{title}: {} on {}", header.collective_name, counted(header.ranks, "rank"));
        text(svg, "title", MARGIN, MARGIN + 12, &title)?;
        for (line, row) in self.caption.iter().zip(1..) {
            text(svg, "caption", MARGIN, MARGIN + 14 + row * LINE_HEIGHT, line)?;
        }
        let (mut x, y) = (MARGIN, legend_top(&self.caption));
        let boxes = [
            ("send", "send"),
            ("receive", "receive"),
            ("forward", "receive and send"),
            ("local", "local"),
            ("nop", "nop"),
        ];
        for (class, name) in boxes.into_iter().chain([("message", "message"), ("wait", "dependency")]) {
            match class {
                "message" | "wait" => writeln!(svg, r#"<path class="{class}" d="M{x} {}h18"/>"#, y + 6)?,
                _ => writeln!(
                    svg,
                    r#"<rect class="step {class}" x="{x}" y="{y}" width="18" height="12" rx="3"/>"#
                )?,
            }
            text(svg, "label", x + 24, y + 10, name)?;
            x += 44 + 6 * name.len() as u32;
        }
        Ok(())
    }

    fn write_band(&self, gpu: &Gpu, top: u32, width: u32, svg: &mut String) -> fmt::Result {
        let mark = if self.marked_site == Some(gpu.site()) { self.mark } else { "" };
        rectangle(svg, &format!("band {mark}"), (MARGIN, top), (width - 2 * MARGIN, band_height(gpu)))?;
        text(svg, "gpu", MARGIN + 6, top + ROW_HEIGHT / 2 + 4, &format!("gpu {}", gpu.id))?;
        for block in &gpu.blocks {
            let (x, y) = (MARGIN + 60, box_top(top, block.id));
            if self.marked_site == Some(gpu.block_site(block)) {
                rectangle(svg, "nop fault", (x - 4, y), (LABEL_WIDTH - x - 2, BOX_HEIGHT))?;
            }
            let peer =
                |word: &str, peer: i32| if peer == -1 { String::new() } else { format!(", {word} {peer}") };
            let (from, to) = (peer("from", block.receive), peer("to", block.send));
            let label = format!("tb {}, ch {}{from}{to}", block.id, block.channel);
            text(svg, "label", x, y + BOX_HEIGHT / 2 + 4, &label)?;
        }
        Ok(())
    }

    fn write_links(&self, id: StepId, marked: bool, svg: &mut String) -> fmt::Result {
        for &(cause, link) in &self.timeline.causes[id as usize] {
            let (Some((_, from_x, from_y)), Some((to_x, _, to_y))) = (self.edges(cause), self.edges(id))
            else {
                continue;
            };
            let class = match link {
                Edge::Block => "block",
                Edge::Dependency => "wait",
                Edge::Message => "message",
            };
            // A cycle enters a block at a step that is still to come, so every link into a faulty step from
            // a block with another one is part of the fault.
            let is_marked = match self.mark {
                "fault" => link != Edge::Block && self.marked.contains(&id) && self.follows_marked(cause),
                _ => self.marked_links.contains(&(cause, id)),
            };
            if is_marked == marked {
                let mark = if marked { self.mark } else { "" };
                let bend = (from_x.abs_diff(to_x) / 2).clamp(4, 40);
                let (out, into) = (from_x + bend, to_x - bend);
                writeln!(
                    svg,
                    r#"<path class="{class} {mark}" d="M{from_x} {from_y}C{out} {from_y} {into} {to_y} {to_x} {to_y}"/>"#
                )?;
            }
        }
        Ok(())
    }

    /// Whether a step, or one before it in its block, is marked.
    fn follows_marked(&self, id: StepId) -> bool {
        (id - self.ids.find(id).1.number as u32..=id).any(|earlier| self.marked.contains(&earlier))
    }

    fn write_step(&self, id: StepId, svg: &mut String) -> fmt::Result {
        let Some((left, right, middle)) = self.edges(id) else { return Ok(()) };
        let (site, step) = self.ids.find(id);
        let class = match (step.receives(), step.sends()) {
            (true, true) => "forward",
            (true, false) => "receive",
            (false, true) => "send",
            _ if step.action == Action::Nop => "nop",
            _ => "local",
        };
        let mark = if self.marked.contains(&id) { self.mark } else { "" };
        let (name, top, width) = (spelling(&ACTIONS, step.action), middle - BOX_HEIGHT / 2, right - left);
        writeln!(svg, "<g><title>{site}, line {}: {name} {}</title>", site.line, chunks(step))?;
        rectangle(svg, &format!("step {class} {mark}"), (left, top), (width, BOX_HEIGHT))?;
        if step.action != Action::Nop {
            text(svg, "type", left + width / 2, middle - 2, name)?;
            text(svg, "chunks", left + width / 2, middle + 10, &chunks(step))?;
        }
        writeln!(svg, "</g>")
    }
}

fn legend_top(caption: &[String]) -> u32 {
    MARGIN + LINE_HEIGHT * (caption.len() as u32 + 2) - 4
}

fn band_height(gpu: &Gpu) -> u32 {
    ROW_HEIGHT * gpu.blocks.len().max(1) as u32
}

fn box_top(band_top: u32, block: i32) -> u32 {
    band_top + ROW_HEIGHT * block as u32 + (ROW_HEIGHT - BOX_HEIGHT) / 2
}

fn rectangle(svg: &mut String, class: &str, (x, y): (u32, u32), (width, height): (u32, u32)) -> fmt::Result {
    writeln!(svg, r#"<rect class="{class}" x="{x}" y="{y}" width="{width}" height="{height}" rx="4"/>"#)
}

fn text(svg: &mut String, class: &str, x: u32, y: u32, text: &str) -> fmt::Result {
    writeln!(svg, r#"<text class="{class}" x="{x}" y="{y}">{}</text>"#, escape(text))
}

fn wrap(caption: &str) -> Vec<String> {
    let mut lines: Vec<String> = Vec::new();
    for word in caption.split(' ') {
        match lines.last_mut() {
            Some(line) if line.len() + word.len() < LINE_CHARS => line.extend([" ", word]),
            _ => lines.push(word.into()),
        }
    }
    lines
}
