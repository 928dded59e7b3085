//! How much of a core this process may use, and has.

use std::{fs, path::Path, time::Duration};

use rustix::time::{ClockId, clock_gettime};

/// The lowest of its cgroups' quotas that is under one core, in either version of cgroups(7).
pub fn quota() -> Option<f64> {
    let memberships = fs::read_to_string("/proc/self/cgroup").ok()?;
    let groups = memberships.lines().filter_map(|line| {
        let (controllers, group) = line.split_once(':')?.1.split_once(":/")?;
        let has_cpu = controllers.is_empty() || controllers.split(',').any(|it| it == "cpu");
        has_cpu.then(|| Path::new("/sys/fs/cgroup").join(controllers).join(group))
    });
    let quotas = groups.flat_map(|group| Vec::from_iter(group.ancestors().filter_map(quota_of)));
    quotas.min_by(f64::total_cmp)
}

fn quota_of(group: &Path) -> Option<f64> {
    let files = ["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"];
    let text = String::from_iter(
        files
            .iter()
            .flat_map(|it| fs::read_to_string(group.join(it))),
    );
    let mut micros = text.split_whitespace().map(str::parse::<u64>);
    let (quota, period) = (micros.next()?.ok()?, micros.next()?.ok()?);
    (1..period)
        .contains(&quota)
        .then(|| quota as f64 / period as f64)
}

pub fn time_used() -> Duration {
    (clock_gettime(ClockId::ProcessCPUTime).try_into()).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_versions_give_a_share_only_if_it_is_under_a_core() {
        let share = |files: &[(&str, &str)]| {
            let group = tempfile::tempdir().unwrap();
            for (name, text) in files {
                fs::write(group.path().join(name), text).unwrap();
            }
            quota_of(group.path())
        };
        let second = ["25000 100000\n", "max 100000\n", "200000 100000\n"];
        assert_eq!(
            second.map(|text| share(&[("cpu.max", text)])),
            [Some(0.25), None, None]
        );
        let first = |quota| {
            share(&[
                ("cpu.cfs_quota_us", quota),
                ("cpu.cfs_period_us", "10000\n"),
            ])
        };
        assert_eq!([first("5000\n"), first("-1\n")], [Some(0.5), None]);
    }
}
