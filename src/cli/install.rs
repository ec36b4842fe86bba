//! `collbench examples`, `completions` and `man`: the files that `cargo install` does not install.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use clap::Args;
use collbench_core::{Error, Result};
use collbench_files::save;
use serde_json::json;

use super::{Verdict, print};

macro_rules! embedded {
    ($($path:literal,)+) => { &[$(($path, include_str!(concat!("../../", $path)))),+] };
}

const EXAMPLE_FILES: &[(&str, &str)] = embedded![
    "configs/acceptance.toml",
    "configs/allreduce-allpairs-4n.xml",
    "configs/kubernetes-job.yaml",
    "configs/quick.toml",
    "configs/sweep.sbatch",
    "configs/topology-8gpu-4nic.xml",
    "configs/tune.toml",
    "configs/workloads/llama3-70b-tp-pp.csv",
    "configs/workloads/llama3-8b-fsdp.csv",
    "configs/workloads/mixtral-8x7b-ep.csv",
    "dashboards/compose.yml",
    "dashboards/json/history.json",
    "dashboards/json/live.json",
    "dashboards/json/nodes.json",
    "dashboards/json/steps.json",
    "dashboards/json/sweep.json",
    "dashboards/json/trace.json",
    "dashboards/json/tuning.json",
    "dashboards/prometheus/alerts.yml",
    "dashboards/prometheus/live-alerts.yml",
    "dashboards/prometheus/prometheus.yml",
    "dashboards/provisioning/dashboards/collbench.yml",
    "dashboards/provisioning/datasources/collbench.yml",
];

#[derive(Args)]
#[command(after_help = "Examples:
  collbench examples && collbench sweep --config configs/quick.toml
  collbench examples --out ~/collbench")]
pub struct ExamplesFlags {
    /// Where configs/ and dashboards/ go. Files that are there already are kept
    #[arg(long, value_name = "DIR", default_value = ".")]
    out: PathBuf,
}

#[derive(Args)]
#[command(after_help = "Examples:
  source <(collbench completions bash)
  collbench completions fish > ~/.config/fish/completions/collbench.fish")]
pub struct CompletionsFlags {
    /// The shell to write them for
    #[arg(ignore_case = true)]
    shell: clap_complete::Shell,
}

#[derive(Args)]
#[command(after_help = "Examples:
  collbench man | man -l -
  collbench man --out ~/.local/share/man/man1 && man collbench-sweep")]
pub struct ManFlags {
    /// Write a page for every command to this folder, instead of printing the first
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
}

pub fn examples(flags: ExamplesFlags, as_json: bool) -> Result<Verdict> {
    let (mut written, mut kept) = (Vec::new(), Vec::new());
    for (name, text) in EXAMPLE_FILES {
        let path = flags.out.join(name);
        match std::fs::read(&path) {
            Ok(old) if old == text.as_bytes() => {}
            Ok(_) => kept.push(path.display().to_string()),
            Err(_) => {
                write_new(&path, text)?;
                written.push(path.display().to_string());
            }
        }
    }
    if as_json {
        print(json!({ "written": written, "kept": kept }))?;
    } else {
        written.iter().try_for_each(|path| print(format_args!("wrote {path}")))?;
        kept.iter()
            .try_for_each(|path| print(format_args!("kept {path}, which differs from the example")))?;
        print(format_args!(
            "Try: collbench sweep --config {}",
            flags.out.join("configs/quick.toml").display()
        ))?;
    }
    Ok(Verdict::Sound)
}

fn write_new(path: &Path, text: &str) -> Result<()> {
    let folder = path.parent().map_or(Ok(()), std::fs::create_dir_all);
    folder.and_then(|()| save(path, text)).map_err(|cause| Error::invalid(path.display(), cause))
}

/// What to do if the command line names an example file that is not there.
pub fn hint(arguments: &[OsString]) -> Option<&'static str> {
    let mut paths =
        arguments.iter().filter_map(|argument| argument.to_str()).flat_map(|it| it.split(['=', ',']));
    let is_missed =
        |path: &str| EXAMPLE_FILES.iter().any(|(name, _)| path.ends_with(name)) && !Path::new(path).exists();
    paths.any(is_missed).then_some("`collbench examples` writes the example files to this folder")
}

pub fn completions(flags: CompletionsFlags, mut command: clap::Command, as_json: bool) -> Result<Verdict> {
    let mut script = Vec::new();
    clap_complete::generate(flags.shell, &mut command, "collbench", &mut script);
    print_text("script", &script, as_json)
}

pub fn man(flags: ManFlags, command: clap::Command, as_json: bool) -> Result<Verdict> {
    let Some(folder) = flags.out else {
        let mut page = Vec::new();
        let man = clap_mangen::Man::new(command.disable_help_subcommand(true));
        man.render(&mut page).map_err(|cause| Error::failed("the man page", cause))?;
        return print_text("page", &page, as_json);
    };
    std::fs::create_dir_all(&folder)
        .and_then(|()| clap_mangen::generate_to(command, &folder))
        .map_err(|cause| Error::invalid(folder.display(), cause))?;
    let out = folder.display().to_string();
    print(if as_json { json!({ "out": out }).to_string() } else { format!("wrote the pages to {out}") })?;
    Ok(Verdict::Sound)
}

fn print_text(key: &str, text: &[u8], as_json: bool) -> Result<Verdict> {
    let text = String::from_utf8_lossy(text);
    if as_json { print(json!({ key: text })) } else { print(text.trim_end()) }.map(|()| Verdict::Sound)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_config_and_dashboard_is_embedded() {
        for folder in ["configs", "configs/workloads", "dashboards/json"] {
            for entry in std::fs::read_dir(folder).unwrap() {
                let path = entry.unwrap().path();
                let is_embedded = EXAMPLE_FILES.iter().any(|(name, _)| path == Path::new(name));
                assert!(is_embedded || path == Path::new("configs/workloads"), "{}", path.display());
            }
        }
    }
}
