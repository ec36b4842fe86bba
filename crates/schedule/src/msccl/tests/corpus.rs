//! The verdicts of the corpus of real and broken files.

use std::collections::HashMap;
use std::path::PathBuf;

use collbench_core::collective::Placement;

use crate::msccl::MscclFile;
use crate::msccl::check::check;
use crate::msccl::source::SourceFile;
use crate::verify::least_depth;

/// Each file of a folder of the corpus, with its row of `verdicts.csv`.
pub fn verdicts(folder: &str) -> Vec<(PathBuf, HashMap<String, String>)> {
    let folder = PathBuf::from(std::env::var_os("COLLBENCH_CORPUS").expect("COLLBENCH_CORPUS")).join(folder);
    let mut reader = csv::Reader::from_path(folder.join("verdicts.csv")).unwrap();
    let rows = reader.deserialize::<HashMap<String, String>>().map(Result::unwrap);
    let rows: Vec<_> = rows.map(|row| (folder.join(&row["file"]), row)).collect();
    assert!(!rows.is_empty());
    rows
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn valid_files_match_their_verdicts() {
    for (path, row) in verdicts("msccl") {
        let file = MscclFile::load(&path).unwrap();
        assert_eq!(file.collective().name(), row["collective"], "{path:?}");
        assert_eq!(file.ranks().to_string(), row["ranks"], "{path:?}");
        assert_eq!(Ok(file.protocol()), row["protocol"].parse(), "{path:?}");
        for &placement in Placement::ALL {
            assert_eq!(file.supports(placement), row["placement"].contains(placement.name()), "{path:?}");
        }
        let checked = check(SourceFile::read(&path).unwrap().text, None);
        assert_eq!(least_depth(&checked.proofs[0].0, 1).to_string(), row["fifo_chunks"], "{path:?}");
    }
}

#[test]
#[ignore = "needs the corpus in COLLBENCH_CORPUS"]
fn broken_files_fail_first_with_their_kind() {
    for (path, row) in verdicts("msccl-broken") {
        let message = MscclFile::load(&path).unwrap_err().to_string();
        println!("{message}");
        let kind = message.split(": ").nth(1).unwrap();
        assert_eq!(kind, row["fault_kind"], "{message}");
    }
}
