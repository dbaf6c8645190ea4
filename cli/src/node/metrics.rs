//! The driver's numbers for the node, its pods and their containers, as Prometheus reads them.

use std::fs;

use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::Registry;

use super::cgroups::{self, Group};
use super::pods::Pod;

type Labels = Vec<(&'static str, String)>;

/// The driver's column, and the metric.
const GAUGES: [[&str; 3]; 4] = [
    ["used", "epc_used_bytes", "EPC in use"],
    ["pinned", "epc_pinned_bytes", "EPC that can't be evicted"],
    ["limit", "epc_limit_bytes", "The limit on EPC that is in force"],
    ["enclaves", "enclaves", "Enclaves that exist"],
];
const COUNTERS: [[&str; 3]; 5] = [
    ["evictions", "evictions", "Pages evicted from the EPC"],
    ["reloads", "reloads", "Evicted pages loaded again"],
    ["calls", "calls", "Entries into an enclave that ended with EEXIT"],
    ["aexs", "aexs", "Asynchronous exits"],
    ["quotes", "quotes", "Quotes"],
];

/// The bytes of EPC that were set aside at boot. What the EPC may borrow beyond that is RAM, which
/// the kubelet gives to pods.
pub fn capacity() -> anyhow::Result<u64> {
    Ok(fs::read_to_string("/sys/kernel/nsgx/epc_boot_pages")?.trim().parse::<u64>()? * 4096)
}

/// Whose a cgroup is: the node's, a pod's or a container's.
fn owner(group: &Group, pods: &[&Pod]) -> Option<(&'static str, Labels)> {
    let mut names = group.path.iter().rev().filter_map(|name| name.to_str());
    let labels = |name| {
        let pod = pods.iter().find(|pod| cgroups::is_pods(name, pod))?;
        Some((
            pod,
            vec![("namespace", pod.metadata.namespace.clone()), ("pod", pod.metadata.name.clone())],
        ))
    };
    let (name, Some(parent)) = (names.next()?, names.next()) else {
        return Some(("node", Vec::new()));
    };
    if let Some((_, labels)) = labels(name) {
        return Some(("pod", labels));
    }
    let (pod, mut labels) = labels(parent)?;
    labels.push((
        "container",
        pod.containers().find(|(_, id, _)| cgroups::is_containers(name, id))?.0.into(),
    ));
    Some(("container", labels))
}

pub fn text(capacity: u64, groups: &[Group], pods: &[&Pod]) -> String {
    let mut all = Registry::with_prefix("nsgx");
    all.register(
        "node_epc_capacity_bytes",
        "EPC that pods may ask for",
        ConstGauge::new(capacity.cast_signed()),
    );
    let owned: Vec<_> =
        groups.iter().filter_map(|group| Some((group, owner(group, pods)?))).collect();
    for scope in ["node", "pod", "container"] {
        let values = |column: &'static str| {
            owned.iter().filter(move |(_, it)| it.0 == scope).filter_map(
                move |(group, (_, labels))| {
                    Some((labels, group.numbers.iter().find(|(name, _)| name == column)?.1))
                },
            )
        };
        let registry = all.sub_registry_with_prefix(scope);
        for [column, name, help] in GAUGES {
            let family = Family::<Labels, Gauge>::default();
            values(column).for_each(|(labels, value)| {
                _ = family.get_or_create(labels).set(value.cast_signed())
            });
            registry.register(name, help, family);
        }
        for [column, name, help] in COUNTERS {
            let family = Family::<Labels, Counter>::default();
            values(column)
                .for_each(|(labels, value)| _ = family.get_or_create(labels).inc_by(value));
            registry.register(name, help, family);
        }
    }
    let mut text = String::new();
    encode(&mut text, &all).expect("a string takes all");
    text
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::node::pods::tests::{container, pod};

    #[test]
    fn each_cgroup_shows_under_its_owners_name_and_others_not_at_all() {
        let status =
            json!({"containerStatuses": [{"name": "app", "containerID": "containerd://aaa"}]});
        let pod = pod(json!({"containers": [container("app", "1Mi")]}), status);
        let table = "limit used calls cgroup\nmax 9 90 /\nmax 1 1 /a service\n4096 8 80 /kubepods/pod1-2\n\
            max 7 70 /kubepods/pod1-2/aaa\nmax 7 70 /kubepods/pod1-2/aaa/container\n";
        let text = text(64, &cgroups::parse(table), &[&pod]);
        let samples: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(
            samples,
            [
                "nsgx_node_epc_capacity_bytes 64",
                "nsgx_node_epc_used_bytes 9",
                "nsgx_node_calls_total 90",
                r#"nsgx_pod_epc_used_bytes{namespace="shop",pod="web"} 8"#,
                r#"nsgx_pod_epc_limit_bytes{namespace="shop",pod="web"} 4096"#,
                r#"nsgx_pod_calls_total{namespace="shop",pod="web"} 80"#,
                r#"nsgx_container_epc_used_bytes{namespace="shop",pod="web",container="app"} 7"#,
                r#"nsgx_container_calls_total{namespace="shop",pod="web",container="app"} 70"#,
            ]
        );
    }
}
