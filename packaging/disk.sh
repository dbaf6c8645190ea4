#!/bin/bash
# Makes a Debian 13 disk for `nsgx run --disk`, in steps that need root: see docs/guest.md.
#
#   disk.sh bootstrap TREE [OPTION OF mmdebstrap]...   installs Debian into a new folder
#   disk.sh user TREE NAME KEY.pub                     adds a user of enclaves; the key admits root too
#   disk.sh add TREE FILE.deb                          installs a package and what it needs
#   disk.sh enter TREE COMMAND...                      runs a command in it, at the host's speed
#   disk.sh pack TREE FILE [SIZE]                      writes it to a new disk, by default of 4G
CALLER=$PWD
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"
cd "$CALLER"
PATH=$PATH:/usr/sbin:/sbin

SUITE=trixie
ESP_MIB=32
PACKAGES=(dbus dkms e2fsprogs grub-efi-amd64-bin initramfs-tools iproute2 kmod
    linux-headers-cloud-amd64 linux-image-cloud-amd64 login openssh-server systemd-sysv udev zstd)

bootstrap() {
    local main security sources
    [[ ! -e $tree ]] || die "$tree exists; remove it, or name another folder"
    apt_install debian-archive-keyring mmdebstrap
    main=$(mirror "$(codename)")
    security=$(mirror "$(codename)-security")
    [[ $main ]] || die "apt knows no mirror of Debian; add one and run apt-get update"
    sources=("deb $main $SUITE main" "deb $main $SUITE-backports main")
    [[ -z $security ]] || sources+=("deb $security $SUITE-security main")
    mkdir -p "$(dirname "$tree")"
    rm -rf --one-file-system "$tree.new"
    # What is masked would look for a vsock device, and for a GRUB that keeps an environment.
    # shellcheck disable=SC2016 # mmdebstrap expands these
    OVERLAY=$ROOT/packaging/disk mmdebstrap --variant=apt --include="${PACKAGES[*]}" --format=directory \
        --setup-hook='cp -R --no-preserve=mode "$OVERLAY/." "$1"' \
        --customize-hook='chroot "$1" systemctl enable systemd-networkd' \
        --customize-hook='ln -s /dev/null "$1/etc/systemd/system/grub-common.service"' \
        --customize-hook='install -Dm 644 /dev/null "$1/etc/systemd/system-generators/systemd-ssh-generator"' \
        --customize-hook='echo debian >"$1/etc/hostname"' \
        "$@" "$SUITE" "$tree.new" "${sources[@]}"
    mv "$tree.new" "$tree"
}

user() {
    (($# == 2)) || usage
    grep -qE '^(ssh|ecdsa|sk)-' "$2" || die "$2 is not an SSH public key; name a file such as id_ed25519.pub"
    # shellcheck disable=SC2016 # the inner shell expands these
    enter sh -ec '
        id "$0" >/dev/null 2>&1 || useradd --create-home --shell /bin/bash --groups sgx "$0"
        for name in root "$0"; do
            folder=$(getent passwd "$name" | cut -d : -f 6)/.ssh
            install -d -m 700 -o "$name" "$folder"
            grep -qsxF "$1" "$folder/authorized_keys" || echo "$1" >>"$folder/authorized_keys"
        done' "$1" "$(cat "$2")"
}

add() {
    (($# == 1)) || usage
    install -m 644 "$1" "$tree/tmp/new.deb"
    trap 'rm -f "$tree/tmp/new.deb"' EXIT
    enter sh -ec 'ls /var/lib/apt/lists/*Release >/dev/null 2>&1 || apt-get -q update
        DEBIAN_FRONTEND=noninteractive apt-get -q install -y --reinstall --no-install-recommends \
            -o Dpkg::Use-Pty=0 /tmp/new.deb'
}

# The mounts and the processes end with the command.
enter() {
    (($#)) || usage
    # A link into /run can't be covered. `pack` makes it again.
    [[ ! -L $tree/etc/resolv.conf ]] || install -m 644 /dev/null "$tree/etc/resolv.conf"
    # shellcheck disable=SC2016 # the inner shell expands these
    unshare --mount --pid --fork --kill-child sh -ec '
        mount --bind "$0" "$0"
        mount -t proc proc "$0/proc"
        mount --bind -o ro /etc/resolv.conf "$0/etc/resolv.conf"
        mount --bind -o ro /etc/hosts "$0/etc/hosts"
        exec chroot "$0" "$@"' "$tree" env PATH=/usr/sbin:/usr/bin LC_ALL=C.UTF-8 HOME=/root TMPDIR=/tmp "$@"
}

pack() {
    local file=${1:-} size=${2:-4G} mib
    [[ $file ]] || usage
    [[ ! -e $file ]] || die "$file exists; remove it, or name another file"
    mib=$(numfmt --from=iec --to-unit=1048576 "$size") || die "give a size such as 4G"
    apt_install dosfstools e2fsprogs fdisk mtools
    mkdir -p "$(dirname "$file")"
    scratch=$(mktemp -d "$file.XXXXXX")
    trap 'rm -rf "$scratch"' EXIT
    # The disk holds private SSH keys.
    umask 077
    truncate -s "${mib}M" "$scratch/disk"
    printf 'label: gpt\nstart=1MiB, size=%sMiB, type=uefi\ntype=linux\n' "$ESP_MIB" | sfdisk -q "$scratch/disk"

    # The firmware keeps no boot entries, so GRUB has the name that it tries by default.
    mkdir -p "$scratch/esp/EFI/"{BOOT,debian}
    cp "$tree/usr/lib/grub/x86_64-efi/monolithic/grubx64.efi" "$scratch/esp/EFI/BOOT/BOOTX64.EFI"
    printf 'search --label --set=root root\nconfigfile /boot/grub/grub.cfg\n' >"$scratch/esp/EFI/debian/grub.cfg"
    mkfs.vfat -C -n ESP "$scratch/esp.img" $((ESP_MIB * 1024)) >/dev/null
    mcopy -s -i "$scratch/esp.img" "$scratch/esp/EFI" ::
    dd if="$scratch/esp.img" of="$scratch/disk" bs=1M seek=1 conv=notrunc,sparse status=none

    # DHCP's name server, or else QEMU's. `enter` covers it with the host's.
    if [[ -e $tree/usr/lib/systemd/systemd-resolved ]]; then
        ln -sf ../run/systemd/resolve/stub-resolv.conf "$tree/etc/resolv.conf"
    else
        echo 'nameserver 10.0.2.3' | install -m 644 /dev/stdin "$tree/etc/resolv.conf"
    fi
    # The last mebibyte has the second copy of the partition table.
    mke2fs -q -t ext4 -L root -d "$tree" -E "offset=$(((1 + ESP_MIB) << 20)),nodiscard,assume_storage_prezeroed=1" \
        "$scratch/disk" "$((mib - ESP_MIB - 2))M"
    chown "${SUDO_UID:-0}:${SUDO_GID:-0}" "$scratch/disk"
    mv "$scratch/disk" "$file"
    say "Wrote $file"
}

usage() {
    sed -n 's/^#   /usage: /p' "$ROOT/packaging/disk.sh" >&2
    exit 2
}

[[ ${1:-} =~ ^(bootstrap|user|add|enter|pack)$ && ${2:-} ]] || usage
((EUID == 0)) || die "this needs root; run it with sudo"
tree=$(realpath -m "$2")
[[ $1 == bootstrap || ($tree != / && -f $tree/boot/grub/grub.cfg) ]] ||
    die "$tree is no Debian tree; make one with: $0 bootstrap $2"
"$1" "${@:3}"
