#!/bin/bash
# Installs the host tools that are missing. With `test`, also those that only tests and lints use.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

apt_install build-essential ca-certificates cpio curl debian-archive-keyring kmod libcap-ng-dev \
    libelf-dev libssl-dev openssl pkg-config qemu-system-x86 xz-utils zstd
if [[ ${1:-} == test ]]; then
    apt_install chromium cppcheck dosfstools gdb git libxml2-utils musl-tools perl shellcheck \
        skopeo sparse sqlite3 umoci
fi

command -v rustup >/dev/null ||
    die "rustup is missing; get it from https://rustup.rs (on Debian 13: apt-get install rustup)"
if ! RUSTUP_AUTO_INSTALL=0 rustup target list --installed 2>/dev/null | grep -qx x86_64-unknown-none ||
    ! cargo clippy --version &>/dev/null || ! cargo fmt --version &>/dev/null; then
    channel=$(sed -n 's/^channel = "\(.*\)"/\1/p' rust-toolchain.toml)
    say "Installing Rust $channel"
    rustup toolchain install "$channel" --no-self-update --profile minimal \
        --component clippy,rustfmt --target x86_64-unknown-none
fi
