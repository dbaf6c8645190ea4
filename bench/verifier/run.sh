#!/bin/bash
# run.sh [--quick]: times the verifier beside each build of the sev crate, and from Python, and prints lines
# "NAME NUMBER". A speedup is over the fastest of them, in the process in which the two took turns.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

scripts/build-bindings.sh python
tools=$(python_tools)
"$tools/pip" install -q --no-index --upgrade --target "$TARGET/bench/python" "$TARGET"/bindings/python/*.whl >&2

for backend in rustcrypto openssl; do
    cargo run -q --locked --release -p bench-verifier \
        --target-dir "$TARGET/bench/verifier" --no-default-features --features "$backend" -- "$@"
    PYTHONPATH=$TARGET/bench/python "$tools/python" bench/verifier/from_python.py tests/fixtures
done | awk '
    !($1 in least) { names[++count] = $1; least[$1] = $2 }
    $2 < least[$1] { least[$1] = $2 }
    END {
        for (i = 1; i <= count; i++) print names[i], least[names[i]]
        cached = "verifier.evidence.cached."
        printf "python.ratio %.2f\n", least[cached "python.microseconds"] / least[cached "nsgx.microseconds"]
    }'
