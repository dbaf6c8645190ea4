#!/bin/bash
# Gets what tests/tests/cluster.rs needs, into target/cluster: Kubernetes from conda-forge, Intel's plugin
# and webhook from the Go module proxy, etcd from Debian, a node's system, and images.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"
# shellcheck source=packaging/image-lib.sh
. packaging/image-lib.sh

KUBERNETES=1.34.3
INTEL=github.com/intel/intel-device-plugins-for-kubernetes@v0.36.0
OUT=$TARGET/cluster
TREE=$OUT/tree

as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

get_kubernetes() {
    local part
    command -v micromamba >/dev/null || die "this needs micromamba, for Kubernetes and Vault"
    for part in server node client; do
        [[ -d $OUT/$part-$KUBERNETES ]] || conda_install "kubernetes-$part=$KUBERNETES" "$OUT/$part-$KUBERNETES"
        ln -sf "$OUT/$part-$KUBERNETES"/bin/* "$OUT/bin"
    done
}

get_intels() {
    [[ ! -d $OUT/intel ]] || return 0
    say "Building Intel's device plugin and webhook"
    if ! command -v go >/dev/null; then
        conda_install go-nocgo=1.26 "$OUT/go"
        PATH=$OUT/go/bin:$PATH
    fi
    # `go install` refuses a module that has `replace` lines.
    folder=$(cd / && go mod download -json "$INTEL" | sed -n 's/.*"Dir": "\(.*\)".*/\1/p')
    CGO_ENABLED=0 go -C "$folder" build -trimpath -ldflags=-s -o "$OUT/bin/" ./cmd/sgx_{plugin,admissionwebhook}
    cp -R --no-preserve=mode "$folder/deployments" "$OUT/intel"
}

make_node() {
    local sum
    sum=$(dpkg-deb --ctrl-tarfile "$TARGET"/deb/nsgx-guest_*.deb | tar -xO ./md5sums | md5sum)
    if [[ $(cat "$OUT/node.sum" 2>/dev/null) != "$sum" ]]; then
        as_root packaging/node.sh build "$TREE" "$OUT/bin/kubelet" --dpkgopt=force-unsafe-io
        echo "$sum" >"$OUT/node.sum"
    fi
    as_root cp -R --no-preserve=mode packaging/node/. tests/cluster/node/. "$TREE"
    # What a cluster's network plugin would do.
    as_root sed -i '/^bin_dir/a conf_template = "/etc/cni/template.json"' "$TREE/etc/containerd/config.toml"
    as_root tests/packages/quieten.sh "$TREE" ssh.{service,socket} sshd-keygen.service
}

# Intel's manifests name images that no registry here has, so ours stand under their names.
make_images() {
    local images=$OUT/images busybox=$TARGET/tools/debian/busybox
    rm -rf "$images"
    mkdir "$images"
    cd "$images"
    add_program pause "$busybox" sleep
    new_image layout:pause pause --config.entrypoint /sleep --config.entrypoint inf
    add_program plugin "$OUT/bin/sgx_plugin" usr/local/bin/intel_sgx_device_plugin
    new_image layout:plugin plugin --config.entrypoint /usr/local/bin/intel_sgx_device_plugin

    add_program demo "$TARGET/tests/guest/checks" checks
    add_program demo "$busybox" bin/sh
    ln -s /dev/shm demo/tmp
    echo 'int sgx_qe_get_target_info(void) { return 1; }' | cc -shared -xc - -o demo/lib/x86_64-linux-gnu/libsgx_dcap_ql.so.1
    for program in run-dcap-flow sgx-quote-generation/sgx-quote-generation; do
        install -D "$ROOT/tests/cluster/quote.sh" "demo/opt/intel/$program"
    done
    # As Intel's service would, the image's own command takes the socket's place.
    new_image layout:demo demo --config.env BESIDE_OTHERS=1 --config.cmd /bin/sh --config.cmd -ec \
        --config.cmd 'rm -f /var/run/aesmd/*; touch /var/run/aesmd/aesm.socket; exec sleep inf'
}

apt_install dnsmasq-base iproute2
# For `disk.sh pack`, which the test runs where it has no network.
apt_install dosfstools e2fsprogs fdisk mtools
mkdir -p "$OUT/bin"
get_kubernetes
scripts/fetch-guest.sh cluster
get_intels
make_node
(make_images)
