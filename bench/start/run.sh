#!/bin/bash
# run.sh [--quick]: times a cached image and `nsgx exec` against `nsgx run -- true`, and prints lines
# "NAME NUMBER". The image has 1 GiB in 50,000 files. Each figure is a median, and the kinds take turns.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"
# shellcheck source=packaging/image-lib.sh
. packaging/image-lib.sh

if [[ ${1:-} == --quick ]]; then rounds=1 files=50; else rounds=3 files=50000; fi
apt_install umoci >&2
mkdir -p "$TARGET/bench"
scratch=$(mktemp -d "$TARGET/bench/start.XXXXXX")
export XDG_CACHE_HOME=$scratch/cache XDG_STATE_HOME=$scratch/state PATH=$TARGET/release:$PATH
trap 'nsgx stop bench 2>/dev/null; rm -rf "$scratch"' EXIT
mkdir -p "$scratch/work"
cd "$scratch/work"

add_program tree /usr/bin/true bin/true
for folder in {1..50}; do
    mkdir "tree/$folder"
    head -c $((files * 21475 / 50)) /dev/urandom | split -b 21475 -a 4 - "tree/$folder/"
done
new_image layout:large tree --config.cmd true
rm -r tree

# timed NAME COMMAND...
timed() {
    local start=$EPOCHREALTIME
    "${@:2}" </dev/null >&2
    echo "$1 $start $EPOCHREALTIME"
}

run=(nsgx run --platform emulator --timeout 900)
{
    timed import "${run[@]}" --oci layout --print-command 2>/dev/null
    for ((round = 0; round < rounds; round++)); do
        timed boot "${run[@]}" -- true
        timed image "${run[@]}" --oci layout
    done
    "${run[@]}" --name bench --detach
    for ((round = 0; round < 3 * rounds; round++)); do timed exec nsgx exec bench -- true; done
} | LC_ALL=C awk '{ gsub(",", "."); print $1, $3 - $2 }' | LC_ALL=C sort -k 1,1 -k 2n | LC_ALL=C awk '
    { times[$1, ++count[$1]] = $2 }
    END {
        for (name in count) printf "start.%s.seconds %.3f\n", name, median[name] = times[name, (count[name] + 1) / 2]
        printf "start.image.ratio %.3f\nstart.exec.ratio %.3f\n", median["image"] / median["boot"], median["exec"] / median["boot"]
    }'
