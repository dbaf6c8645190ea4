#!/bin/bash
# Installs the stock Fortanix tools and Rust's enclave target.
#
#   target/fortanix/bin/{ftxsgx-runner,ftxsgx-elf2sgxs}
#   target/fortanix/std     the standard library's source, only where rustup lacks the target
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"
lock install-fortanix

FORTANIX=$TARGET/fortanix
TRIPLE=x86_64-fortanix-unknown-sgx

# Gets what `cargo -Zbuild-std` needs: the library's source, and LLVM's unwinder built for enclaves.
install_std_source() {
    local version source unwind file
    version=$(rustc --version | cut -d ' ' -f 2)
    command -v micromamba >/dev/null || die "rustup could not add the $TRIPLE target:
$(head -n 6 "$FORTANIX/rustup.log")
Check the network. If your mirror lacks the target, install micromamba to get it from conda-forge."
    say "rustup has no $TRIPLE here; taking Rust's source from conda-forge"
    rm -rf "$FORTANIX/std.new"
    conda_install "rust-src=$version" "$FORTANIX/std.new"
    source=$FORTANIX/std.new/lib/rustlib/src/rust
    unwind=$source/src/llvm-project/libunwind
    mkdir "$FORTANIX/std.new/unwind"
    (
        cd "$FORTANIX/std.new/unwind"
        flags=(-c -O2 -w -fPIC -ffreestanding -fexceptions -funwind-tables -fno-stack-protector
            -fvisibility=hidden -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=0 -DNDEBUG -DRUST_SGX=1
            -D__NO_STRING_INLINES -D__NO_MATH_INLINES -D_LIBUNWIND_IS_BAREMETAL
            -D_LIBUNWIND_IS_NATIVE_ONLY -D_LIBUNWIND_DISABLE_VISIBILITY_ANNOTATIONS
            -I"$unwind/include")
        for file in UnwindLevel1.c UnwindLevel1-gcc-ext.c UnwindRustSgx.c \
            UnwindRegistersRestore.S UnwindRegistersSave.S; do
            gcc -std=c99 "${flags[@]}" "$unwind/src/$file"
        done
        g++ -std=c++17 -nostdinc++ "${flags[@]}" -fno-exceptions -fno-rtti "$unwind/src/libunwind.cpp"
        ar rcs libunwind.a ./*.o
    )
    mv "$FORTANIX/std.new" "$FORTANIX/std"
}

mkdir -p "$FORTANIX"
if [[ ! -d $FORTANIX/std ]] && ! rustup target list --installed | grep -x "$TRIPLE" >/dev/null; then
    say "Adding Rust's $TRIPLE target"
    rustup target add "$TRIPLE" 2>"$FORTANIX/rustup.log" || install_std_source
fi

if [[ ! -x $FORTANIX/bin/ftxsgx-runner || ! -x $FORTANIX/bin/ftxsgx-elf2sgxs ]]; then
    apt_install protobuf-compiler
    say "Building the Fortanix tools (about two minutes)"
    cargo install --locked --force --root "$FORTANIX" --target-dir "$FORTANIX/build" \
        --bin ftxsgx-runner --bin ftxsgx-elf2sgxs fortanix-sgx-tools@0.6.4
    rm -rf "$FORTANIX/build"
fi
