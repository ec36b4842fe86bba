//! Addresses for the jobs that tests start.

/// A port that was free a moment ago may be taken by now, but nobody else uses this corner of loopback.
pub fn free_address() -> String {
    format!("127.{}.{}.{}:19001", fastrand::u8(1..), fastrand::u8(..), fastrand::u8(1..255))
}
