#!/bin/bash
# Takes each guard of tests/guards.txt out of a copy of the monitor, and wants a test to fail.
# With --check it only sees that each guard is still there. Any other word picks guards by name.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

COPY=$TARGET/guards/source
export CARGO_TARGET_DIR=$TARGET/guards/build

cargo_test() {
    (cd "$COPY" && timeout 900 cargo test -q --locked -p nsgx-monitor-model -p nsgx-sgx -p nsgx-crypto "$@")
}

# Prints the first test that fails, if any. A panic on two of shuttle's threads aborts them all.
first_failure() {
    local output
    output=$(cargo_test "$@" 2>&1) || sed -n 's/ --- FAILED$//p; $a the tests aborted' <<<"$output" | sed -n 1p
}

# Builds the copy's monitor, and prints the name of a test of hostile.rs if that fails with it.
vm_failure() {
    (cd "$COPY" && build_firmware nsgx-monitor) 2>"$TARGET/guards/log" || die "see $TARGET/guards/log"
    cp -aT "$LIB" "$TARGET/guards/lib"
    cp "$CARGO_TARGET_DIR/x86_64-unknown-none/firmware/nsgx-monitor" "$TARGET/guards/lib/monitor.elf"
    CARGO_TARGET_DIR=$TARGET NSGX_TEST_LIB=$TARGET/guards/lib \
        cargo test -q --locked --test hostile -- --exact "$1" &>"$TARGET/guards/log" || echo "$1"
}

if [[ ${1-} != --check ]]; then
    mkdir -p "$COPY"
    git ls-files -z | tar --null -T - -c | tar -x --touch -C "$COPY"
    cargo_test --tests >/dev/null || die "the tests fail with every guard in place"
fi

mapfile -t lines < <(grep -v '^#\|^$' tests/guards.txt)
missed=0 tried=0
for ((at = 0; at < ${#lines[@]}; at += 4)); do
    name=${lines[at]} file=monitor/${lines[at + 1]} old=${lines[at + 2]} new=${lines[at + 3]}
    [[ $(grep -cF -- "$old" "$file") == 1 ]] || die "$name: $file must have '$old' once"
    [[ $name == *"${1-}"* ]] || continue
    tried=$((tried + 1))
    [[ $name != *:* || -z $(vm_failure "${name#*: }") ]] || die "${name#*: } fails with every guard in place"
    source=$(<"$file")
    printf '%s\n' "${source/"$old"/"$new"}" >"$COPY/$file"
    if [[ $name == *:* ]]; then
        failure=$(vm_failure "${name#*: }")
    else
        suites=(--test monitor)
        [[ $file == monitor/core/* ]] || suites+=(--test machine)
        [[ $file != monitor/crypto/* ]] || suites=(--test answers)
        cargo_test "${suites[@]}" --no-run 2>"$TARGET/guards/log" || die "$name: see $TARGET/guards/log"
        failure=$(first_failure "${suites[@]}")
    fi
    cp "$file" "$COPY/$file"
    printf '%-52s %s\n' "${name%:*}" "${failure:-NO TEST FAILED}"
    [[ $failure ]] || missed=$((missed + 1))
done
[[ ${1-} == --check ]] || ((tried)) || die "no guard's name has '${1-}'"
((missed == 0)) || die "no test needs $missed of the guards"
