#!/bin/bash
# configure.sh ELF SETTINGS KEY NAME: puts the settings into a copy of the program, and makes NAME.sgxs
# and NAME.sig of that. It prints the MRENCLAVE. scripts/enclave-env.sh puts its tools on PATH.
set -euo pipefail

ROOM=16384
(($# == 4)) || { echo "usage: configure.sh ELF SETTINGS KEY NAME" >&2 && exit 2; }
(($(wc -c <"$2") < ROOM)) || { echo "the settings must have under $ROOM bytes" >&2 && exit 1; }
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

dd if="$2" of="$scratch/settings" bs=$ROOM conv=sync iflag=fullblock status=none
objcopy --update-section .settings="$scratch/settings" -- "$1" "$scratch/program"
ftxsgx-elf2sgxs "$scratch/program" --heap-size 0x400000 --stack-size 0x40000 --threads 4 --output "$4.sgxs"
sign-enclave "$3" "$4.sgxs" "$4.sig"
