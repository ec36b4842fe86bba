//! `compare --fail-above` on runs that invite a wrong verdict.
