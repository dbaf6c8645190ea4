#!/bin/bash
# scripts/profile.sh [OPTION OF nsgx run]... -- PROGRAM [ARGUMENT]...
# Runs a benchmark from target/bench, and lists the functions that its measured instructions were in.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

options=()
while (($#)) && [[ $1 != -- ]]; do
    options+=("$1")
    shift
done
(($# > 1)) || die "usage: $0 [OPTION OF nsgx run]... -- PROGRAM [ARGUMENT]..."
OUT=$TARGET/bench/profile
mkdir -p "$OUT"

# shellcheck disable=SC2016 # the guest's shell expands these
"$TARGET/release/nsgx" run --platform emulator --state "$TARGET/bench/state" --timeout 1800 \
    --emulator meter=instructions --emulator profile=on --env NSGX_METER=instructions \
    --dir "$TARGET/bench" --stats "$OUT/stats.json" "${options[@]}" \
    -- sh -c '"$@" && cat /proc/kallsyms >profile/kallsyms' sh "${@:2}" </dev/null

# Symbols and samples, as "VMPL ADDRESS KIND VALUE". Sorted, each sample follows its symbol.
list() {
    echo "0 0000000000000000 0 enclave"
    echo "1 0000000000000000 0 application"
    # The monitor's boot code has low addresses, as enclaves do.
    nm -C "$LIB/monitor.elf" | sed -n 's/^\(f[0-9a-f]*\) [tT] /0 \1 0 monitor: /p'
    sed -n 's/^\(f[0-9a-f]*\) [tT] \([^\t]*\)\t\[nsgx\]/1 \1 0 driver: \2/p;t
        s/^\(f[0-9a-f]*\) [tT] /1 \1 0 linux: /p' "$OUT/kallsyms"
    sed -n 's/.*"profile\.vmpl\(.\)\.\([0-9a-f]*\)": \([0-9]*\).*/\1 \2 1 \3/p' "$OUT/stats.json"
}

list | LC_ALL=C sort | awk '
    $3 == 0 { name = substr($0, 22) }
    $3 == 1 { samples[name] += $4; total += $4 }
    END {
        for (name in samples) if (split(name, words, ": ") > 1) samples_of[words[1] ", in all"] += samples[name]
        for (name in samples_of) samples[name] = samples_of[name]
        for (name in samples) printf "%5.1f%%  %s\n", 100 * samples[name] / total, name
    }
' | sort -rn | awk '$1 + 0 >= 0.3'
