//! Builds the stand-in for libnccl.

use std::path::Path;
use std::process::Command;

/// The path of a stand-in for the release with this number, such as 22703.
pub fn stand_in_nccl(version: u32) -> String {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/peers/stand_in_nccl.c");
    let library = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("stand-in-nccl-{version}.so"));
    let modified = |path: &Path| path.metadata().and_then(|about| about.modified()).ok();
    if modified(&library) < modified(&source) {
        // Tests run at once, so none may see a half-written file.
        let draft = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        let mut compiler = Command::new("cc");
        compiler.args(["-shared", "-fPIC", "-O1", "-fwrapv", &format!("-DVERSION={version}")]);
        assert!(
            compiler
                .arg(&source)
                .arg("-o")
                .arg(draft.path())
                .args(["-ldl", "-lpthread"])
                .status()
                .unwrap()
                .success()
        );
        draft.persist(&library).unwrap();
    }
    library.display().to_string()
}
