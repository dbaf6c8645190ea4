#!/bin/bash
# Runs every lint, or only the named ones, and says which failed. Needs build-tests.sh first.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

DENY=(-- -D warnings)
CARGO_DENY=0.19.0

lint_format() {
    local manifest
    for manifest in Cargo.toml examples/*/Cargo.toml tests/{sealer,spinner,sdk/fortanix}/Cargo.toml; do
        cargo fmt --all --check --manifest-path "$manifest"
    done
}

lint_host() {
    cargo clippy -q --locked --all-targets "${DENY[@]}"
}

# One at a time: together they would share features, and only the monitor has an allocator.
lint_firmware() {
    local package
    for package in nsgx-monitor nsgx-hypervisor nsgx-hostile; do
        cargo clippy -q --locked --target x86_64-unknown-none -p "$package" "${DENY[@]}"
    done
}

lint_fuzz() {
    cargo clippy -q --locked --no-default-features -p nsgx-fuzz "${DENY[@]}"
}

# Licences, sources and duplicate crates. Duplicates are denied only in the monitor.
lint_crates() {
    local deny
    deny=$(tool cargo-deny "$CARGO_DENY")
    "$deny" --locked --workspace check -D warnings licenses sources
    "$deny" --locked --manifest-path monitor/kernel/Cargo.toml --target x86_64-unknown-none \
        --exclude-dev check -D warnings --config deny.toml bans
}

lint_verifier() {
    cargo clippy -q --locked --no-default-features -p nsgx "${DENY[@]}"
    cargo clippy -q --locked --no-default-features -p nsgx-attestation "${DENY[@]}"
    cargo clippy -q --locked --target x86_64-unknown-none -p nsgx-verify "${DENY[@]}"
    cargo clippy -q --locked --target wasm32-unknown-unknown -p nsgx-verify "${DENY[@]}"
}

lint_python() {
    local tools
    tools=$(python_tools)
    PYO3_PYTHON=$tools/python cargo clippy -q --locked -p nsgx-python "${DENY[@]}"
    "$tools/ruff" check -q --no-cache --extend-exclude target
    "$tools/ruff" format -q --no-cache --diff --exclude target --exclude '*.md'
    "$tools/mypy" --strict --cache-dir "$TARGET/lint/mypy" attestation/python/nsgx bench/verifier/from_python.py
}

lint_npm() {
    cd "$(npm_tools)"
    node_modules/.bin/eslint --max-warnings 0
    node_modules/.bin/tsc --noEmit
}

# An example is a workspace. What is in its folder `enclave` builds only for SGX.
lint_examples() {
    local manifest
    export CARGO_TARGET_DIR=$EXAMPLES_BUILD
    for manifest in examples/{key-vault,ra-tls,secrets}/Cargo.toml; do
        cargo clippy -q --locked --all-targets --manifest-path "$manifest" "${DENY[@]}"
    done
    for manifest in examples/*/enclave/Cargo.toml tests/{sealer,spinner,sdk/fortanix}/Cargo.toml; do
        enclave_cargo clippy -q --locked --release --manifest-path "$manifest" "${DENY[@]}"
    done
}

lint_guards() {
    scripts/guards.sh --check
}

lint_bench() {
    bench/apps/lint.sh
    # Its code is the same with either back end of the sev crate, and this one has fewer crates.
    cargo clippy -q --locked --no-default-features --features openssl -p bench-verifier "${DENY[@]}"
}

lint_shell() {
    local scripts
    mapfile -t scripts < <(find . -name target -prune -o -name '*.sh' -print)
    shellcheck -x .ci/run "${scripts[@]}"
}

lint_driver() {
    local source=$TARGET/linux/source probe=$TARGET/lint/probe
    make -s -j"$(nproc)" -C guest-driver lint KDIR="$TARGET/linux/build" LINUX_SOURCE="$source" \
        OUT="$TARGET/guest-driver"
    "$source/scripts/checkpatch.pl" --no-tree --quiet --show-types --file tests/guest/probe/*.c
    mkdir -p "$probe"
    cp -pu tests/guest/probe/* guest-driver/*.h "$probe"
    make -s -C "$TARGET/linux/build" M="$probe" C=2 CF=-Wsparse-error modules
}

# The C that is not the kernel's. cppcheck misses assignments in bench/micro's statement expressions.
lint_c() {
    local files
    mapfile -t files < <(find . \( -name target -o -name guest-driver -o -name probe \) -prune \
        -o -name '*.c' -print)
    cppcheck --quiet --error-exitcode=1 --enable=warning,performance,portability --inline-suppr \
        --library=gnu,posix -D_GNU_SOURCE -Itests/guest -Iguest-driver -Iattestation/c/include \
        -Itests/guest/checks -Ibench/meter -Ibench/apps -D'_Noreturn=__attribute__((noreturn))' \
        "${files[@]}"
}

ALL=(format shell c driver host firmware fuzz verifier python npm examples bench guards crates)
(($#)) || set -- "${ALL[@]}"
failed=()
for name; do
    declare -F "lint_$name" >/dev/null || die "there is no lint '$name'; there are: ${ALL[*]}"
    say "Lint: $name"
    # Not as a condition, which would turn `set -e` off inside the function.
    set +e
    (
        set -e
        "lint_$name"
    )
    status=$?
    set -e
    ((status == 0)) || failed+=("$name")
done
((${#failed[@]} == 0)) || die "these lints failed: ${failed[*]}"
