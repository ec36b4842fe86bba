//! A rank at fault, and the evidence against it.

use serde::Serialize;

#[derive(Debug, Serialize)]
pub struct Suspect {
    pub rank: u32,
    pub kind: SuspectKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum SuspectKind {
    Mismatch,
    Missing,
    Late,
    Slow,
}
