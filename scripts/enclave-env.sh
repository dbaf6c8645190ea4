# shellcheck shell=bash
# Source this after `make demo`. It puts this checkout's programs on PATH, and has cargo build for
# Fortanix's enclave target.

nsgx_root=$(cd "$(dirname "${BASH_SOURCE[0]:-$0}")/.." && pwd)
PATH=$nsgx_root/target/release:$nsgx_root/target/fortanix/bin:$nsgx_root/target/examples:$PATH
# Only this toolchain has been given the target.
RUSTUP_TOOLCHAIN=$(sed -n 's/^channel = "\(.*\)"/\1/p' "$nsgx_root/rust-toolchain.toml")
export RUSTUP_TOOLCHAIN CARGO_BUILD_TARGET=x86_64-fortanix-unknown-sgx

# Where rustup lacks the target, install-fortanix.sh leaves the standard library's source.
if [[ -d $nsgx_root/target/fortanix/std ]]; then
    export RUSTC_BOOTSTRAP=1 CARGO_UNSTABLE_BUILD_STD=std,panic_unwind
    export __CARGO_TESTS_ONLY_SRC_ROOT=$nsgx_root/target/fortanix/std/lib/rustlib/src/rust/library
    export CARGO_ENCODED_RUSTFLAGS=-L$nsgx_root/target/fortanix/std/unwind
fi
unset nsgx_root
