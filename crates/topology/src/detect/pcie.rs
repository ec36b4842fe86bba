//! A device's PCIe link: the most that it and its slot allow, which NCCL counts on, and what it trained to.

use std::path::Path;

use super::host::line;
use super::nvml::{GpuReport, PcieLink};

const GENERATIONS_GT_S: [f32; 6] = [2.5, 5.0, 8.0, 16.0, 32.0, 64.0];

/// The `link_speed` and `link_width` of the device in `folder`. NVML fills in for a GPU that sysfs is silent on.
pub fn attributes(folder: Option<&Path>, gpu: Option<&GpuReport>) -> [(&'static str, String); 2] {
    let reported = gpu.and_then(|gpu| gpu.best_link);
    let speed = folder.and_then(best_speed).filter(|speed| gt_s(speed).is_some() || reported.is_none());
    let lanes = folder.map(best_lanes).filter(|&lanes| lanes > 0 || reported.is_none());
    let spelt = |link| Some(format!("{:.1} GT/s PCIe", rate(link)?.0));
    [
        ("link_speed", speed.or(reported.and_then(spelt)).unwrap_or_default()),
        (
            "link_width",
            lanes.or(reported.map(|link| link.lanes)).map(|lanes| lanes.to_string()).unwrap_or_default(),
        ),
    ]
}

/// How the link falls short of its maximum, if it does.
pub fn shortfall(folder: Option<&Path>, gpu: Option<&GpuReport>) -> Option<String> {
    let in_sysfs = |folder: &Path| {
        let now = (gt_s(&line(folder.join("current_link_speed"))?)?, lanes(folder, "current_link_width"));
        Some((now, (gt_s(&best_speed(folder)?)?, best_lanes(folder)))).filter(|_| now.1 > 0)
    };
    let in_nvml = || Some((rate(gpu?.link?)?, rate(gpu?.best_link?)?));
    let ((gt_s, lanes), (best_gt_s, best_lanes)) = folder.and_then(in_sysfs).or_else(in_nvml)?;
    let may_be_resting = lanes >= best_lanes && gpu.is_some_and(|gpu| gpu.is_resting);
    (gt_s < best_gt_s || lanes < best_lanes).then(|| {
        let excuse = if may_be_resting { "; an idle GPU may do that to save power" } else { "" };
        format!(
            "has trained to {gt_s} GT/s x{lanes}, below its maximum of {best_gt_s} GT/s x{best_lanes}{excuse}"
        )
    })
}

/// The slower of the device's and its parent port's, as sysfs spells it.
fn best_speed(folder: &Path) -> Option<String> {
    let speeds = ["max_link_speed", "../max_link_speed"].map(|file| line(folder.join(file)));
    let value = |speed: &String| gt_s(speed).unwrap_or(f32::MAX);
    speeds.into_iter().flatten().min_by(|first, second| value(first).total_cmp(&value(second)))
}

/// It is 0 if either end does not say.
fn best_lanes(folder: &Path) -> u32 {
    lanes(folder, "max_link_width").min(lanes(folder, "../max_link_width"))
}

fn lanes(folder: &Path, file: &str) -> u32 {
    line(folder.join(file)).and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn gt_s(speed: &str) -> Option<f32> {
    speed.split(' ').next()?.parse().ok()
}

/// GT/s and lanes.
fn rate(link: PcieLink) -> Option<(f32, u32)> {
    Some((*GENERATIONS_GT_S.get((link.generation as usize).checked_sub(1)?)?, link.lanes))
}
