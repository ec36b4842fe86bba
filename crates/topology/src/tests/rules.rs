//! Reading files, and the rules for paths and costs, on edits of the sample host.

use collbench_core::collective::{Algorithm, Collective, Protocol};
use collbench_core::settings::{
    ALGO, NET_DISABLE_INTRA, NET_GDR_LEVEL, NVLS_ENABLE, P2P_LEVEL, PROTO, PXN_DISABLE,
};

use super::super::paths::{PathType, Paths, Rules};
use super::*;

/// The sample with the last `from` replaced.
fn edited(from: &str, to: &str) -> String {
    let (before, after) = SAMPLE.rsplit_once(from).unwrap();
    format!("{before}{to}{after}")
}

fn without_nvlink() -> Machine {
    parse(&Vec::from_iter(SAMPLE.lines().filter(|line| !line.contains("<nvlink"))).join("\n")).unwrap().0
}

/// The types of GPU 0's paths to GPUs 1 and 2 and to nets 0 and 3.
fn path_types(machine: &Machine, settings: &[(&str, &str)]) -> [PathType; 4] {
    let paths = Paths::new(machine, Rules::new(&Settings::of(settings)).unwrap());
    let Machine { gpus, nets, .. } = machine;
    [gpus[1].vertex, gpus[2].vertex, nets[0].vertex, nets[3].vertex]
        .map(|to| paths.get(gpus[0].vertex, to).kind)
}

#[test]
fn every_silent_fallback_and_odd_device_draws_a_warning() {
    assert_eq!(parse(SAMPLE).unwrap().1, "");
    for (from, to, warning) in [
        ("32.0 GT/s PCIe", "32.0 GT/s", "host.xml:71: link_speed=\"32.0 GT/s\" is not a spelling"),
        (
            "link_width=\"16\"",
            "link_width=\"8\"",
            "NET 3 differs from its siblings: its PCIe link is 24.0 GB/s, against 48.0",
        ),
        (" link_width=\"16\"", "", "<pci> has no `link_width`; 16 is assumed"),
        (" speed=\"400000\"", "", "10000 Mbit/s is assumed"),
        ("count=\"18\"", "count=\"17\"", "rank 7 (GPU 7) has 17 NVLinks, against 18 on 7 of the 8 GPUs"),
        (" rank=\"7\"", "", "a <gpu> without `rank` is left out"),
        ("GenuineIntel", "Other", "is no known CPU"),
        ("<nvlink", "<xgmi", "<xgmi> inside <gpu> is ignored"),
        ("  <cpu", "\t<cpu", "NCCL refuses a file with indentation by tabs"),
        ("<system", "<?xml version=\"1.0\"?>\n<system", "NCCL refuses a file with an <?xml?> line"),
        (" modelid", "\nmodelid", "NCCL refuses a file with a line break inside a tag"),
    ] {
        let warnings = parse(&edited(from, to)).unwrap().1;
        assert!(warnings.contains(warning), "{from} to {to}: {warnings}");
    }
}

/// A host with GPU 0 in a slot that also holds `in_slot`, and with `beside_cpu` in its root.
fn small_host(in_slot: &str, beside_cpu: &str) -> String {
    format!(
        r#"<system version="1"><cpu numaid="0" arch="arm64">
        <pci busid="0000:01:00.0" class="0x030200" link_speed="32.0 GT/s PCIe" link_width="16">
        <gpu dev="0" sm="90" rank="0" gdr="1"/>
        {in_slot}</pci></cpu>{beside_cpu}</system>"#
    )
}

