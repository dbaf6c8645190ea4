//! What a pod and its containers may have of the EPC.

use std::collections::BTreeMap;

use serde::Deserialize;

pub const EPC: &str = "sgx.intel.com/epc";

#[derive(Deserialize)]
pub struct Pod {
    pub metadata: Metadata,
    spec: Spec,
    #[serde(default)]
    status: Status,
}

#[derive(Deserialize)]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub uid: String,
    #[serde(default)]
    annotations: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Spec {
    init_containers: Vec<Container>,
    containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Container {
    name: String,
    restart_policy: String,
    resources: Resources,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Resources {
    limits: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Status {
    phase: String,
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    #[serde(rename = "containerID")]
    id: String,
}

/// A quantity as the API server writes that of an extended resource: whole, with a unit or an exponent.
fn bytes(quantity: &str) -> Option<u64> {
    let (digits, unit) =
        quantity.split_at(quantity.find(|c: char| !c.is_ascii_digit()).unwrap_or(quantity.len()));
    let power = |base: u64, units: [&str; 7]| {
        (0..).zip(units).find(|(_, it)| *it == unit).map(|(at, _)| base.pow(at))
    };
    let scale = (power(1000, ["", "k", "M", "G", "T", "P", "E"]))
        .or_else(|| power(1024, ["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]))
        .or_else(|| 10_u64.checked_pow(unit.strip_prefix(['e', 'E'])?.parse().ok()?))?;
    Some(digits.parse::<u64>().ok()?.saturating_mul(scale))
}

impl Container {
    fn limit(&self) -> Option<u64> {
        bytes(self.resources.limits.get(EPC)?)
    }
}

impl Pod {
    /// The UID in the name of its cgroup. That of a static pod is not the one that the API gives.
    pub fn cgroup_uid(&self) -> &str {
        self.metadata.annotations.get("kubernetes.io/config.mirror").unwrap_or(&self.metadata.uid)
    }

    pub fn has_ended(&self) -> bool {
        ["Succeeded", "Failed"].contains(&&*self.status.phase)
    }

    /// What the scheduler has counted for it: the most that its containers have at any one time.
    pub fn limit(&self) -> Option<u64> {
        let add = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
        let (mut sidecars, mut most) = (None, None);
        for container in &self.spec.init_containers {
            let meanwhile = add(sidecars, container.limit());
            most = most.max(meanwhile);
            if container.restart_policy == "Always" {
                sidecars = meanwhile;
            }
        }
        most.max(self.spec.containers.iter().map(Container::limit).fold(sidecars, add))
    }

    /// Those that have started: the name, the runtime's ID, and the limit.
    pub fn containers(&self) -> impl Iterator<Item = (&str, &str, Option<u64>)> {
        let statuses =
            self.status.init_container_statuses.iter().chain(&self.status.container_statuses);
        statuses.filter_map(|status| {
            let mut specs = self.spec.init_containers.iter().chain(&self.spec.containers);
            let limit = specs.find(|it| it.name == status.name)?.limit();
            Some((
                &*status.name,
                status.id.split_once("://").filter(|it| !it.1.is_empty())?.1,
                limit,
            ))
        })
    }
}

#[cfg(test)]
pub mod tests {
    use serde_json::{Value, json};

    use super::*;

    pub fn pod(spec: Value, status: Value) -> Pod {
        let metadata = json!({"name": "web", "namespace": "shop", "uid": "1-2"});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec, "status": status}))
            .unwrap()
    }

    pub fn container(name: &str, limit: &str) -> Value {
        json!({"name": name, "resources": {"limits": {"cpu": "100m", EPC: limit}}})
    }

    #[test]
    fn quantities_have_kubernetes_units() {
        let wanted = [
            ("512Ki", 512 << 10),
            ("10Mi", 10 << 20),
            ("1G", 1_000_000_000),
            ("12e3", 12_000),
            ("0", 0),
            ("1E", 10_u64.pow(18)),
        ];
        for (text, number) in wanted {
            assert_eq!(bytes(text), Some(number), "{text}");
        }
        assert_eq!(["", "Mi", "1m", "1KI"].map(bytes), [None; 4]);
    }

    #[test]
    fn a_pod_has_the_most_that_runs_at_once() {
        let mut sidecar = container("sidecar", "1");
        sidecar["restartPolicy"] = "Always".into();
        let limit = |first: &str| {
            let spec = json!({
                "initContainers": [sidecar, container("first", first)],
                "containers": [container("a", "10"), {"name": "plain"}, container("b", "20")],
            });
            pod(spec, json!({})).limit()
        };
        assert_eq!([limit("5"), limit("100")], [Some(31), Some(101)]);
        assert_eq!(pod(json!({"containers": [{"name": "plain"}]}), json!({})).limit(), None);
    }
}
