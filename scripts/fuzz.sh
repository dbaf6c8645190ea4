#!/bin/bash
# fuzz.sh [SECONDS [TARGET]...]: runs each fuzz target for so long, and keeps its corpus in target/fuzz.
# Without arguments, it runs each briefly, from a fixed seed and a new corpus.
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

FUZZ=$TARGET/fuzz
[[ ${1:-1} =~ ^[1-9][0-9]*$ ]] || die "the first argument is '$1'; it must be a number of seconds"
mapfile -t targets < <(basename -s .rs fuzz/targets/*.rs)
(($# < 2)) || targets=("${@:2}")
for name in "${targets[@]}"; do
    [[ -f fuzz/targets/$name.rs ]] || die "there is no target '$name'; see fuzz/targets"
done

if [[ ! -x $FUZZ/bin/cargo-fuzz ]]; then
    say "Building cargo-fuzz"
    cargo install -q --locked --debug --root "$FUZZ" --target-dir "$FUZZ/tool" cargo-fuzz@0.13.1
    rm -rf "$FUZZ/tool"
fi
say "Building the fuzz targets"
# Stable Rust has no sanitizers, and none of this code is unsafe.
CARGO_PROFILE_DEV_OPT_LEVEL=1 CARGO_PROFILE_DEV_DEBUG=0 "$FUZZ/bin/cargo-fuzz" build --dev \
    --sanitizer none --codegen-units 16 --target-dir "$FUZZ/build"

# seed NAME FOLDER: writes inputs that a fuzzer would take too long to find.
seed() {
    local evidence=tests/fixtures/0.1.0/evidence.bin
    case $1 in
    evidence)
        cp tests/fixtures/0.1.0/{evidence.bin,policy.toml} "$2"
        base64 "$evidence" >"$2/base64"
        # An RA-TLS certificate of the TCG's form, around the start of the evidence.
        openssl req -x509 -key tests/fixtures/state/id-key.pem -subj /CN=a -outform DER -out "$2/tcg" -addext \
            "2.23.133.5.4.9=DER:d9ea608259071a$(head -c 1818 "$evidence" | od -An -vtx1 | tr -d ' \n')51a16b7075626b65792d6861736843820140"
        ;;
    certificates)
        cp tests/fixtures/state/trust-root.pem "$2"
        tail -c +1819 "$evidence" >"$2/table"
        ;;
    forms)
        tail -c +629 "$evidence" | head -c 1184 >"$2/report"
        tail -c +1819 "$evidence" | cat "$2/report" - >"$2/joined"
        { printf 'HCLA\1' && head -c 27 /dev/zero && cat "$2/joined"; } >"$2/hcl"
        printf '{"outblob": "%s", "auxblob": "", "cert_chain": [{"cert_type": "CRL", "data": [48]}]}' \
            "$(base64 -w0 "$2/report")" >"$2/tsm"
        printf '{"report": {"version": 3, "cpuid1eaxFms": "10489617", "measurement": null,
            "launch_tcb": {"bootloader": 1, "tee": 2, "snp": 3, "microcode": 4, "_reserved": [0, 0, 0, 0]},
            "current": {"major": 1}, "signature": {}}}' >"$2/fields"
        { printf '\x0a\x85\x04\x08\x02\x5a\x40%064d\x62\x30%048d' 0 0 && head -c 399 "$evidence"; } >"$2/protobuf"
        { printf '\x05\0\2\0\0\0\0\0%040d\1\0' 0 && head -c 700 /dev/zero; } >"$2/intel"
        ;;
    advisories) cp attestation/data/advisories.toml "$2" ;;
    aesm) { printf '\x8a\x01\xb6\x03\x20\xff\x3f\x0a\xb0\x03' && head -c 432 /dev/zero; } >"$2/quote" ;;
    calls | monitor) head -c 4096 "$evidence" >"$2/noise" ;;
    esac
}

for name in "${targets[@]}"; do
    if (($#)); then
        corpus=$FUZZ/corpus/$name limits=(-max_total_time="$1")
    else
        corpus=$FUZZ/brief/$name limits=(-seed=1 -runs=1000 -len_control=0)
        rm -rf "$corpus"
    fi
    mkdir -p "$corpus"
    seed "$name" "$corpus"
    log=$FUZZ/$name.log
    if ! "$FUZZ/build/x86_64-unknown-linux-gnu/debug/$name" "${limits[@]}" -timeout=60 -max_len=8192 \
        -artifact_prefix="$FUZZ/$name-" "$corpus" 2>"$log"; then
        grep -v '^#[0-9]' "$log" | tail -n 40 >&2
        die "the fuzz target $name failed; the whole log is $log"
    fi
    say "Fuzzed $name: $(tail -n 1 "$log")"
done
