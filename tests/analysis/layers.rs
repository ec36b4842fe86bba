//! The crates depend on each other as the table in `docs/architecture.md` says.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

/// The rows of the page's table of crates: each one's name, and those that it may use.
fn documented() -> BTreeMap<String, BTreeSet<String>> {
    let names = |field: &str| Vec::from_iter(field.split('`').skip(1).step_by(2).map(String::from));
    let rows = include_str!("../../docs/architecture.md").lines().filter(|row| row.starts_with("| [`"));
    let row = |row: &str| {
        let fields = Vec::from_iter(row.split('|'));
        (names(fields[1]).remove(0), names(fields[3]).into_iter().collect())
    };
    rows.map(row).collect()
}

#[test]
fn each_crate_uses_only_those_that_the_architecture_page_lists() {
    let uses = |folder: PathBuf| {
        let manifest: toml::Table =
            std::fs::read_to_string(folder.join("Cargo.toml")).unwrap().parse().unwrap();
        let names = manifest["dependencies"].as_table().unwrap().keys();
        let ours = names.filter_map(|name| name.strip_prefix("collbench-")).map(String::from).collect();
        (folder.file_name().unwrap().to_str().unwrap().to_string(), ours)
    };
    let folders = Path::new("crates").read_dir().unwrap().map(|entry| entry.unwrap().path());
    assert_eq!(BTreeMap::from_iter(folders.map(uses)), documented());
}

/// Tests may build their input with any layer.
fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| !path.ends_with("tests.rs") && !path.ends_with("tests"));
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn each_folder_of_a_crate_uses_only_those_before_it() {
    let crates: [(&str, &[&str]); 3] = [
        ("crates/core/src", &["collective", "settings", "event"]),
        ("crates/comm/src", &["job", "device", "transport", "executor", "communicator"]),
        ("src", &["engine", "sweep", "cli"]),
    ];
    for (root, layers) in crates {
        for (position, layer) in layers.iter().enumerate() {
            for path in sources(&Path::new(root).join(layer)) {
                let text = std::fs::read_to_string(&path).unwrap();
                let mut later = layers[position + 1..].iter();
                let used = later.find(|folder| text.contains(&format!("crate::{folder}::")));
                assert!(used.is_none(), "{} uses {used:?}", path.display());
            }
        }
    }
    for path in sources(Path::new("crates/comm/src/executor")) {
        assert!(
            !std::fs::read_to_string(&path).unwrap().contains("collbench_topology"),
            "{}",
            path.display()
        );
    }
}
