#!/bin/bash
# Makes what tests/tests/packages.rs needs, in target/packages: a Debian tree with the kernels of
# trixie and trixie-backports, which is kept, and from it debian.img and the SSH key that opens it.
((EUID == 0)) || exec sudo "$0" "$@"
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

OUT=$TARGET/packages
TREE=$OUT/tree
VERSION=$(project_version)
GUEST_DEB=$TARGET/deb/nsgx-guest_${VERSION}_amd64.deb
DKMS=$TREE/var/lib/dkms/nsgx

disk() { packaging/disk.sh "$1" "$TREE" "${@:2}"; }

bootstrap() {
    [[ -d $TREE ]] || disk bootstrap --include=busybox-static,crun,podman,uidmap --dpkgopt=force-unsafe-io
    [[ ! -L $TREE/vmlinuz.backports ]] || return 0
    say "Adding the kernel of trixie-backports"
    # shellcheck disable=SC2016 # the inner shell expands these
    disk enter sh -ec 'apt-get -q update
        apt-get -q install -y --no-install-recommends -t trixie-backports \
            linux-image-cloud-amd64 linux-headers-cloud-amd64
        apt-get clean
        # The stable kernel boots first.
        for file in /initrd.img /vmlinuz; do mv $file $file.backports; cp -P $file.old $file; done'
}

# Under emulation DKMS would compile for many minutes. So the package is installed and purged
# here, and what DKMS compiled is put back for the guest to find when it installs the package.
compile_driver() {
    local sum left
    sum=$(dpkg-deb --ctrl-tarfile "$GUEST_DEB" | tar -xO ./md5sums | grep ' usr/src/' | md5sum)
    [[ ! -d $DKMS || $(cat "$OUT/driver.sum" 2>/dev/null) != "$sum" ]] || return 0
    say "Compiling the driver for both kernels, by installing nsgx-guest in the tree"
    disk enter dpkg --purge nsgx-guest
    rm -rf "$DKMS" "$OUT/dkms"
    disk add "$GUEST_DEB"
    [[ $(disk enter dkms status nsgx | grep -c ': installed') == 2 ]] ||
        die "DKMS did not install the driver for both kernels"
    cp -a "$DKMS" "$OUT/dkms"
    disk enter dpkg --purge nsgx-guest
    left=$(find "$TREE"/{etc,usr,var/lib/dkms} \( -name 'nsgx.ko*' -o -name '*nsgx-*' -o -path "$DKMS" \))
    [[ -z $left ]] || die "purging nsgx-guest left: $left"
    rm "$OUT"/dkms/kernel-*
    mv "$OUT/dkms" "$DKMS"
    echo "$sum" >"$OUT/driver.sum"
}

add_programs() {
    local container=$TREE/srv/container
    rm -rf "$TREE"/srv/*
    install -m 644 "$GUEST_DEB" "$TREE/srv/nsgx-guest.deb"
    install -t "$TREE/srv" "$TARGET"/tests/guest/{checks,selftests/test_sgx,selftests/test_encl.elf} \
        "$TARGET"/examples/key-vault.{sgxs,sig} "$TARGET/fortanix/bin/ftxsgx-runner"
    install -Dt "$container" "$TREE"/srv/test_{sgx,encl.elf} "$TREE/usr/bin/busybox"
    disk enter sh -ec "ldd /srv/test_sgx | grep -o '/[^ ]*' | xargs cp --parents -t /srv/container"
    disk enter chown -R tester: /srv/container
}

# QEMU 7.2 translates code anew for each address that it has, and is slow at the mitigations' jumps.
speed_up() {
    local modules
    # shellcheck disable=SC2016 # GRUB expands this
    echo 'set options="$options norandmaps mitigations=off"' >"$TREE/boot/grub/custom.cfg"
    # The guest's depmod unpacks every module.
    for modules in "$TREE"/usr/lib/modules/*/kernel; do
        rm -rf "$modules"/{arch/x86/kvm,net/{bridge,ceph,ipv4,ipv6,netfilter,sched,sctp,sunrpc,tipc}} \
            "$modules"/drivers/{block/drbd,comedi,hid,infiniband,md,net/*/,nvme,scsi,target,xen} \
            "$modules"/fs/{bcachefs,btrfs,ceph,nfs,nfsd,nls,smb,xfs}
    done
    tests/packages/quieten.sh "$TREE" netavark-dhcp-proxy.{service,socket}
}

apt_install openssh-client
mkdir -p "$OUT"
bootstrap
# The tree may be older than these files.
cp -R --no-preserve=mode packaging/disk/. "$TREE"
compile_driver
[[ -f $OUT/key ]] || ssh-keygen -q -t ed25519 -N '' -C test -f "$OUT/key"
disk user tester "$OUT/key.pub"
add_programs
speed_up
rm -f "$OUT/debian.img"
disk pack "$OUT/debian.img" 2G
chown "${SUDO_UID:-0}" "$OUT" "$OUT/key"
