#!/bin/bash
# control-plane.sh FOLDER LOGS: runs an ordinary cluster's control plane, with kubeadm's certificates and rules for joining,
# Intel's webhook, a registry and DHCP. It prints "ready", and ends when any of them does.
set -euo pipefail
[[ ${NSGX_TEST_OWN_NETWORK:-} ]] || { echo "these listen on every address; use run.sh" >&2 && exit 1; }
cd "$1"
logs=$2 here=192.168.77.1 pki=$PWD/pki

start() { timeout --foreground 7200 "$@" >"$logs/$1.log" 2>&1 & }
soon() { timeout 300 sh -c 'until "$@" >/dev/null 2>&1; do sleep 1; done' sh "$@"; }

cat >kubeadm.yaml <<END
apiVersion: kubeadm.k8s.io/v1beta4
kind: InitConfiguration
localAPIEndpoint: {advertiseAddress: $here, bindPort: 443}
nodeRegistration: {name: control, criSocket: "unix:///absent"}
---
apiVersion: kubeadm.k8s.io/v1beta4
kind: ClusterConfiguration
kubernetesVersion: $(kubeadm version -o short | grep -o 'v[0-9.]*')
certificatesDir: $pki
END
kubeadm init phase certs all --config kubeadm.yaml >/dev/null
for user in super-admin controller-manager scheduler; do
    kubeadm init phase kubeconfig "$user" --config kubeadm.yaml --kubeconfig-dir "$PWD" >/dev/null
done
export KUBECONFIG=$PWD/super-admin.conf

start dnsmasq --keep-in-foreground --conf-file= --pid-file= --leasefile-ro --port=0 --interface=cluster \
    --log-facility=- --no-ping --dhcp-range=192.168.77.10,192.168.77.99
echo "{version: 0.1, storage: {filesystem: {rootdirectory: registry}}, http: {addr: '$here:5000'}}" >registry.yml
start docker-registry serve registry.yml
start etcd --data-dir=etcd --unsafe-no-fsync
start kube-apiserver --etcd-servers=http://127.0.0.1:2379 --advertise-address=$here --secure-port=443 \
    --tls-cert-file="$pki/apiserver.crt" --tls-private-key-file="$pki/apiserver.key" --client-ca-file="$pki/ca.crt" \
    --service-account-{key-file="$pki/sa.pub",signing-key-file="$pki/sa.key",issuer=https://kubernetes.default.svc} \
    --kubelet-client-{certificate="$pki/apiserver-kubelet-client.crt",key="$pki/apiserver-kubelet-client.key"} \
    --kubelet-preferred-address-types=InternalIP --service-cluster-ip-range=10.96.0.0/12 --allow-privileged \
    --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction --enable-bootstrap-token-auth \
    --default-{unreachable,not-ready}-toleration-seconds=20
soon kubectl get --raw /readyz
kubectl create clusterrolebinding admins --clusterrole=cluster-admin --group=kubeadm:cluster-admins >/dev/null
kubeadm init phase bootstrap-token --config kubeadm.yaml --kubeconfig "$KUBECONFIG" >/dev/null 2>&1
start kube-controller-manager --kubeconfig=controller-manager.conf --leader-elect=false --secure-port=0 \
    --cluster-signing-{cert-file="$pki/ca.crt",key-file="$pki/ca.key"} --root-ca-file="$pki/ca.crt" \
    --service-account-private-key-file="$pki/sa.key" --use-service-account-credentials \
    --allocate-node-cidrs --cluster-cidr=10.244.0.0/16 --node-monitor-grace-period=150s \
    --large-cluster-size-threshold=0
start kube-scheduler --kubeconfig=scheduler.conf --leader-elect=false --secure-port=0

# cert-manager would give it a certificate. The API server's own has the right address.
mkdir -p k8s-webhook-server/serving-certs
cp "$pki/apiserver.crt" k8s-webhook-server/serving-certs/tls.crt
cp "$pki/apiserver.key" k8s-webhook-server/serving-certs/tls.key
TMPDIR=$PWD start sgx_admissionwebhook
soon curl --cacert "$pki/ca.crt" https://$here:9443
kubectl patch --local -o json -f "$INTEL/sgx_admissionwebhook/webhook/manifests.yaml" --type json -p "[
    {op: replace, path: /webhooks/0/clientConfig, value: {url: 'https://$here:9443/mutate--v1-pod', caBundle: $(base64 -w 0 "$pki/ca.crt")}}]" |
    kubectl apply -f - >/dev/null
soon kubectl get serviceaccount default
echo ready
wait -n
