//! The kubelet's cgroups, and the driver's table of them.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::pods::Pod;

pub const TABLE: &str = "/proc/driver/nsgx-cgroups";

/// A line of the table.
#[derive(Debug, PartialEq)]
pub struct Group {
    pub path: PathBuf,
    pub limit: Option<u64>,
    /// By the names in the table's heading.
    pub numbers: Vec<(String, u64)>,
}

pub fn read() -> Result<Vec<Group>> {
    let table = fs::read(TABLE).with_context(|| {
        format!("cannot read {TABLE}; this needs the nsgx driver and a privileged container")
    })?;
    Ok(parse(&String::from_utf8_lossy(&table)))
}

pub fn parse(table: &str) -> Vec<Group> {
    let mut lines = table.lines();
    let names: Vec<_> = lines.next().unwrap_or_default().split(' ').collect();
    let group = |line: &str| {
        let fields: Vec<_> = line.splitn(names.len(), ' ').collect();
        let numbers = names
            .iter()
            .zip(&fields)
            .filter_map(|(name, it)| Some((name.to_string(), it.parse().ok()?)));
        Some(Group {
            path: fields.last()?.into(),
            limit: fields[0].parse().ok(),
            numbers: numbers.collect(),
        })
    };
    lines.filter_map(group).collect()
}

/// Whether a cgroup of this name is the pod's, with either of the kubelet's drivers.
pub fn is_pods(name: &str, pod: &Pod) -> bool {
    let uid = pod.cgroup_uid();
    name.strip_prefix("pod") == Some(uid)
        || name.ends_with(&format!("-pod{}.slice", uid.replace('-', "_")))
}

/// The same for a container. CRI-O's monitor of it has a cgroup too.
pub fn is_containers(name: &str, id: &str) -> bool {
    name.trim_end_matches(".scope").ends_with(id) && !name.contains("conmon")
}

fn children(top: &Path, path: &Path) -> Vec<(String, PathBuf)> {
    let files = fs::read_dir(top.join(path.strip_prefix("/").unwrap_or(path)))
        .into_iter()
        .flatten()
        .flatten();
    let names = files.filter(|it| it.file_type().is_ok_and(|it| it.is_dir()));
    names
        .filter_map(|it| it.file_name().into_string().ok())
        .map(|name| (name.clone(), path.join(name)))
        .collect()
}

/// The limit for each cgroup under `top`, and whether some pod that has one has no cgroup yet.
pub fn wanted<'a>(top: &Path, pods: impl Iterator<Item = &'a Pod>) -> (Vec<(PathBuf, u64)>, bool) {
    let mut kubelets = children(top, "/".as_ref());
    // With `cgroupRoot`, they are one level further down.
    kubelets.extend(kubelets.clone().iter().flat_map(|(_, path)| children(top, path)));
    kubelets.retain(|(name, _)| name.trim_end_matches(".slice").ends_with("kubepods"));
    let mut candidates: Vec<_> =
        kubelets.iter().flat_map(|(_, path)| children(top, path)).collect();
    let classes = candidates.iter().filter(|(name, _)| {
        ["burstable", "besteffort"].iter().any(|it| name.trim_end_matches(".slice").ends_with(it))
    });
    candidates.extend(classes.flat_map(|(_, path)| children(top, path)).collect::<Vec<_>>());

    let (mut limits, mut is_awaited) = (Vec::new(), false);
    for (pod, limit) in
        pods.filter(|pod| !pod.has_ended()).filter_map(|pod| Some((pod, pod.limit()?)))
    {
        let Some((_, path)) = candidates.iter().find(|(name, _)| is_pods(name, pod)) else {
            is_awaited = true;
            continue;
        };
        limits.push((path.clone(), limit));
        for (name, path) in children(top, path) {
            let limit =
                pod.containers().find(|(_, id, _)| is_containers(&name, id)).and_then(|it| it.2);
            limits.extend(limit.map(|limit| (path, limit)));
        }
    }
    (limits, is_awaited)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::pods::tests::{container, pod};

    #[test]
    fn a_pod_and_its_containers_are_found_with_either_driver() {
        let statuses =
            [json!({"name": "a", "containerID": "containerd://aaa"}), json!({"name": "b"})];
        let spec = json!({"containers": [container("a", "1Mi"), container("b", "2Mi")]});
        let pod = pod(spec, json!({"containerStatuses": statuses}));
        for (pods, containers) in [
            ("/kubepods/pod1-2", "aaa"),
            ("/kubepods/burstable/pod1-2", "crio-aaa"),
            (
                "/kubepods.slice/kubepods-besteffort.slice/kubepods-besteffort-pod1_2.slice",
                "cri-containerd-aaa.scope",
            ),
            (
                "/kubelet.slice/kubelet-kubepods.slice/kubelet-kubepods-pod1_2.slice",
                "crio-aaa.scope",
            ),
        ] {
            let top = tempfile::tempdir().unwrap();
            let make = |path: &str| fs::create_dir_all(top.path().join(&path[1..])).unwrap();
            make("/system.slice/pod1-2");
            assert_eq!(wanted(top.path(), [&pod].into_iter()), (Vec::new(), true));
            [containers, "sandbox", "crio-conmon-aaa.scope"]
                .iter()
                .for_each(|name| make(&format!("{pods}/{name}")));
            let limits = vec![(pods.into(), 3 << 20), (Path::new(pods).join(containers), 1 << 20)];
            assert_eq!(wanted(top.path(), [&pod].into_iter()), (limits, false));
        }
    }
}
