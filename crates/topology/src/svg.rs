//! Draws a machine: CPUs on the left, GPUs and nets on the right, and the links between GPUs beyond them.

use quick_xml::escape::escape;

use super::machine::Kind;
use super::show::{DeviceView, View};

const BOX_WIDTH: f32 = 200.0;
const BOX_HEIGHT: f32 = 36.0;
const COLUMN_WIDTH: f32 = 260.0;
const ROW_HEIGHT: f32 = 46.0;
/// Room on each side, for the links that are not part of the tree.
const LEFT_MARGIN: f32 = 110.0;
const RIGHT_MARGIN: f32 = 200.0;
const TOP_MARGIN: f32 = 60.0;
/// How many characters of a device's detail fit its box.
const DETAIL_CHARS: usize = 36;

/// A device, the middle of its box's left edge, and the same for its parent.
struct Placed<'a> {
    device: &'a DeviceView,
    at: (f32, f32),
    parent_at: Option<(f32, f32)>,
}

pub fn draw(view: &View) -> String {
    let last_column = view.cpus.iter().map(height).max().unwrap_or(0);
    let (mut placed, mut rows) = (Vec::new(), 0.0);
    for cpu in &view.cpus {
        place(cpu, 0, last_column, &mut rows, &mut placed);
    }
    let right = LEFT_MARGIN + last_column as f32 * COLUMN_WIDTH + BOX_WIDTH;
    let (width, height) = (right + RIGHT_MARGIN, TOP_MARGIN + rows * ROW_HEIGHT);
    let mut parts = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="10">"#
        ),
        format!(r#"<rect width="{width}" height="{height}" fill="white"/>"#),
        text(10.0, 20.0, "", "Links are in GB/s each way. Point at a curve for its bandwidth."),
    ];
    for each in &placed {
        parts.extend(side_links(each, &placed, right));
    }
    let switched = |each: &&Placed| each.device.links.iter().any(|link| link.to == "NVSwitch");
    let heights: Vec<f32> = placed.iter().filter(switched).map(|each| each.at.1).collect();
    if let (Some(top), Some(bottom)) = (heights.first(), heights.last()) {
        let (x, y, tall) = (right + 110.0, top - BOX_HEIGHT / 2.0, bottom - top + BOX_HEIGHT);
        parts.push(format!(
            r##"<rect x="{x}" y="{y}" width="70" height="{tall}" rx="4" fill="#cdeccd" stroke="#555"/>"##
        ));
        parts.push(text(x + 8.0, (top + bottom) / 2.0 + 4.0, r#" font-weight="bold""#, "NVSwitch"));
    }
    parts.extend(placed.iter().flat_map(device));
    parts.join("\n") + "\n</svg>\n"
}

fn height(device: &DeviceView) -> usize {
    device.children.iter().map(|child| height(child) + 1).max().unwrap_or(0)
}

/// Gives each leaf a row, and puts a parent level with the middle of its children.
fn place<'a>(
    device: &'a DeviceView,
    column: usize,
    last_column: usize,
    rows: &mut f32,
    placed: &mut Vec<Placed<'a>>,
) -> usize {
    let first_row = *rows;
    let children: Vec<usize> =
        device.children.iter().map(|child| place(child, column + 1, last_column, rows, placed)).collect();
    if children.is_empty() {
        *rows += 1.0;
    }
    let column = if matches!(device.kind, Kind::Gpu | Kind::Net) { last_column } else { column };
    let at = (
        LEFT_MARGIN + column as f32 * COLUMN_WIDTH,
        TOP_MARGIN + (first_row + *rows - 1.0) / 2.0 * ROW_HEIGHT,
    );
    children.into_iter().for_each(|child| placed[child].parent_at = Some(at));
    placed.push(Placed { device, at, parent_at: None });
    placed.len() - 1
}

fn text(x: f32, y: f32, style: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}"{style}>{}</text>"#, escape(words))
}

/// A box, and the line to its parent.
fn device(&Placed { device, at: (x, y), parent_at }: &Placed) -> Vec<String> {
    let fill = match device.kind {
        Kind::Cpu => "#d6e4f7",
        Kind::Gpu => "#cdeccd",
        Kind::Nic | Kind::Net => "#fbe3c4",
        Kind::Switch | Kind::NvSwitch => "#e8e8e8",
        Kind::Unused => "white",
    };
    let mut parts = vec![
        format!(
            r##"<rect x="{x}" y="{}" width="{BOX_WIDTH}" height="{BOX_HEIGHT}" rx="4" fill="{fill}" stroke="#555"/>"##,
            y - BOX_HEIGHT / 2.0
        ),
        text(x + 6.0, y - 3.0, r#" font-weight="bold" font-size="12""#, &device.name),
        text(x + 6.0, y + 11.0, "", &device.detail.chars().take(DETAIL_CHARS).collect::<String>()),
    ];
    if let Some((parent_x, parent_y)) = parent_at {
        parts.push(format!(
            r##"<path d="M{} {parent_y}h15V{y}H{x}" fill="none" stroke="#555"/>"##,
            parent_x + BOX_WIDTH
        ));
    }
    parts.extend(
        device.link_gb_s.map(|gb_s| text(x - 4.0, y - 4.0, r#" text-anchor="end""#, &gb_s.to_string())),
    );
    parts
}

/// A curve to each like device further down, and a line to the NVSwitch.
fn side_links(&Placed { device, at: (x, y), .. }: &Placed, placed: &[Placed], right: f32) -> Vec<String> {
    let mut parts = Vec::new();
    for link in &device.links {
        let is_target = |other: &&Placed| other.device.name == link.to && other.device.kind == device.kind;
        if link.to == "NVSwitch" {
            parts.push(format!(r##"<path d="M{right} {y}h110" stroke="#2a7d2a" stroke-width="2"/>"##));
            parts.push(text(right + 6.0, y - 4.0, "", &link.gb_s.to_string()));
        } else if device.kind != Kind::Switch
            && let Some(&Placed { at: (_, other_y), .. }) =
                placed.iter().find(is_target).filter(|other| other.at.1 > y)
        {
            let bulge = (20.0 + (other_y - y) / 5.0).min(LEFT_MARGIN);
            let (edge, bend, colour) = match device.kind {
                Kind::Cpu => (x, x - bulge, "#3465a4"),
                _ => (right, right + 2.0 * bulge, "#2a7d2a"),
            };
            let title = escape(format!("{} to {}: {} GB/s", device.name, link.to, link.gb_s)).into_owned();
            parts.push(format!(
                r#"<path d="M{edge} {y}C{bend} {y} {bend} {other_y} {edge} {other_y}" fill="none" stroke="{colour}" stroke-width="2"><title>{title}</title></path>"#
            ));
        }
    }
    parts
}