#[test]
fn every_device_is_in_the_machine_or_named_in_a_warning() {
    let gpu = |rank: u32| format!(r#"<gpu dev="0" sm="90" rank="{rank}" gdr="1"/>"#);
    let nic = |dev: u32| format!(r#"<nic><net name="mlx5_{dev}" dev="{dev}" speed="400000" gdr="1"/></nic>"#);
    let slot = |inside: &str| format!(r#"<pci busid="0000:02:00.0" class="0x020700">{inside}</pci>"#);
    let sharing = "left out: only the first <gpu> of a slot is modelled, though NCCL may use them all";
    let astray = "is left out, since NCCL does not look for one there";
    for (text, nets, last_warning) in [
        (small_host(&nic(0), ""), 1, String::new()),
        (small_host("<nic/>", ""), 0, "a <nic> without a <net> is left out".into()),
        (small_host(&gpu(1), ""), 0, format!("rank 1 is {sharing}")),
        (small_host(&(gpu(1) + &gpu(5)), ""), 0, format!("ranks 1, 5 are {sharing}")),
        (small_host(&gpu(1), "").replace(r#" rank="0""#, ""), 0, format!("rank 1 is {sharing}")),
        (small_host(&(nic(0) + &nic(1)), ""), 1, format!("net 1, mlx5_1, {astray}")),
        (small_host(&slot(&nic(2)), ""), 0, format!("net 2, mlx5_2, {astray}")),
        (small_host(&slot(&gpu(3)), ""), 0, format!("GPU 0, of rank 3, {astray}")),
        (small_host(&slot(""), ""), 0, format!("the device at 0000:02:00.0 {astray}")),
        (small_host("", &slot(&gpu(4))), 0, format!("GPU 0, of rank 4, {astray}")),
        (small_host("", &nic(5)), 0, format!("net 5, mlx5_5, {astray}")),
    ] {
        let (machine, warnings) = parse(&text).unwrap();
        let last = warnings.lines().last().map_or("", |line| line.strip_prefix("host.xml:4: ").unwrap());
        assert_eq!((machine.nets.len(), last), (nets, last_warning.as_str()), "{text}");
    }
}

#[test]
fn a_device_of_the_file_that_detection_lacks_is_named() {
    let more = r#"<pci busid="0000:02:00.0" class="0x030200"/><nic><net name="mlx5_1"/></nic>"#;
    let [file, detected] = [more, ""].map(|more| Document::parse("host.xml", &small_host("", more)).unwrap());
    let mut warnings = Warnings::default();
    warn_of_absent(&file, &detected, &mut warnings);
    let line = |device| format!("host.xml:4: {device} is left out: here it is absent, or not in use");
    assert_eq!(warnings.lines(), ["the device at 0000:02:00.0", "net mlx5_1"].map(line));
}

#[test]
fn bad_files_are_refused_with_their_line() {
    for (text, message) in [
        (edited("version=\"1\"", "version=\"3\""), "host.xml:5: <system>: version 3 is neither"),
        (
            edited("count=\"18\"", "count=\"many\""),
            "host.xml:68: <nvlink>: count=\"many\" is not a whole number",
        ),
        (edited("rank=\"7\"", "rank=\"0\""), "host.xml:67: <gpu>: another GPU has dev 7 or rank 0"),
        (edited(" sm=\"90\"", ""), "host.xml:67: <gpu>: `sm` is missing"),
        (
            edited("f0:00.0\" count=\"18\" tclass=\"0x068000", "22:00.0\" count=\"2\" tclass=\"0x030200"),
            "no link back",
        ),
        (edited("</system>", ""), "the file ends inside the element of line 5"),
        ("<graphs version=\"1\"/>".into(), "the root should be <system>"),
        (edited("<gpu", "gpu"), "there is text where an XML element should be"),
        (String::new(), "the file has no XML element"),
    ] {
        let refusal = parse(&text).unwrap_err().to_string();
        assert!(refusal.contains(message), "{refusal}");
    }
}

#[test]
fn large_sparse_and_capitalised_files_load() {
    let bridges = (0..300).map(|bus| format!("<pci busid=\"{bus:04x}:f0:00.0\" class=\"0x060400\"/>\n"));
    let plain = cluster(&parse(SAMPLE).unwrap().0, &[8, 8], &[]).count.sources.len();
    for (text, warning) in [
        (SAMPLE.replacen("</cpu>", &(String::from_iter(bridges) + "</cpu>"), 1), "over 256 elements"),
        (edited("</system>", "<cpu numaid=\"7\"/></system>"), "is no known CPU"),
        (SAMPLE.replace("gpu", "GPU").replace("busid", "BusID"), "capitals"),
    ] {
        let (machine, warnings) = parse(&text).unwrap();
        assert_eq!((machine.gpus.len(), cluster(&machine, &[8, 8], &[]).count.sources.len()), (8, plain));
        assert!(warnings.contains(warning), "{warnings}");
    }
}

#[test]
fn damaged_files_never_panic() {
    let mut random = fastrand::Rng::with_seed(7);
    let (mut loaded, mut refused) = (0, 0);
    for _ in 0..150 {
        // Odd pieces are attribute values.
        let mut pieces: Vec<&str> = SAMPLE.split('"').collect();
        for _ in 0..3 {
            let value = 2 * random.usize(..pieces.len() / 2) + 1;
            pieces[value] =
                random.choice(["", "0", "1", "2", "-1", "2147483647", "0x030200", "0000:22:00.0"]).unwrap();
        }
        let Ok((machine, _)) = parse(&pieces.join("\"")) else {
            refused += 1;
            continue;
        };
        assert!(draw(&View::new(&machine, &Settings::default()).unwrap()).ends_with("</svg>\n"));
        assert_eq!(cluster(&machine, &[2, 1], &[]).wire().unwrap().ring(0).len(), 3);
        loaded += 1;
    }
    assert!(loaded > 20 && refused > 20, "{loaded} loaded and {refused} refused");
}

#[test]
fn settings_change_paths() {
    use PathType::{Net, Nvl, Phb, Pix, Pxn, Sys};
    let (machine, pcie) = (parse(SAMPLE).unwrap().0, without_nvlink());
    assert_eq!(path_types(&machine, &[]), [Nvl, Nvl, Pix, Pxn]);
    assert_eq!(path_types(&machine, &[(PXN_DISABLE, "1")]), [Nvl, Nvl, Pix, Sys]);
    assert_eq!(path_types(&machine, &[(NET_GDR_LEVEL, "LOC")]), [Nvl, Nvl, Phb, Sys]);
    assert_eq!(path_types(&pcie, &[]), [Pix, Phb, Pix, Sys]);
    assert_eq!(path_types(&pcie, &[(P2P_LEVEL, "0")]), [Phb, Phb, Pix, Sys]);

    // The link between the sockets is slower than the NICs.
    let paths = Paths::new(&pcie, Rules::new(&Settings::default()).unwrap());
    assert_eq!(paths.get(pcie.gpus[0].vertex, pcie.gpus[4].vertex).kind, Net);
    let split = cluster(&pcie, &[8, 8], &[]);
    assert_eq!((split.nodes, split.wire().unwrap().ring(0).len()), (4, 16));
    assert_eq!(cluster(&pcie, &[8, 8], &[(NET_DISABLE_INTRA, "1")]).nodes, 2);
}

#[test]
fn the_model_keeps_to_what_is_allowed_and_safe() {
    let open = |cluster: &Cluster, collective, settings: &[(&str, &str)]| {
        let mut warnings = Warnings::default();
        let model = Model::new(cluster, collective, &Settings::of(settings), &mut warnings)?;
        let names =
            Vec::from_iter(model.costs.iter().map(|cost| format!("{}/{}", cost.algorithm, cost.protocol)));
        Ok::<_, collbench_core::Error>((names.join(" "), warnings.lines().join("\n")))
    };
    let (nvlink, pcie) =
        (cluster(&parse(SAMPLE).unwrap().0, &[8], &[]), cluster(&without_nvlink(), &[2], &[]));
    let only_trees = [(ALGO, "ring;allreduce:tree"), (PROTO, "^LL")];
    assert_eq!(
        open(&nvlink, Collective::AllReduce, &only_trees).unwrap(),
        ("tree/ll128 tree/simple".into(), "".into())
    );
    assert_eq!(
        open(&nvlink, Collective::AllReduce, &[(ALGO, "NVLS,NVLSTree")]).unwrap(),
        ("nvls/simple".into(), "".into())
    );
    assert!(open(&nvlink, Collective::AllReduce, &[(ALGO, "NVLS"), (NVLS_ENABLE, "0")]).is_err());
    assert!(open(&nvlink, Collective::AllReduce, &[(ALGO, "NVLS"), (PROTO, "LL")]).is_err());
    assert!(open(&pcie, Collective::AllReduce, &[(ALGO, "NVLS")]).is_err());
    assert_eq!(open(&pcie, Collective::Reduce, &[]).unwrap().0, "ring/ll ring/simple");
    assert!(open(&pcie, Collective::Reduce, &[(PROTO, "LL128")]).unwrap().1.contains("can corrupt data"));
    assert!(open(&nvlink, Collective::AllGather, &[(ALGO, "PAT")]).is_err());
}

#[test]
fn other_collectives_cost_what_the_formulas_give() {
    let machine = parse(SAMPLE).unwrap().0;
    let simple = |hosts: &[usize], collective, algorithm| {
        let cluster = cluster(&machine, hosts, &[]);
        let costs =
            Model::new(&cluster, collective, &Settings::default(), &mut Warnings::default()).unwrap().costs;
        let cost = costs
            .iter()
            .find(|cost| (cost.algorithm, cost.protocol) == (algorithm, Protocol::Simple))
            .unwrap();
        format!("{:.1} µs, {:.1} GB/s", cost.latency_us, cost.algbw_gb_s)
    };
    // One node has 12 rings of 30 GB/s: 8.4 + 3.4, and 8.4 + 7 × 3.4 with 360 × 8/7.
    assert_eq!(simple(&[8], Collective::Broadcast, Algorithm::Ring), "11.8 µs, 360.0 GB/s");
    assert_eq!(simple(&[8], Collective::AllGather, Algorithm::Ring), "32.2 µs, 411.4 GB/s");
    // A lone GPU sends 48 GB/s: 8 + 2 × 14/3.5 + 4 × 2.8, and 0.75 × 48.
    assert_eq!(simple(&[1; 4], Collective::ReduceScatter, Algorithm::Pat), "27.2 µs, 36.0 GB/s");
    // 8 heads of 40 GB/s: 7 × 40 × 0.85, times 2 × 8/14 or 7/8.
    assert_eq!(simple(&[8], Collective::AllReduce, Algorithm::Nvls), "25.0 µs, 272.0 GB/s");
    assert_eq!(simple(&[8], Collective::AllGather, Algorithm::Nvls), "25.0 µs, 208.2 GB/s");
    // The 4 GPUs with a NIC are heads: 25 + 2 × 20.9 and 4 × 57.7 × 16/30; 25 + 4 × 20.9 and 4 × 45.5 × 32/62.
    assert_eq!(simple(&[8; 2], Collective::AllReduce, Algorithm::NvlsTree), "66.8 µs, 123.1 GB/s");
    assert_eq!(simple(&[8; 4], Collective::AllReduce, Algorithm::NvlsTree), "108.6 µs, 93.9 GB/s");
}
