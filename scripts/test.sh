#!/bin/bash
# Runs the tests with cargo-nextest, and totals them. Needs build-tests.sh first. Arguments choose
# tests, as those of `cargo nextest list` do. Without any, the doctests run too.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

nextest=$(tool cargo-nextest 0.9.132 --no-default-features --features default-no-update)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Nextest takes a test that skips itself for passed, so `skip_test` and `skip` report here.
export NSGX_SKIPPED=$scratch/skipped
touch "$NSGX_SKIPPED" "$scratch/doctests"
status=0

say "Running the tests"
if (($# == 0)); then
    cargo test --locked --doc --no-fail-fast --color never | tee "$scratch/doctests" || status=$?
    sed -n 's/^test \(.*\) \.\.\. ignored.*/SKIPPED TEST: \1: ignored/p' "$scratch/doctests" >"$scratch/ignored"
fi
if [[ " $* " =~ \ --(run-|include-)?ignored[\ =] ]]; then
    export NEXTEST_PROFILE=${NEXTEST_PROFILE:-slow}
    touch "$scratch/ignored"
else
    "$nextest" nextest list --locked --run-ignored only -T oneline --color never "$@" |
        sed 's/.*/SKIPPED TEST: &: ignored/' >>"$scratch/ignored" || status=$?
fi
report=$TARGET/nextest/${NEXTEST_PROFILE:-default}/junit.xml
rm -f "$report"
"$nextest" nextest run --locked "$@" || status=$?

# count XPATH RESULT: how many of nextest's tests are such, plus how many doctests ended so.
count() {
    local tests=0
    [[ ! -f $report ]] || tests=$(xmllint --huge --xpath "count(//testcase[$1])" "$report")
    echo $((tests + $(grep -c "^test .* \.\.\. $2$" "$scratch/doctests" || true)))
}

passed=$(count 'not(failure or error)' ok)
failed=$(count 'failure or error' FAILED)
# What does not compile has no result.
((failed || !status)) || failed=1
sort -u -o "$NSGX_SKIPPED" "$NSGX_SKIPPED"
passed=$((passed - $(grep -c '^SKIPPED TEST: ' "$NSGX_SKIPPED" || true)))
echo
cat "$scratch/ignored" "$NSGX_SKIPPED" | tee "$scratch/all"
echo "$passed passed, $failed failed, $(wc -l <"$scratch/all") skipped"
exit "$status"
