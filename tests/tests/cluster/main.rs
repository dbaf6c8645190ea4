//! Kubernetes with Intel's plugin, webhook and manifests, on two nodes. `make test-cluster` runs it.

mod harness;
mod party;

use harness::{Cluster, Node};
use nsgx_tests::vault::KEY;
use party::Party;

const MIB: u64 = 1 << 20;

fn push_images(cluster: &Cluster) {
    let version = env!("CARGO_PKG_VERSION");
    cluster.sh(&format!(
        r#"push() {{ skopeo --insecure-policy copy -q --dest-tls-verify=false "$1" "docker://$HERE:5000/$2"; }}
        push "oci-archive:$ROOT/target/images/nsgx-node.tar" library/nsgx-node:{version}
        push "oci:$OUT/images/layout:pause" pause:3.8
        push "oci:$OUT/images/layout:plugin" intel/intel-sgx-plugin:0.36.0
        push "oci:$OUT/images/layout:demo" intel/sgx-sdk-demo:0.36.0
        push "oci:$OUT/images/layout:demo" intel/sgx-aesmd-demo:devel"#
    ));
}

fn nodes_offer_sgx(cluster: &Cluster, nodes: &[Node]) {
    cluster.sh(r#"kubectl apply -k "$ROOT/deploy"; kubectl apply -f "$INTEL/sgx_plugin/base/intel-sgx-plugin.yaml""#);
    for Node { name, .. } in nodes {
        let node = cluster.wait(&format!("{name} offers SGX"), || {
            let node = cluster.get(&format!("node {name}"));
            let has =
                |what| node["status"]["allocatable"][what].as_str().is_some_and(|it| it != "0");
            ["sgx.intel.com/epc", "sgx.intel.com/enclave", "sgx.intel.com/provision"]
                .into_iter()
                .all(has)
                .then_some(node)
        });
        assert_eq!(node["status"]["allocatable"]["sgx.intel.com/epc"], (32 * MIB).to_string());
        assert_eq!(node["metadata"]["labels"]["intel.feature.node.kubernetes.io/sgx"], "true");
    }
}

fn an_agent_can_change_only_its_own_node(cluster: &Cluster, nodes: &[Node]) {
    let own = &nodes[0].name;
    let patch = |node: &str, patch: &str| {
        cluster.attempt(&format!(
            r#"pod=$(kubectl get pod -n nsgx-system --field-selector spec.nodeName={own} -o 'jsonpath={{.items[0].metadata.name}}')
            token=$(kubectl create token -n nsgx-system nsgx-node --bound-object-kind Pod --bound-object-name $pod)
            curl -sS --fail-with-body --cacert pki/ca.crt -X PATCH -H "Authorization: Bearer $token" -d '{patch}' \
                -H 'Content-Type: application/merge-patch+json' https://$HERE/api/v1/nodes/{node}/status >&2"#
        ))
    };
    patch(&nodes[1].name, r#"{"status": {"capacity": {"sgx.intel.com/epc": "1"}}}"#)
        .failure(22, "only the node that it runs on");
    patch(own, r#"{"metadata": {"labels": {"trusted": "yes"}}}"#)
        .failure(22, "may not change labels");
}

fn intels_jobs_get_quotes_by_both_routes(cluster: &Cluster, party: &Party) {
    cluster.sh(r#"kubectl apply -k "$INTEL/sgx_aesmd""#);
    cluster.wait_for(
        "Intel's AESM DaemonSet runs",
        "kubectl rollout status --watch=false daemonset intel-sgx-aesmd | grep successfully",
    );
    let jobs = [
        ("aesmd", "ecdsa-quote-intelsgx-demo-job", "1 sgx_enclave"),
        ("inproc", "inproc-ecdsa-quote-intelsgx-demo-job", "none sgx_enclave sgx_provision"),
    ];
    for (overlay, ..) in jobs {
        cluster.sh(&format!(
            r#"kubectl apply -k "$INTEL/sgx_enclave_apps/overlays/sgx_ecdsa_{overlay}_quote""#
        ));
    }
    for (_, job, route) in jobs {
        let ended =
            format!("kubectl get job {job} -o 'jsonpath={{.status.succeeded}}{{.status.failed}}'");
        cluster.wait_for(&format!("{job} has ended"), &ended);
        let log = cluster.sh(&format!("kubectl logs job/{job} | tee log"));
        assert!(log.contains(&format!("route {route}\n")), "{log}");
        let roots: String =
            party.roots.iter().map(|root| format!(" --trust-root '{root}'")).collect();
        cluster.sh(&format!(
            "sed -n 's/^quote //p' log | base64 -d >quote.bin
            nsgx verify quote.bin --policy monitor.toml {roots} --report-data $(printf 'a nonce' | od -An -tx1 | tr -d ' ') \
                --mrenclave $(nsgx inspect --json quote.bin | grep -m1 -oP '\"mrenclave\": \"\\K\\w+')"
        ));
    }
    cluster.sh(r#"kubectl delete --wait=false -k "$INTEL/sgx_aesmd""#);
}

/// Asks the signer on one of these nodes over RA-TLS, trusting only that node's chip. Gives its place.
fn ask_signer(cluster: &Cluster, nodes: &[Node]) -> usize {
    let wanted =
        cluster.sh(&format!("printf message | openssl dgst -sha256 -hmac {KEY} -r | cut -c-64"));
    let ask = |node: &Node, root: &Node| {
        let address = format!(
            "kubectl get pod -l app=signer --field-selector spec.nodeName={} -o 'jsonpath={{.items[0].status.podIP}}'",
            node.name
        );
        cluster.attempt(&format!(
            "address=$({address}); test $address
            printf message | timeout 120 release-secret $address:7443 party/etc/nsgx/policies/payments.toml {:?}",
            root.trust_root
        ))
    };
    let (place, answer) = cluster.wait("the signer answers", || {
        nodes.iter().map(|node| ask(node, node)).enumerate().find(|(_, answer)| answer.status == 0)
    });
    assert_eq!(answer.stdout.trim(), wanted);
    if let [first, second] = nodes {
        ask(&nodes[place], [second, first][place]).failure(1, "nothing was sent");
    }
    place
}

fn a_pod_over_its_limit_spares_its_neighbour(cluster: &Cluster, node: &Node) {
    let (hog, signer) = (r#"pod="hog""#, r#"pod="signer-"#);
    cluster.sh(r#"kubectl apply -f "$ROOT/tests/cluster/hog.yaml""#);
    cluster.wait("the hog has been through all its pages", || {
        cluster
            .metrics(&node.name)
            .get("nsgx_container_reloads_total", hog)
            .filter(|pages| pages * 4096 > 36 * MIB)
    });
    ask_signer(cluster, std::slice::from_ref(node));
    let metrics = cluster.metrics(&node.name);
    let value = |name, labels| {
        metrics.get(name, labels).unwrap_or_else(|| panic!("no {name} in {metrics:?}"))
    };
    for name in ["nsgx_pod_epc_limit_bytes", "nsgx_container_epc_limit_bytes"] {
        assert_eq!(value(name, hog), 4 * MIB);
    }
    assert!(
        value("nsgx_pod_epc_used_bytes", hog) <= 4 * MIB && value("nsgx_pod_aexs_total", hog) > 0
    );
    assert_eq!(value("nsgx_pod_evictions_total", signer), 0);
    assert!(
        value("nsgx_pod_epc_used_bytes", signer) > 4 * MIB
            && value("nsgx_pod_calls_total", signer) > 0
    );
    assert!(value("nsgx_pod_quotes_total", signer) >= 2, "{metrics:?}");
    assert!(value("nsgx_node_evictions_total", "") >= value("nsgx_pod_evictions_total", hog));
    assert_eq!(value("nsgx_node_epc_capacity_bytes", ""), 32 * MIB);
}

#[test]
#[ignore = "slow, and needs root; run `make test-cluster`"]
fn a_service_attests_keeps_its_epc_and_outlives_its_node() {
    let cluster = Cluster::start();
    push_images(&cluster);
    cluster.sh("openssl ecparam -name secp384r1 -genkey -noout -out id-key.pem; nsgx image --id-key id-key.pem -o nsgx.igvm");
    let mut nodes = cluster.add_nodes(2);
    let mut party = Party::start(&cluster, &nodes);
    nodes_offer_sgx(&cluster, &nodes);
    an_agent_can_change_only_its_own_node(&cluster, &nodes);
    cluster.sh(r#"kubectl apply -f "$ROOT/examples/secrets/deployment.yaml""#);
    intels_jobs_get_quotes_by_both_routes(&cluster, &party);

    let place = ask_signer(&cluster, &nodes);
    let first = party.next_decision();
    assert_eq!(first["outcome"], "issued", "{first}");
    a_pod_over_its_limit_spares_its_neighbour(&cluster, &nodes[place]);

    drop(nodes.remove(place));
    cluster.wait("a node is killed", || Some(()));
    ask_signer(&cluster, &nodes);
    let second = std::iter::repeat_with(|| party.next_decision())
        .find(|it| it["chip_id"] != first["chip_id"])
        .unwrap();
    assert_eq!(
        (&second["outcome"], &second["mrenclave"]),
        (&first["outcome"], &first["mrenclave"])
    );
    let secrets = cluster.sh("kubectl get -A secrets -o name");
    assert!(secrets.lines().all(|name| name.starts_with("secret/bootstrap-token-")), "{secrets}");
}
