#!/bin/bash
# Downloads the guest's firmware and kernel from Debian and unpacks them; nothing is installed.
#
#   target/lib/nsgx/{OVMF.fd,vmlinuz}
#   target/linux/build      the kernel's headers and build system: make -C target/linux/build M=...
#   target/linux/modules    its modules
#   target/linux/source     with `test`: the SGX selftests and checkpatch.pl, from its source
#   target/tools/debian     with `test` or `cluster`: busybox, and servers that their packages would start
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
lock fetch-guest

APT=$TARGET/apt
LINUX=$TARGET/linux
codename=$(codename)
# The kernel is the host release's own, so that its build tools run here.
case $codename in
bookworm) flavour=6.12-cloud-amd64 ;;
trixie) flavour=cloud-amd64 ;;
*) die "this system is '$codename'; the build needs Debian 12 (bookworm) or 13 (trixie)" ;;
esac

# Runs an apt command on a private list of sources, which needs no root.
private() {
    local list=$APT/$1 command=$2
    shift 2
    "$command" -o Dir::Etc::sourcelist="$list/sources.list" -o Dir::Etc::sourceparts=- \
        -o Dir::Etc::preferences=/dev/null -o Dir::Etc::preferencesparts="$list/none" \
        -o APT::Default-Release= \
        -o Dir::State::lists="$list/lists" -o Dir::Cache="$list/cache" \
        -o Dir::State::status=/dev/null -o Acquire::Languages=none -o Acquire::Retries=3 \
        -o APT::Sandbox::User="$(id -un)" "$@"
}

update() {
    local suite=$1 main security options
    main=$(mirror "$codename")
    security=$(mirror "$codename-security")
    [[ $main ]] || die "apt knows no mirror of Debian $codename; add one and run apt-get update"
    options='[arch=amd64 target=Packages signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]'
    mkdir -p "$APT/$suite"/{lists/partial,cache,none}
    {
        echo "deb $options $main $suite main"
        [[ -z $security ]] || echo "deb $options $security $suite-security main"
    } >"$APT/$suite/sources.list"
    private "$suite" apt-get -qq update --error-on=any
}

# unpack SUITE FOLDER PACKAGE...
unpack() {
    local suite=$1 folder=$2 deb
    shift 2
    rm -rf "$folder" "$APT/debs"
    mkdir -p "$folder" "$APT/debs"
    (cd "$APT/debs" && private "$suite" apt-get -q download "$@")
    for deb in "$APT"/debs/*.deb; do
        dpkg-deb -x "$deb" "$folder"
    done
    rm -r "$APT/debs"
}

# Prints the packages that a package depends on and that match a pattern.
depends() {
    private "$codename" apt-cache depends "$1" | sed -n 's/^ *Depends: //p' | grep -E "$2"
}

fetch_firmware() {
    # Debian 12's OVMF cannot run under an SVSM.
    say "Downloading Debian 13's OVMF"
    update trixie
    unpack trixie "$APT/ovmf" ovmf
    publish "$APT/ovmf/usr/share/ovmf/OVMF.fd" "$LIB/OVMF.fd"
    rm -r "$APT/ovmf"
}

fetch_kernel() {
    local headers release rest common
    say "Downloading Debian's Linux 6.12"
    update "$codename"
    headers=$(depends "linux-headers-$flavour" '^linux-headers-6')
    release=${headers#linux-headers-}
    mapfile -t rest < <(depends "$headers" '^linux-(headers|kbuild)-')
    rm -rf "$LINUX"
    unpack "$codename" "$LINUX/root" "linux-image-$release" "$headers" "${rest[@]}"

    # Debian 12 keeps modules in /lib and Debian 13 in /usr/lib.
    ln -sr "$(find "$LINUX/root" -type d -path "*/lib/modules/$release")" "$LINUX/modules"
    ln -s "root/usr/src/$headers" "$LINUX/build"
    # The packaged makefile names /usr/src. Without vmlinux, kbuild needs no pahole.
    common=$(basename "$LINUX"/root/usr/src/linux-headers-*-common)
    sed -i "s|/usr/src/$common|\$(dir \$(realpath \$(lastword \$(MAKEFILE_LIST))))../$common|" \
        "$LINUX/build/Makefile"
    rm -f "$LINUX/build/vmlinux"
    publish "$LINUX/root/boot/vmlinuz-$release" "$LIB/vmlinuz"
    echo "$release" >"$LINUX/release"
}

fetch_source() {
    say "Downloading Linux's source, for its SGX selftests and checkpatch.pl"
    update "$codename"
    unpack "$codename" "$APT/source" linux-source-6.12
    mkdir "$APT/source/tree"
    tar -C "$APT/source/tree" --strip-components=1 --no-same-owner --wildcards \
        --no-wildcards-match-slash -xf "$APT/source/usr/src/linux-source-6.12.tar.xz" \
        '*/'{LICENSES,arch/x86/include,arch/x86/kernel/cpu/sgx,include/uapi,scripts} \
        '*/tools/'{arch/x86,build,include,scripts,testing/selftests}
    mv "$APT/source/tree" "$LINUX/source"
    rm -r "$APT/source"
}

# fetch_program PACKAGE PROGRAM
fetch_program() {
    [[ ! -x $TARGET/tools/debian/$2 ]] || return 0
    say "Downloading Debian's $1"
    update "$codename"
    unpack "$codename" "$APT/program" "$1"
    publish "$(find "$APT/program" -type f -path "*/bin/$2")" "$TARGET/tools/debian/$2"
    rm -r "$APT/program"
}

[[ -f $LIB/OVMF.fd ]] || fetch_firmware
[[ -f $LIB/vmlinuz && -f $LINUX/release ]] || fetch_kernel
[[ ${1:-} != test || -d $LINUX/source ]] || fetch_source
[[ ${1:-} != test ]] || fetch_program busybox-static busybox
[[ ${1:-} != test ]] || fetch_program docker-registry docker-registry
[[ ${1:-} != cluster ]] || fetch_program etcd-server etcd
