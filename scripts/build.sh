#!/bin/bash
# Builds target/release/nsgx and what it needs in target/lib/nsgx, or only the named parts.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

FIRMWARE=$TARGET/x86_64-unknown-none/firmware

# Together, so that they share their compiled dependencies.
build_host_crates() {
    cargo build --locked --release -p nsgx -p nsgx-verify -p nsgx-secrets-helper
}

build_command() {
    say "Building the nsgx command"
    build_host_crates
}

build_sdk() {
    say "Building the libraries for SDKs"
    lock sdk
    build_host_crates
    # These flags replace the monitor's: an enclave is position-independent.
    CARGO_ENCODED_RUSTFLAGS='--cfg=sha2_backend="soft"' cargo rustc --locked \
        --profile portable --target x86_64-unknown-none -p nsgx-verify --crate-type staticlib
    make -s -C sdk-patches
}

build_monitor() {
    say "Building the monitor"
    lock monitor
    build_firmware nsgx-monitor
    publish "$FIRMWARE/nsgx-monitor" "$LIB/monitor.elf"
}

build_emulator() {
    say "Building the emulator"
    build_firmware nsgx-hypervisor
    objcopy -O binary "$FIRMWARE/nsgx-hypervisor" "$FIRMWARE/emulator.bin"
    publish "$FIRMWARE/emulator.bin" "$LIB/emulator.bin"
}

build_driver() {
    say "Building the guest's driver"
    make -s -j"$(nproc)" -C guest-driver KDIR="$TARGET/linux/build" OUT="$TARGET/guest-driver"
}

# add_modules GROUP MODULE...: puts stock modules in the initrd, each after those that it needs.
add_modules() {
    local group=$1 module file needs
    shift
    mkdir -p "$tree/modules/$group"
    for module; do
        [[ " ${added[*]} " != *" $module "* ]] || continue
        file=$(find "$TARGET/linux/modules/" -name "${module//[-_]/[-_]}.ko.xz")
        if [[ -z $file ]]; then
            grep -q "/${module//[-_]/[-_]}.ko" "$TARGET/linux/modules/modules.builtin" ||
                die "the guest's kernel has no module $module"
            continue
        fi
        IFS=, read -ra needs <<<"$(PATH=$PATH:/sbin modinfo -F depends "$file")"
        add_modules "$group" "${needs[@]}"
        added+=("$module")
        xz -dc "$file" >"$tree/modules/$group/$(printf %02d ${#added[@]})-$module.ko"
    done
}

build_initrd() {
    say "Building the guest's init and initrd"
    lock initrd
    local tree=$TARGET/initrd/tree added=()
    cargo rustc --locked --profile firmware -p nsgx-guest -- \
        -C target-feature=+crt-static -C relocation-model=static -C strip=symbols
    rm -rf "$tree"
    mkdir -p "$tree/modules/nsgx"
    cp "$TARGET/firmware/nsgx-guest" "$tree/init"
    objcopy --strip-debug "$TARGET/guest-driver/nsgx.ko" "$tree/modules/nsgx/nsgx.ko"
    [[ -d $LIB/sdk ]] || die "the initrd needs the part 'sdk'; build that first"
    install -Dt "$tree/libraries" "$LIB"/sdk/lib/{*.so.1,libdcap_quoteprov.so,libnsgx_{entry,vendor}.so}
    add_modules virtio_net virtio_net
    add_modules overlay overlay
    # The quote service asks it whose a client is.
    add_modules tcp_diag tcp_diag
    # The kernel would ask modprobe for the ciphers, and the initrd has none.
    add_modules sev-guest ghash-generic gcm sev-guest
    # Not compressed: under emulation, copying is faster than unpacking.
    find "$tree" -exec touch -d @0 {} +
    (cd "$tree" && find . | LC_ALL=C sort | cpio --quiet --reproducible -o -H newc -R 0:0) \
        >"$TARGET/initrd/initrd.img"
    publish "$TARGET/initrd/initrd.img" "$LIB/initrd.img"
}

build_parts 'command sdk monitor emulator driver initrd' "$@"
