//! Writes a file whole or not at all.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

const DRAFT_PREFIX: &str = ".collbench-";

pub fn save(path: &Path, contents: impl AsRef<[u8]>) -> io::Result<()> {
    save_with(path, |file| file.write_all(contents.as_ref()))
}

/// A reader, a crash or a full disk leaves the old file or the new one, and whoever has the old one open keeps it.
/// A link, a pipe or a device is written through.
pub fn save_with(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let fill = |file: &File| {
        let mut buffered = BufWriter::new(file);
        write(&mut buffered).and_then(|()| buffered.flush())
    };
    let permissions = match path.symlink_metadata() {
        Ok(old) if !old.is_file() => return fill(&File::create(path)?),
        Ok(old) if old.permissions().readonly() => return Err(io::Error::other("the file is read-only")),
        old => old.ok().map(|old| old.permissions()),
    };
    let draft_path = path.with_file_name(format!("{DRAFT_PREFIX}{:016x}.tmp", fastrand::u64(..)));
    let draft = File::create_new(&draft_path)?;
    // Some shared file systems have no permissions to set.
    let _ = permissions.map(|permissions| draft.set_permissions(permissions));
    fill(&draft)
        .and_then(|()| draft.sync_data())
        .and_then(|()| std::fs::rename(&draft_path, path))
        .inspect_err(|_| _ = std::fs::remove_file(&draft_path))
}

/// Whether it is a file that [`save_with`] has not finished.
pub fn is_draft(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(DRAFT_PREFIX) && name.ends_with(".tmp")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_old_file_and_no_draft() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("page.html");
        save(&path, "old").unwrap();
        let half =
            |file: &mut dyn Write| file.write_all(&[0; 1 << 16]).and(Err(io::ErrorKind::StorageFull.into()));
        assert_eq!(save_with(&path, half).unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), "old");
        assert_eq!(folder.path().read_dir().unwrap().count(), 1);
    }

    #[test]
    fn a_link_stays_a_link() {
        let folder = tempfile::tempdir().unwrap();
        let [link, target] = ["latest", "page.html"].map(|name| folder.path().join(name));
        std::os::unix::fs::symlink(&target, &link).unwrap();
        save(&link, "new").unwrap();
        assert!(link.is_symlink() && std::fs::read_to_string(&target).unwrap() == "new");
    }
}
