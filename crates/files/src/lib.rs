//! Reading and saving files, so that `collbench-core` needs no I/O.
//!
//! [`read_config`], [`read_text`] and [`read_data`] give a file's text, and differ only in how large it may be.
//! [`load_settings`] gives NCCL's settings as NCCL would find them. [`save`] writes a file whole or not at all.

mod nccl;
mod save;
mod table;
mod text;

pub use nccl::{load_settings, read_conf_files, read_rules, user_conf_file};
pub use save::{is_draft, save, save_with};
pub use table::read_long_table;
pub use text::{MAX_DATA_BYTES, read_config, read_data, read_text, read_text_up_to};
