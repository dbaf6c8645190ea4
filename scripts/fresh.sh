#!/bin/bash
# Keeps tests from running what was built from other sources than today's.
#
#   fresh.sh PATH...               fails, and says what to run, if anything at these paths under
#                                  target/ is stale
#   fresh.sh --record PART START   notes the sources of a part, whose build began at that time
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

RECORDS=$TARGET/fresh
# Each part, the script that builds it and what it makes, in the order of building.
PARTS='command build release/nsgx
sdk build lib/nsgx/sdk
monitor build lib/nsgx/monitor.elf
emulator build lib/nsgx/emulator.bin
driver build guest-driver
initrd build lib/nsgx/initrd.img
key-vault build-examples examples/key-vault.sgxs
ra-tls build-examples examples/ra-tls.sgxs
moving-vault build-examples examples/moving-vault.elf
secrets build-examples examples/vault-secret.elf
python build-bindings bindings/python
npm build-bindings bindings/npm
guest build-tests tests/guest
micro build-tests tests/micro
sealer build-tests tests/sealer.sgxs
spinner build-tests tests/spinner.sgxs
hostile build-tests tests/hostile.bin
second-monitor build-tests tests/rebuilt'

# Adds the files that cargo says a program was compiled from, and those that it leaves unsaid.
add_crate() {
    local words=()
    # shellcheck disable=SC2162 # cargo escapes spaces with backslashes
    [[ ! -f target/$1.d ]] || read -a words <"target/$1.d"
    sources+=("${words[@]:1}" Cargo.{toml,lock} .cargo {[!t]*,tests}/{,*/}Cargo.toml)
}

add_sources() {
    local firmware=x86_64-unknown-none/firmware
    case $1 in
    # A plain `cargo build --release` replaces the command.
    command) add_crate release/nsgx && products+=(target/release/nsgx) ;;
    sdk)
        add_crate release/libnsgx_verify && add_crate release/nsgx-secrets
        sources+=(sdk-patches guest-driver/uapi attestation/{c,src})
        ;;
    monitor | second-monitor) add_crate $firmware/nsgx-monitor ;;
    emulator) add_crate $firmware/nsgx-hypervisor ;;
    driver) sources+=(guest-driver) ;;
    initrd)
        add_crate firmware/nsgx-guest && add_sources sdk && add_sources driver
        products+=(target/guest-driver/nsgx.ko target/lib/nsgx/sdk/lib)
        ;;
    key-vault) sources+=(examples/key-vault) ;;
    ra-tls) sources+=(examples/{ra-tls,key-vault} attestation/enclave-tls) ;;
    moving-vault) sources+=(examples/{moving-vault,key-vault,secrets/settings} attestation/{data,enclave-tls,src}) ;;
    secrets) sources+=(examples/{secrets,key-vault/evidence} secrets/{client,protocol} attestation/enclave-tls) ;;
    python) sources+=(attestation/{data,src,python/{nsgx,src,*.toml}}) ;;
    npm) sources+=(attestation/{c,data,src,npm/{src,*.json}}) ;;
    guest) sources+=(tests/guest guest-driver/{uapi,*.h}) ;;
    micro) sources+=(bench/{micro,meter} tests/guest sdk-patches/quote guest-driver/uapi) ;;
    sealer) sources+=(tests/sealer examples/key-vault/evidence) ;;
    spinner) sources+=(tests/spinner) ;;
    hostile) add_crate $firmware/nsgx-hostile ;;
    esac
}

# files ACTION PATH...: applies an action of `find` to the files there that a build can read.
files() {
    local action
    read -ra action <<<"$1"
    find "${@:2}" -name target -prune -o -type f ! -name '.*' ! -name '*~' ! -name '*.md' \
        "${action[@]}" 2>/dev/null || true
}

# Contents count and dates don't, so that a rebase or a change that was undone costs no build.
checksums() {
    # Cargo's paths are absolute, so those in a copy of target/ are another checkout's.
    pwd -P
    files '-exec cksum {} +' "${sources[@]}" "${products[@]}" | LC_ALL=C sort -u
}

is_wanted() {
    local path
    for path in "${wanted[@]}"; do
        [[ -z $path || $1/ == "$path"/* || $path == "$1"/* ]] && return
    done
    return 1
}

wanted=("$@") commands='' last=''
while read -r part script output; do
    sources=(rust-toolchain.toml scripts/{lib,"$script"}.sh) products=()
    if [[ ${1-} == --record && $2 == "$part" ]]; then
        add_sources "$part"
        mkdir -p "$RECORDS"
        checksums >"$RECORDS/$part"
        # The build may have read a file before it changed.
        [[ -z $(files "-newerct @$3 -print" "${sources[@]}") ]] || rm "$RECORDS/$part"
        exit
    elif [[ ${1-} != --record && -e target/$output ]] && is_wanted "$output"; then
        add_sources "$part"
        [[ -f $RECORDS/$part && $(checksums) == "$(<"$RECORDS/$part")" ]] && continue
        [[ $script == "$last" ]] || commands+="${last:+ && }scripts/$script.sh"
        commands+=" $part" last=$script
    fi
done <<<"$PARTS"
[[ ${1-} != --record ]] || die "scripts/fresh.sh does not list the part '$2'"
[[ -z $commands ]] || die "the sources have changed since the last build; run: $commands"
