#!/bin/bash
# Builds the verifier's Python wheel and its npm package, or only the named one, into target/bindings.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
lock bindings

OUT=$TARGET/bindings
VERSION=$(project_version)

build_python() {
    local tools
    say "Building the Python wheel"
    tools=$(python_tools)
    rm -rf "$OUT/python"
    "$tools/maturin" build -q --locked --release -m attestation/python/Cargo.toml -i "$tools/python" -o "$OUT/python"
}

build_npm() {
    local work
    say "Building the npm package"
    rustup target list --installed | grep -x wasm32-unknown-unknown >/dev/null ||
        rustup target add wasm32-unknown-unknown
    cargo rustc --locked --profile portable --target wasm32-unknown-unknown -p nsgx-verify --crate-type cdylib
    work=$(npm_tools)
    rm -rf "$OUT/npm" "$work/dist"
    mkdir -p "$OUT/npm"
    (
        cd "$work"
        node_modules/.bin/tsc
        cp "$TARGET/wasm32-unknown-unknown/portable/nsgx_verify.wasm" dist
        npm pkg set version="$VERSION"
        npm pkg delete devDependencies
        npm pack --silent --pack-destination "$OUT/npm" >/dev/null
    )
}

build_parts 'python npm' "$@"
