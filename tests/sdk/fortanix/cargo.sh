#!/bin/bash
# cargo.sh COMMAND [OPTION]...: runs cargo on this crate, with the Fortanix tools on PATH.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../../scripts/lib.sh"

CARGO_TARGET_DIR=$EXAMPLES_BUILD \
    enclave_cargo "$1" --locked --release --manifest-path tests/sdk/fortanix/Cargo.toml "${@:2}"
