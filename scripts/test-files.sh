#!/bin/bash
# Runs the slow tests of shared folders, after installing the outside suites that judge them.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

JUDGES=$TARGET/judges

apt_install acl libacl1-dev
for crate in pjdfstest@0.2.2 fsx@0.3.2; do
    [[ ! -x $JUDGES/bin/${crate%@*} ]] || continue
    say "Building $crate"
    cargo install --locked --root "$JUDGES" --target-dir "$JUDGES/build" "$crate"
done
rm -rf "$JUDGES/build"
NEXTEST_TEST_THREADS=1 exec scripts/test.sh --test run_files_suites -- --ignored "$@"
