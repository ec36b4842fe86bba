//! The code keeps to the order of the table in `docs/architecture.md`.

use std::path::{Path, PathBuf};

/// Each folder, with one above it that it must not use either.
const APART: [(&str, &str); 4] =
    [("schedule", "device"), ("run", "topology"), ("analysis", "device"), ("executor", "topology")];

/// Tests may build their input with any layer.
fn sources(folder: &Path) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| !path.ends_with("tests.rs") && !path.ends_with("tests"));
    paths.flat_map(|path| if path.is_dir() { sources(&path) } else { vec![path] }).collect()
}

#[test]
fn each_folder_uses_only_those_above_it() {
    let first_fields =
        include_str!("../../docs/architecture.md").lines().filter_map(|row| row.split(" |").next());
    let layers =
        Vec::from_iter(first_fields.filter_map(|field| field.strip_prefix("| `")?.strip_suffix("/`")));
    assert_eq!(layers.len(), 17, "{layers:?}");
    for (position, layer) in layers.iter().enumerate() {
        let apart = APART.iter().filter(|(user, _)| user == layer).map(|(_, used)| used);
        let banned = Vec::from_iter(layers[position + 1..].iter().chain(apart));
        for path in sources(&Path::new("src").join(layer)) {
            let text = std::fs::read_to_string(&path).unwrap();
            let used = banned.iter().find(|folder| text.contains(&format!("crate::{folder}::")));
            assert!(used.is_none(), "{} uses {used:?}", path.display());
        }
    }
}
