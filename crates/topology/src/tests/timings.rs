//! Predictions against published nccl-tests times. `--nocapture` prints the errors.

use std::collections::BTreeMap;

use collbench_core::collective::Collective;
use collbench_core::settings::NVLS_ENABLE;
use itertools::Itertools;

use super::super::correction::Correction;
use super::corpus::path;
use super::*;

/// A GPU model as the timings name it, and the topology that stands for its machine, with some text replaced.
type Device = (&'static str, &'static str, &'static [(&'static str, &'static str)]);

const GB200: &str = "../faults/field/nvl-domain-a.xml";
const BLACKWELL_ULTRA: &[(&str, &str)] = &[("sm=\"100\"", "sm=\"103\"")];

const FITTED: [Device; 3] = [
    ("NVIDIA A100-SXM4-80GB", "modelled/dgx-a100.xml", &[]),
    ("NVIDIA H200", "nvidia/h200-8x-socket.xml", &[]),
    ("NVIDIA B200", "nvidia/b200-8x-socket.xml", &[]),
];
const HELD_OUT: [Device; 5] = [
    ("NVIDIA H100 80GB HBM3", "modelled/dgx-h100.xml", &[]),
    ("NVIDIA B300 SXM6 AC", "nvidia/b200-8x-socket.xml", BLACKWELL_ULTRA),
    ("NVIDIA GB200", GB200, &[]),
    ("NVIDIA GB300", GB200, BLACKWELL_ULTRA),
    (
        "NVIDIA RTX PRO 6000 Blackwell Server Edition",
        "modelled/pcie-8x-switched.xml",
        &[("sm=\"89\"", "sm=\"120\""), ("16.0 GT/s", "32.0 GT/s")],
    ),
];

/// The device, collective, type and GPUs of a sweep.
type Sweep = (String, String, String, usize);

/// The elements and milliseconds of each size.
fn sweeps() -> BTreeMap<Sweep, Vec<(u64, f32)>> {
    let file = std::fs::File::open(path("../jobs/public/sweeps/aiconfigurator-nccl.csv.gz")).unwrap();
    let mut sweeps = BTreeMap::<_, Vec<_>>::new();
    for row in csv::Reader::from_reader(flate2::read::GzDecoder::new(file)).deserialize() {
        let (device, _version, collective, dtype, gpus, elements, ms): (_, String, _, _, _, _, _) =
            row.unwrap();
        sweeps.entry((device, collective, dtype, gpus)).or_default().push((elements, ms));
    }
    sweeps
}

fn machine((_, file, edits): Device) -> Machine {
    let text = std::fs::read_to_string(path(file)).unwrap();
    parse(&edits.iter().fold(text, |text, (from, to)| text.replace(from, to))).unwrap().0
}

/// Predicted over measured time, for each timing of a device, after `change` to the correction.
fn ratios(device: Device, change: impl Fn(&mut Option<Correction>)) -> Vec<f32> {
    let (machine, mut clusters, mut ratios) = (machine(device), BTreeMap::new(), Vec::new());
    for ((name, collective, dtype, gpus), sizes) in sweeps() {
        // NCCL has no model of an all-to-all.
        if name != device.0 || collective == "alltoall" {
            continue;
        }
        // The switches do not sum 8-bit integers.
        let (width, nvls) = if dtype == "int8" { (1, "0") } else { (2, "2") };
        let cluster = clusters.entry(gpus).or_insert_with(|| cluster(&machine, &[gpus], &[]));
        let settings = Settings::of(&[(NVLS_ENABLE, nvls)]);
        let mut model =
            Model::new(cluster, collective.parse().unwrap(), &settings, &mut Warnings::default()).unwrap();
        change(&mut model.correction);
        ratios.extend(
            sizes.iter().map(|(elements, ms)| model.predict(elements * width).time_us / (1000.0 * ms)),
        );
    }
    ratios
}

/// The error that `share` of the ratios do not exceed.
fn error_at(share: f32, ratios: &[f32]) -> f32 {
    let errors = ratios.iter().map(|ratio| (ratio - 1.0).abs()).sorted_by(f32::total_cmp).collect_vec();
    errors[(share * errors.len() as f32) as usize]
}

fn report(name: &str, corrected: &[f32], plain: &[f32]) {
    let [median, high, before] =
        [error_at(0.5, corrected), error_at(0.9, corrected), error_at(0.5, plain)].map(|error| 100.0 * error);
    let count = corrected.len();
    println!(
        "{name}: {count} times, median {median:.1}%, 90th percentile {high:.1}%; NCCL's table {before:.1}%"
    );
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn the_correction_is_the_best_fit_to_the_real_times_of_the_fitted_models_alone() {
    let squares = |ratios: Vec<f32>| ratios.iter().map(|ratio| ratio.ln().powi(2)).sum::<f32>();
    let figures: [fn(&mut Correction) -> &mut f32; 3] =
        [|fit| &mut fit.launch_us, |fit| &mut fit.hop_factor, |fit| &mut fit.fill_factor];
    for device in FITTED {
        let fitted = ratios(device, |_| {});
        report(device.0, &fitted, &ratios(device, |correction| *correction = None));
        let least = squares(fitted);
        for (figure, factor) in figures.into_iter().cartesian_product([0.97, 1.03]) {
            let other = ratios(device, |correction| *figure(correction.as_mut().unwrap()) *= factor);
            assert!(squares(other) > least, "{}", device.0);
        }
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn the_median_error_on_other_models_real_times_is_within_15_percent() {
    let (mut all, mut all_plain) = (Vec::new(), Vec::new());
    for device in HELD_OUT {
        let (corrected, plain) = (ratios(device, |_| {}), ratios(device, |correction| *correction = None));
        report(device.0, &corrected, &plain);
        all.extend(corrected);
        all_plain.extend(plain);
    }
    report("All held out", &all, &all_plain);
    assert_eq!(all.len(), 1638);
    assert!(error_at(0.5, &all) <= 0.15);
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn the_real_peaks_of_8_h100s_are_within_5_percent() {
    let cluster = cluster(&machine(HELD_OUT[0]), &[8], &[]);
    let check = |collective, bytes, measured_gb_s: f32| {
        let model = Model::new(&cluster, collective, &Settings::default(), &mut Warnings::default()).unwrap();
        let predicted = model.predict(bytes).busbw_gb_s;
        println!("{collective} of {bytes} bytes: {predicted:.0} GB/s against {measured_gb_s:.0}");
        assert!((predicted / measured_gb_s - 1.0).abs() <= 0.05, "{collective}: {predicted}");
    };
    // NVIDIA's published figures.
    check(Collective::AllReduce, 8 << 30, 484.0);
    check(Collective::AllGather, 8 << 30, 365.0);
    check(Collective::ReduceScatter, 8 << 30, 360.0);
    let sweep = &sweeps()[&(HELD_OUT[0].0.into(), "all_reduce".into(), "half".into(), 8)];
    let &(elements, ms) = sweep.iter().max_by_key(|(elements, _)| *elements).unwrap();
    check(Collective::AllReduce, 2 * elements, (2 * elements) as f32 / (1e6 * ms) * 14.0 / 8.0);
}
