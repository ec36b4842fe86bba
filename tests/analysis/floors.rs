//! `explain --min-busbw` on runs that invite a wrong verdict.
