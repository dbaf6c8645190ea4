#!/bin/bash
# Prints the size of the trusted base: the monitor's lines, its unsafe lines and its dependencies.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# A line counts unless it is blank, a comment or a test's. All assembly is unsafe, and so is each
# line from the word `unsafe` to the brace that closes it.
# shellcheck disable=SC2016 # awk expands these
find abi/src monitor/{core,crypto,kernel,sgx}/src \( -name '*.rs' -o -name '*.s' \) ! -name tests.rs -print0 | sort -z |
    xargs -0 awk '
    FNR == 1 { part = FILENAME; sub(/\/src\/.*/, "", part); in_tests = depth = 0 }
    /^#\[cfg\(test\)\]/ { in_tests = 1 }
    in_tests || /^ *(\/\/|$)/ { next }
    {
        inside = depth > 0 || /(^|[ (&!])unsafe /
        if (inside) depth += gsub(/\{/, "{") - gsub(/\}/, "}")
        if (depth < 0) depth = 0
        is_unsafe = inside || FILENAME ~ /\.s$/
        if (!lines[part]++) parts[++count] = part
        unsafe[part] += is_unsafe; lines["all"]++; unsafe["all"] += is_unsafe
        assembly += FILENAME ~ /\.s$/
    }
    END {
        parts[++count] = "all"
        printf "%-16s %6s %6s\n", "", "lines", "unsafe"
        for (i = 1; i <= count; i++) printf "%-16s %6d %6d\n", parts[i], lines[parts[i]], unsafe[parts[i]]
        printf "%.1f%% of the lines are unsafe; %d of those are in assembly files\n",
            100 * unsafe["all"] / lines["all"], assembly
    }'

crates=$(cargo tree --locked -q -p nsgx-monitor --target x86_64-unknown-none -e normal,no-proc-macro \
    --prefix none | awk '$1 !~ /^nsgx/ { print $1, $2 }' | sort -u)
printf '\n%d crates are compiled into it:\n' "$(wc -l <<<"$crates")"
paste -sd, <<<"$crates" | sed 's/,/, /g' | fold -sw 100
