//! Reading text and NCCL's settings, and saving a file whole or not at all.

mod nccl;
mod save;
mod text;

pub use nccl::{load_settings, read_conf_files, read_rules, user_conf_file};
pub use save::{save, save_with};
pub use text::{MAX_DATA_BYTES, read_config, read_data, read_text, read_text_up_to};
