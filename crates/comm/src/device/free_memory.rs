//! How much of the host's memory this process may still take.

use std::path::Path;

/// What the kernel deems available, or less if a control group has a limit, as Slurm's and containers' do.
pub(super) fn free_host_bytes() -> Option<u64> {
    below(Path::new("/"))
}

/// `root` stands for `/`.
fn below(root: &Path) -> Option<u64> {
    let meminfo = std::fs::read_to_string(root.join("proc/meminfo")).ok()?;
    let available = meminfo.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let available_kib: u64 = available.trim().strip_suffix(" kB")?.parse().ok()?;
    let groups = std::fs::read_to_string(root.join("proc/self/cgroup")).unwrap_or_default();
    Some(groups.lines().filter_map(|line| limit(root, line)).fold(available_kib << 10, u64::min))
}

/// The lowest limit of a group in `/proc/self/cgroup` and of those above it. A container may see only the top one.
fn limit(root: &Path, line: &str) -> Option<u64> {
    let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
    let (mount, file) = match controllers {
        "" => ("sys/fs/cgroup", "memory.max"),
        "memory" => ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
        _ => return None,
    };
    let read = |group| std::fs::read_to_string(root.join(mount).join(group).join(file)).ok();
    Path::new(group).ancestors().filter_map(|group| read(group)?.trim().parse().ok()).min()
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_limit_of_a_slurm_job_counts_under_either_version_of_control_groups() {
        let root = tempfile::tempdir().unwrap();
        let free_with = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap())
                .and_then(|()| std::fs::write(path, text))
                .unwrap();
            super::below(root.path())
        };
        assert_eq!(free_with("proc/meminfo", "MemTotal: 9 kB\nMemAvailable:   8 kB\n"), Some(8192));
        assert_eq!(
            free_with("proc/self/cgroup", "4:memory:/slurm/job_7/step_0\n0::/job_7/task_0\n"),
            Some(8192)
        );
        assert_eq!(free_with("sys/fs/cgroup/job_7/task_0/memory.max", "max\n"), Some(8192));
        assert_eq!(free_with("sys/fs/cgroup/memory.max", "7000\n"), Some(7000));
        assert_eq!(free_with("sys/fs/cgroup/job_7/memory.max", "6000\n"), Some(6000));
        assert_eq!(free_with("sys/fs/cgroup/memory/slurm/job_7/memory.limit_in_bytes", "5000\n"), Some(5000));
    }
}
