#!/bin/bash
# Runs the benchmarks, or only the named runs or suites, after `make`. See --help.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# Or the suites' Makefiles would get SGX_SDK as it was typed, which may be a relative path.
unset MAKEFLAGS
if [[ ${SGX_SDK:-} ]]; then
    SGX_SDK=$(realpath -e "$SGX_SDK") || die "SGX_SDK should name the folder of Intel's SDK"
    export SGX_SDK
    if [[ ${SGX_RUNTIME:-} ]]; then
        [[ -e $SGX_RUNTIME/libsgx_urts.so.2 ]] || die "SGX_RUNTIME has no libsgx_urts.so.2"
        SGX_RUNTIME=$(realpath -e "$SGX_RUNTIME")
        export SGX_RUNTIME
    fi
else
    say "Skipping Intel's SDK, as SGX_SDK is not set"
fi
if [[ ${GRAMINE:-} ]]; then
    [[ -x $GRAMINE/bin/gramine-sgx ]] || die "GRAMINE should name Gramine's prefix, such as /usr"
    GRAMINE=$(realpath -e "$GRAMINE")
    export GRAMINE
else
    say "Skipping Gramine, as GRAMINE is not set"
fi
say "Building the benchmarks' runner"
cargo build -q --locked -p nsgx-bench
exec "$TARGET/debug/nsgx-bench" "$@"
