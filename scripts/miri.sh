#!/bin/bash
# Runs under Miri what it can run of the monitor: no assembly, and nothing that signs.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

if ! cargo +nightly miri --version &>/dev/null; then
    say "Installing Miri"
    rustup toolchain list | grep -q '^nightly-x86' || rustup toolchain install nightly --no-self-update --profile minimal
    rustup component add --toolchain nightly miri rust-src
fi
# This code has no `unsafe`, and the checks that are left out would walk all the tables at each use.
MIRIFLAGS="-Zmiri-many-seeds=0..${1:-8} -Zmiri-disable-stacked-borrows -Zmiri-disable-validation" \
    cargo +nightly miri test --locked -p nsgx-monitor-model --test weak_memory
