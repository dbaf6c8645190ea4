#!/bin/bash
# Builds and signs the examples, or only the named ones, into target/examples.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
scripts/install-fortanix.sh
lock examples

OUT=$TARGET/examples
# Not in OUT, which guests are shown.
KEY=$EXAMPLES_BUILD/signing-key.pem
export CARGO_TARGET_DIR=$EXAMPLES_BUILD

# host_programs EXAMPLE PROGRAM...
host_programs() {
    local program
    cargo build --locked --manifest-path "examples/$1/Cargo.toml"
    for program in "${@:2}"; do
        publish "$CARGO_TARGET_DIR/debug/$program" "$OUT/$program"
    done
}

# enclave EXAMPLE NAME [OPTION OF ftxsgx-elf2sgxs]...: makes NAME.sgxs and its SIGSTRUCT, NAME.sig.
enclave() {
    local name=$2 built=$CARGO_TARGET_DIR/x86_64-fortanix-unknown-sgx/release/$2
    enclave_cargo build --locked --release --manifest-path "examples/$1/enclave/Cargo.toml"
    [[ -x $OUT/sign-enclave ]] || host_programs key-vault sign-enclave
    if [[ ! -f $KEY ]]; then
        openssl genrsa -3 -out "$KEY.new" 3072
        mv "$KEY.new" "$KEY"
    fi
    "$TARGET/fortanix/bin/ftxsgx-elf2sgxs" "$built" "${@:3}" --output "$built.sgxs"
    "$OUT/sign-enclave" "$KEY" "$built.sgxs" "$built.sig" >"$built.mrenclave"
    publish "$built" "$OUT/$name.elf"
    for kind in sgxs sig mrenclave; do
        publish "$built.$kind" "$OUT/$name.$kind"
    done
}

build_key-vault() {
    say "Building the key vault, its client and the signing tool"
    host_programs key-vault vault-client sign-enclave
    enclave key-vault key-vault --heap-size 0x100000 --stack-size 0x20000 --threads 3
}

build_ra-tls() {
    say "Building the RA-TLS enclave and its client"
    host_programs ra-tls release-secret
    enclave ra-tls ra-tls --heap-size 0x200000 --stack-size 0x40000 --threads 1
}

# unconfigured EXAMPLE NAME: makes NAME.elf, for examples/secrets/configure.sh to finish.
unconfigured() {
    enclave_cargo build --locked --release --manifest-path "examples/$1/enclave/Cargo.toml"
    publish "$CARGO_TARGET_DIR/x86_64-fortanix-unknown-sgx/release/$2" "$OUT/$2.elf"
}

build_moving-vault() {
    say "Building the vault that moves secrets"
    unconfigured moving-vault moving-vault
}

build_secrets() {
    say "Building the enclave that gets a secret from Vault"
    unconfigured secrets vault-secret
}

build_parts 'key-vault ra-tls moving-vault secrets' "$@"
