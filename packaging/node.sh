#!/bin/bash
# Makes the system of a Kubernetes node, for `disk.sh pack`, in steps that need root: see docs/kubernetes.md.
#
#   node.sh build TREE KUBELET [OPTION OF mmdebstrap]...   Debian, containerd, that kubelet and nsgx-guest
#   node.sh join TREE SERVER CA.pem [DNS] <TOKEN           which cluster each copy of it will join
CALLER=$PWD
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"
cd "$CALLER"

PACKAGES=containerd,containernetworking-plugins,crun,iptables,mount,systemd-resolved

disk() { "$ROOT/packaging/disk.sh" "$1" "$tree" "${@:2}"; }

build() {
    local package
    package=$TARGET/deb/nsgx-guest_$(cd "$ROOT" && project_version)_amd64.deb
    (($#)) || usage
    [[ -f $package ]] || die "$package is missing; run make deb first"
    [[ -f $1 && $(head -c 4 "$1") == $'\177ELF' ]] || die "$1 is no program; name the kubelet of your cluster's version"
    [[ -d $tree ]] || disk bootstrap --include="$PACKAGES" "${@:2}"
    disk add "$package"
    install "$1" "$tree/usr/local/bin/kubelet"
    cp -R --no-preserve=mode "$ROOT/packaging/node/." "$tree"
    # Each copy of the disk makes its own name and SSH keys. A cluster's network brings more plugins.
    # shellcheck disable=SC2016 # the inner shell expands these
    disk enter sh -ec 'systemctl -q enable containerd kubelet
        : >/etc/machine-id
        rm -f /var/lib/dbus/machine-id /etc/ssh/ssh_host_*
        mkdir -p /opt/cni/bin /etc/cni/net.d
        cp -n /usr/lib/cni/* /opt/cni/bin
        apt-get clean'
}

join() {
    local token authority folder=$tree/etc/kubernetes
    (($# == 2 || $# == 3)) || usage
    [[ -f $folder/kubelet.yaml ]] || die "$tree is no node; make one with: $0 build"
    [[ $1 =~ ^https://[][A-Za-z0-9.:/_-]+$ ]] || die "give the API server's URL, such as https://192.0.2.1:6443"
    [[ ${3:-0} =~ ^[0-9a-f.:]+$ ]] || die "give the IP address of the cluster's DNS service"
    authority=$(openssl storeutl -certs -- "$2" 2>/dev/null | sed -n '/^-----BEGIN CERT/,/^-----END CERT/p') || true
    [[ $authority ]] || die "$2 has no certificate; name the cluster's, such as /etc/kubernetes/pki/ca.crt"
    # From stdin, since any user can read a command's arguments.
    token=$(grep -aoE -m 1 '[a-z0-9]{6}\.[a-z0-9]{16}') ||
        die "stdin has no bootstrap token; make one with: kubeadm token create"
    echo "$authority" >"$folder/ca.crt"
    install -m 600 /dev/stdin "$folder/bootstrap-kubelet.conf" <<END
apiVersion: v1
kind: Config
clusters: [{name: cluster, cluster: {server: "$1", certificate-authority: /etc/kubernetes/ca.crt}}]
users: [{name: bootstrap, user: {token: "$token"}}]
contexts: [{name: bootstrap, context: {cluster: cluster, user: bootstrap}}]
current-context: bootstrap
END
    mkdir -p "$folder/kubelet.conf.d"
    cat >"$folder/kubelet.conf.d/10-dns.conf" <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
clusterDNS: ["${3:-10.96.0.10}"]
END
}

usage() {
    sed -n 's/^#   /usage: /p' "$ROOT/packaging/node.sh" >&2
    exit 2
}

[[ ${1:-} =~ ^(build|join)$ && ${2:-} ]] || usage
((EUID == 0)) || die "this needs root; run it with sudo"
umask 022
tree=$(realpath -m "$2")
"$1" "${@:3}"
