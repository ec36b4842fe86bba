//! The `collbench topo` commands, on the sample topology.

use std::fs;
use std::process::{Command, Output};

use serde_json::{Value, json};
use tempfile::TempDir;

const SAMPLE: &str = include_str!("../configs/topology-8gpu-4nic.xml");

/// A home and working folder that holds the sample as `host.xml`.
struct Home(TempDir);

impl Home {
    fn new() -> Self {
        let home = Self(TempDir::new().unwrap());
        home.write("host.xml", SAMPLE);
        home
    }

    fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    /// Runs `line`: variables, and then the words after `topo`.
    fn run(&self, line: &str) -> Output {
        let (variables, words): (Vec<_>, Vec<_>) = line.split(' ').partition(|word| word.contains('='));
        let mut command = Command::new(env!("CARGO_BIN_EXE_collbench"));
        command.env_clear().env("HOME", self.0.path()).current_dir(self.0.path());
        command.envs(variables.iter().filter_map(|word| word.split_once('='))).arg("topo").args(words);
        command.output().unwrap()
    }

    fn text(&self, line: &str) -> String {
        let output = self.run(line);
        assert!(output.status.success(), "{line}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.text(&format!("{line} --json"))).unwrap()
    }
}

#[test]
fn show_gives_the_tree_the_paths_and_a_drawing() {
    let home = Home::new();
    let text = home.text("NCCL_TOPO_FILE=host.xml show --svg host.svg --dump-topology again.xml");
    assert!(
        text.contains("GPU 7 (0000:83:00.0, rank 7, sm 90)  48 GB/s  [370.8 GB/s to NVSwitch]"),
        "{text}"
    );
    assert!(text.contains("PIX 48  PXN 48  PXN 48  PXN 48"), "{text}");
    let svg = home.read("host.svg");
    assert!(
        ["GPU 7", "NET 3", "NVSwitch", "CPU 1"].iter().all(|name| svg.contains(&format!(">{name}</text>")))
    );
    assert_eq!(home.text("show --topology host.xml --svg"), svg);
    assert_eq!(home.read("again.xml"), SAMPLE.split_once("-->\n").unwrap().1);
    let paths = &home.json("show --topology host.xml")["paths"];
    assert_eq!(paths[2][9], json!({ "from": "GPU 2", "to": "NET 1", "type": "PIX", "gb_s": 48.0 }));
}

#[test]
fn a_dumped_graph_can_be_edited_and_read_back() {
    let home = Home::new();
    let result = home.json("graph --topology host.xml --nodes 2 --dump-graph graph.xml");
    let ring =
        ["channels", "bw_intra", "bw_inter", "type_intra", "type_inter"].map(|key| &result["ring"][key]);
    assert_eq!((json!(ring), &result["channels"]), (json!([8, 24.0, 24.0, "NVL", "PIX"]), &json!(16)));

    // The tree becomes a CollNet graph, and is searched afresh.
    let edited = home.read("graph.xml").replace("id=\"1\" pattern=\"1\"", "id=\"4\" pattern=\"6\"");
    home.write("graph.xml", &edited.replacen("speedinter=\"24\"", "speedinter=\"1.2\"", 1));
    let read = home.json("NCCL_GRAPH_FILE=graph.xml graph --topology host.xml --nodes 2");
    assert_eq!((&read["ring"]["bw_inter"], &read["tree"]), (&json!(1.2), &result["tree"]));
    let wired = home.json("NCCL_COLLNET_ENABLE=1 channels --topology host.xml --nodes 2 --graph graph.xml");
    assert_eq!(wired["why"], "read 8, doubled to 16, raised to 24 for CollNet");
    assert_eq!(wired["collnet"][8]["down"], json!([9, 10, 11, 12, 13, 14, 15]));
    let misfit = home.run("graph --topology host.xml --graph graph.xml --ranks-per-node 4");
    assert!(
        String::from_utf8_lossy(&misfit.stderr).contains("graph.xml: graph 0, channel 0: it lists the GPUs")
    );
}

#[test]
fn channels_say_why_and_where_each_setting_came_from() {
    let home = Home::new();
    home.write(".nccl.conf", "NCCL_MAX_NCHANNELS=16\nexport NCCL_MIN_NCHANNELS=20\n");
    home.write("job.conf", "# job\nNCCL_MAX_NCHANNELS=3\n");
    let text = home.text("channels --topology host.xml");
    assert!(
        text.contains("16 channels: searched 12, doubled to 24, cut to 16 by NCCL_MAX_NCHANNELS"),
        "{text}"
    );
    assert!(text.contains(".nccl.conf:1)"), "{text}");
    let overridden = home.json("NCCL_MAX_NCHANNELS=5 NCCL_IB_TC=106 channels --topology host.xml");
    assert_eq!(overridden["channels"].as_array().unwrap().len(), 5);
    let warnings = overridden["warnings"].to_string();
    assert!(warnings.contains("NCCL may set up as many as 16 channels"), "{warnings}");
    assert!(warnings.contains(".nccl.conf:2: NCCL ignores") && warnings.contains("NCCL_IB_TC"), "{warnings}");

    let result = home.json("NCCL_CONF_FILE=job.conf channels --topology host.xml --ranks-per-node 2,1");
    assert_eq!(result["settings"]["NCCL_MAX_NCHANNELS"], json!({ "value": "3", "origin": "job.conf:2" }));
    let tree = json!([{ "up": -1, "down": [1, 2] }, { "up": 0, "down": [] }, { "up": 0, "down": [] }]);
    assert_eq!(result["channels"][0], json!({ "ring": [0, 1, 2], "tree": tree }));
}

#[test]
fn predictions_are_marked_and_approach_the_ceiling() {
    let home = Home::new();
    assert!(home.text("predict --topology host.xml").starts_with("MODEL: "));
    let result = home.json("predict --topology host.xml --nodes 100000 --sizes 8");
    assert_eq!((&result["ranks"], &result["sizes"][0]["algorithm"]), (&json!(800_000), &json!("tree")));
    let result = home.json("predict --topology host.xml --nodes 4 --sizes 64G");
    assert_eq!(result["ring_ceiling_gb_s"], 192.0);
    assert!((191.0..192.0).contains(&result["sizes"][0]["busbw_gb_s"].as_f64().unwrap()), "{result}");
}

#[test]
fn nvls_lifts_a_nodes_allreduce_above_its_rings_unless_it_is_off() {
    let peak = |setting: &str| {
        let result = Home::new().json(&format!("{setting} predict --topology host.xml --sizes 8G"));
        let row = &result["sizes"][0];
        assert!(row["nccl_time_us"].as_f64().unwrap() < row["time_us"].as_f64().unwrap(), "{row}");
        format!("{} {:.0}", row["algorithm"].as_str().unwrap(), row["busbw_gb_s"].as_f64().unwrap())
    };
    assert_eq!([peak("NCCL_NVLS_ENABLE=2"), peak("NCCL_NVLS_ENABLE=0")], ["nvls 475", "ring 355"]);
}

#[test]
fn an_nvlink_domain_is_shown_with_the_gpu_that_lacks_links() {
    let home = Home::new();
    home.write("domain.xml", include_str!("data/faults/nvl-domain-a.xml"));
    assert!(home.text("show --topology domain.xml").starts_with("An NVLink domain: 8 GPUs on 2 hosts"));
    assert_eq!(
        home.json("show --topology domain.xml")["warnings"],
        json!(["rank 6 (GPU 2 of host 1) has no NVLink, against 18 on 7 of the 8 GPUs"])
    );
}

#[test]
fn a_partial_file_is_completed_with_what_nvml_says() {
    let home = Home::new();
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/peers/stand_in_nvml.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", source, "-o", "libnvidia-ml.so.1"]).current_dir(home.0.path());
    assert!(compiler.status().unwrap().success());
    let devices = r#"<pci busid="fff0:a0:00.0"/><pci busid="fff0:a1:00.0"/><pci busid="fff0:a2:00.0"/>"#;
    let switch = r#"<pci busid="ffff:ff:01.0" link_speed="16 GT/s" link_width="16">"#;
    home.write(
        "vendor.xml",
        &format!(r#"<system version="1"><cpu numaid="0">{switch}{devices}</pci></cpu></system>"#),
    );

    let machine = "LD_LIBRARY_PATH=. CUDA_VISIBLE_DEVICES= NCCL_IB_DISABLE=1 NCCL_SOCKET_IFNAME=lo";
    let result = home.json(&format!("{machine} show --topology vendor.xml --dump-topology whole.xml"));
    assert_eq!(
        [&result["paths"][0][1]["gb_s"], &result["paths"][0][2]["type"]],
        [&json!(226.6), &json!("PHB")]
    );
    let warnings = result["warnings"].to_string();
    assert!(warnings.contains("GPU 2 (fff0:a2:00.0) has trained to 32 GT/s x8"), "{warnings}");
    let whole = home.read("whole.xml");
    let ids = r#"vendor="0x10de" device="0x2330" subsystem_vendor="0x10de" subsystem_device="0x16c1" link_speed="32.0 GT/s PCIe""#;
    assert!(whole.contains(ids) && whole.contains(r#"<net name="lo" dev="0""#), "{whole}");
    // The dump describes the machine to one that has no GPU.
    assert_eq!(home.json("show --topology whole.xml")["cpus"], result["cpus"]);
    assert_eq!(home.json(&format!("{machine} channels"))["channels"][0]["ring"], json!([0, 1, 2]));
}

#[test]
fn a_dump_never_replaces_its_input() {
    let home = Home::new();
    let result = home.json("NCCL_TOPO_DUMP_FILE=./host.xml show --topology host.xml");
    assert!(result["warnings"].to_string().contains("is not written over"));
    assert_eq!(home.read("host.xml"), SAMPLE);
}

#[test]
fn mistakes_exit_with_2_and_name_their_cause() {
    let home = Home::new();
    home.write(
        "partial.xml",
        r#"<system version="1"><cpu numaid="0"><pci busid="0000:00:16.0"/></cpu></system>"#,
    );
    home.write("amd.xml", &SAMPLE.replace("\"1\">\n  <cpu", "\"2\">\n  <cpu").replace("sm=", "gcn="));
    home.write("lonely.xml", &SAMPLE.replace("<net ", "<old "));
    for (line, cause) in [
        ("CUDA_VISIBLE_DEVICES= graph", "give --topology FILE or set NCCL_TOPO_FILE"),
        ("show --topology absent.xml", "absent.xml: No such file"),
        ("NCCL_CONF_FILE=absent.conf show --topology host.xml", "absent.conf: No such file"),
        ("graph --topology partial.xml", "partial.xml: it has no <gpu> with a rank"),
        ("graph --topology lonely.xml --nodes 2", "no <net>"),
        ("graph --topology host.xml --ranks-per-node 9", "9 is not from 1 to the topology's 8 GPUs"),
        ("graph --topology host.xml --ranks-per-node 8,4 --nodes 3", "2 counts for 3 nodes"),
        (
            "NCCL_MAX_NCHANNELS=lots graph --topology host.xml",
            "NCCL_MAX_NCHANNELS: \"lots\" is not a whole number",
        ),
        ("channels --topology host.xml --rank 8", "--rank: 8 is not in 0..7"),
        ("predict --topology amd.xml --ranks-per-node 2", "does not hold for RCCL"),
        ("predict --topology host.xml --collective alltoall", "no cost model for alltoall"),
        ("NCCL_ALGO=Rign predict --topology host.xml", "Did you mean `Ring`?"),
    ] {
        let output = home.run(line);
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(2) && message.contains(cause), "{line}: {message}");
        assert!(output.stdout.is_empty(), "{line}");
    }
}

#[test]
fn the_second_gpu_of_each_slot_is_named() {
    let home = Home::new();
    home.write("halves.xml", include_str!("data/faults/two-per-slot-a.xml"));
    let warning = "halves.xml:8: ranks 1, 3, 5, 7 are left out: only the first <gpu> of a slot is modelled, \
                   though NCCL may use them all";
    for command in ["show", "graph", "channels", "predict"] {
        assert_eq!(home.json(&format!("{command} --topology halves.xml"))["warnings"][0], warning);
    }
}
