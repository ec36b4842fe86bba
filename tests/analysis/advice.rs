//! `tune` on rows that invite wrong advice.
