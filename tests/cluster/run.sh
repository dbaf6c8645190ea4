#!/bin/bash
# Runs tests/tests/cluster.rs as root, in a new network namespace that has a bridge and two taps, and
# no way out. Needs prepare.sh first.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

if [[ ${1:-} != --inside ]]; then
    # Cargo runs as the caller, so that target/ stays theirs.
    CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER="$([[ $EUID == 0 ]] || echo sudo -E) unshare --net $ROOT/tests/cluster/run.sh --inside" \
        exec scripts/test.sh --test cluster -- --ignored
fi
PATH=$PATH:/usr/sbin:/sbin
ip link set lo up
ip link add cluster up type bridge
ip address add 192.168.77.1/24 dev cluster
# The API's own Service, so that the nodes need no kube-proxy.
ip address add 10.96.0.1/32 dev cluster
for tap in tap0 tap1; do
    ip tuntap add "$tap" mode tap
    ip link set "$tap" master cluster up
done
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
NSGX_TEST_OWN_NETWORK=1 exec "${@:2}"
