#!/bin/bash
# Packs what `make` built as nsgx (for the host) and nsgx-guest, in target/deb or the named folder.
OUT=${1:+$(realpath -m "$1")}
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"

OUT=${OUT:-$TARGET/deb}
VERSION=$(project_version)

# put MODE FILE PATH: adds a file to the package, with the version filled in.
put() {
    sed "s/@VERSION@/$VERSION/g" "$2" | install -Dm "$1" /dev/stdin "$tree/$3"
}

# Prints the packages of the shared libraries that these programs need.
libraries() {
    mkdir -p "$scratch/debian"
    touch "$scratch/debian/control"
    (cd "$scratch" && dpkg-shlibdeps -O --warnings=0 --ignore-missing-info "$@") |
        sed 's/^shlibs:Depends=//'
}

# pack FOLDER PACKAGE PROGRAM...
pack() {
    local needs size
    mkdir -p "$tree/DEBIAN"
    install -Dm 644 -t "$tree/usr/share/doc/$2" "packaging/$1/copyright" LICENSE-MIT
    needs=$(libraries "${@:3}")
    size=$(du -sk --apparent-size "$tree" | cut -f 1)
    put 644 <(sed "s/@LIBRARIES@/$needs/; s/@SIZE@/$size/" "packaging/$1/control") DEBIAN/control
    (cd "$tree" && find usr -type f -exec md5sum {} +) | sort -k 2 >"$tree/DEBIAN/md5sums"
    # Most of the bulk is compressed already.
    dpkg-deb --root-owner-group -Zzstd -z3 --build "$tree" "$scratch/deb" >/dev/null
    publish "$scratch/deb" "$OUT/${2}_${VERSION}_amd64.deb"
    say "Wrote $OUT/${2}_${VERSION}_amd64.deb"
}

host() {
    local tree=$scratch/host
    scripts/install.sh "$tree/usr" 2> >(grep -v '^==> ' >&2)
    # Debian keeps site-functions for /usr/local.
    mv "$tree/usr/share/zsh/"{site-functions,vendor-completions}
    strip "$tree/usr/bin/nsgx"
    install -Dm 644 -t "$tree/usr/share/doc/nsgx/docs" docs/*.md
    install -m 644 README.md "$tree/usr/share/doc/nsgx"
    pack host nsgx "$tree/usr/bin/nsgx"
}

guest() {
    local tree=$scratch/guest source=usr/src/nsgx-$VERSION script
    put 644 packaging/guest/dkms.conf "$source/dkms.conf"
    install -m 644 -t "$tree/$source" guest-driver/*.[ch]
    install -Dm 644 -t "$tree/$source/uapi" guest-driver/uapi/*.h
    # A warning of some later compiler must not stop a kernel's upgrade.
    put 644 <(sed 's/ -Werror$//' guest-driver/Kbuild) "$source/Kbuild"
    put 644 <(echo nsgx) usr/lib/modules-load.d/nsgx.conf
    put 644 packaging/guest/70-nsgx.rules usr/lib/udev/rules.d/70-nsgx.rules
    put 644 packaging/guest/sysusers.conf usr/lib/sysusers.d/nsgx.conf
    put 644 packaging/guest/nsgx-quote.service usr/lib/systemd/system/nsgx-quote.service
    install -D "$TARGET/firmware/nsgx-guest" "$tree/usr/libexec/nsgx-guest"
    ln -s nsgx-guest "$tree/usr/libexec/nsgx-runtime"

    # In a folder of their own that comes first, they can be installed beside Intel's.
    install -Dm 644 -t "$tree/usr/lib/nsgx-guest" "$LIB"/sdk/lib/{*.so.1,libdcap_quoteprov.so,libnsgx_entry.so}
    put 644 <(echo /usr/lib/nsgx-guest) etc/ld.so.conf.d/00-nsgx-guest.conf
    put 644 packaging/guest/grub.cfg etc/default/grub.d/nsgx-guest.cfg
    put 644 <(find "$tree/etc" -type f -printf '/etc/%P\n' | sort) DEBIAN/conffiles
    put 755 packaging/guest/prerm.sh DEBIAN/prerm
    for script in postinst postrm; do
        put 755 <(cat "packaging/guest/$script.sh" && sed '1s/.*//' packaging/guest/update-grub.sh) "DEBIAN/$script"
    done
    pack guest nsgx-guest "$tree"/usr/lib/nsgx-guest/*
}

[[ -x $TARGET/firmware/nsgx-guest ]] || die "nothing is built yet; run make first"
umask 022
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
host
guest
