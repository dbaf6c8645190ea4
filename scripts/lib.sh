# shellcheck shell=bash
# What every script shares. Sourcing it moves to the root of the checkout.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
ROOT=$PWD
TARGET=$ROOT/target
# shellcheck disable=SC2034 # used by the scripts that source this one
LIB=$TARGET/lib/nsgx
# The examples share one folder, so that what they have in common is compiled once.
# shellcheck disable=SC2034
EXAMPLES_BUILD=$TARGET/examples-build

# Scripts and tests look for what cargo builds under target/.
export CARGO_TARGET_DIR=$TARGET
# rustup's installer changes PATH only for new shells.
command -v cargo >/dev/null || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

# Installs those of the named Debian packages that are missing.
apt_install() {
    local package missing=() root=()
    command -v dpkg-query >/dev/null || die "this is not Debian; the build needs Debian 12 or 13"
    for package; do
        [[ $(dpkg-query -Wf '${db:Status-Status}\n' "$package" 2>/dev/null | grep -cx installed) != 0 ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    say "Installing ${missing[*]}"
    if ((EUID != 0)); then
        command -v sudo >/dev/null ||
            die "no sudo here; as root, run: apt-get install ${missing[*]}"
        root=(sudo)
    fi
    # A broken third-party source fails the update but not the install.
    "${root[@]}" apt-get -qq update || true
    "${root[@]}" env DEBIAN_FRONTEND=noninteractive \
        apt-get -q -o DPkg::Lock::Timeout=300 install -y --no-install-recommends "${missing[@]}"
}

# Prints the name of this machine's Debian release.
codename() {
    sed -n 's/^VERSION_CODENAME=//p' /etc/os-release
}

# Prints the address that this machine's apt uses for a Debian suite.
mirror() {
    # shellcheck disable=SC2016 # apt expands these
    local format='$(REPO_URI)' found
    found=$(apt-get indextargets --format "$format" 'Origin: Debian' "Codename: $1")
    # Before the first `apt-get update` only the configuration is known.
    [[ $found ]] || found=$(apt-get indextargets --no-release-info --format "$format" \
        "Release: $1" 'Component: main')
    head -n 1 <<<"$found"
}

# Copies a file unless the copy is the same. A reader never sees half of it.
publish() {
    cmp -s "$1" "$2" && return
    mkdir -p "$(dirname "$2")"
    cp "$1" "$2.$$"
    mv "$2.$$" "$2"
}

# Waits until no other run of the calling script holds the named lock.
lock() {
    mkdir -p "$TARGET/locks"
    exec 9>"$TARGET/locks/$1"
    flock 9
}

project_version() { sed -n '/^\[workspace.package\]/,/^$/s/^version = "\(.*\)"/\1/p' Cargo.toml; }

# conda_install NAME=VERSION FOLDER: unpacks one package of conda-forge.
conda_install() {
    micromamba create -q -y --root-prefix "$2.build" -p "$2" --always-copy \
        --override-channels -c conda-forge --no-deps "$1" >&2 && rm -rf "$2.build"
}

# tool NAME VERSION [OPTION OF cargo install]...: prints the path of a crate's program, after
# installing it if need be. conda-forge's build saves minutes where micromamba is at hand.
tool() (
    set -e
    folder=$TARGET/tools/$1-$2
    lock "$1"
    if [[ ! -x $folder/bin/$1 ]] && command -v micromamba >/dev/null; then
        conda_install "$1=$2" "$folder" || rm -rf "$folder"
    fi
    if [[ ! -x $folder/bin/$1 ]]; then
        say "Building $1 (a few minutes)"
        CARGO_INCREMENTAL=0 CARGO_PROFILE_DEV_DEBUG=0 cargo install -q --locked --debug \
            --root "$folder" --target-dir "$folder.build" "$1@$2" "${@:3}"
    fi
    rm -rf "$folder.build"
    echo "$folder/bin/$1"
)

# Prints the folder of maturin, ruff and mypy, after installing them if need be.
python_tools() (
    set -e
    folder=$TARGET/tools/python
    lock python-tools
    if ! cmp -s attestation/python/tools.txt "$folder/tools.txt"; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv >&2
        python3 -m venv --clear "$folder"
        "$folder/bin/pip" install -q --disable-pip-version-check -r attestation/python/tools.txt >&2
        cp attestation/python/tools.txt "$folder"
    fi
    echo "$folder/bin"
)

# Prints the folder of a new copy of the npm package's source, which has TypeScript and ESLint.
npm_tools() (
    set -e
    folder=$TARGET/tools/npm
    lock npm-tools
    command -v npm >/dev/null || apt_install nodejs npm >&2
    mkdir -p "$folder"
    cmp -s attestation/npm/package-lock.json "$folder/package-lock.json" || rm -rf "$folder/node_modules"
    rm -rf "${folder:?}"/{src,tests}
    cp -r attestation/npm/. "$folder"
    [[ -x $folder/node_modules/.bin/tsc ]] || npm ci --silent --ignore-scripts --prefix "$folder" >&2
    echo "$folder"
)

# build_parts 'PART...' [PART]...: calls build_PART for each named part, or else for all of the
# list, and has fresh.sh note what it was built from.
build_parts() {
    local all=$1 parts=("${@:2}") part start
    ((${#parts[@]})) || read -ra parts <<<"$all"
    for part in "${parts[@]}"; do
        [[ " $all " == *" $part "* ]] || die "there is no part '$part'; there are: $all"
        start=$(date +%s.%N)
        # A build that fails may have replaced half of the part.
        rm -f "$TARGET/fresh/$part"
        "build_$part"
        scripts/fresh.sh --record "$part" "$start"
    done
}

# build_firmware PACKAGE [CARGO OPTION]...: builds a bare-metal crate. No path of this machine gets
# into it, so the same source and compiler give the same launch digest anywhere.
build_firmware() {
    local cargo_home=${CARGO_HOME:-$HOME/.cargo} flags registry commit
    commit=$(rustc -vV | sed -n 's/^commit-hash: //p')
    flags="'--remap-path-prefix=$(rustc --print sysroot)/lib/rustlib/src/rust=/rustc/$commit'"
    # A registry's folder is named after its address, and exists only after the first download.
    [[ -d $cargo_home/registry/src ]] || cargo tree --locked -q -p "$1" >/dev/null
    for registry in "$cargo_home"/registry/src/*; do
        flags+=",'--remap-path-prefix=$registry=/crates'"
    done
    flags+=",'--remap-path-prefix=$ROOT=/nsgx'"
    env -u RUSTFLAGS -u CARGO_ENCODED_RUSTFLAGS cargo build --locked --profile firmware \
        --target x86_64-unknown-none --config "target.x86_64-unknown-none.rustflags=[$flags]" -p "$@"
}

# enclave_cargo COMMAND [OPTION]...: runs cargo for the Fortanix target, after install-fortanix.sh.
enclave_cargo() (
    # shellcheck source=/dev/null
    . "$ROOT/scripts/enclave-env.sh"
    cargo "$@"
)
