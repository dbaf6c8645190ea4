#!/bin/bash
# Packs what `make` built as the OCI archives nsgx-node.tar and nsgx-serve.tar, in target/images or the
# named folder.
OUT=${1:+$(realpath -m "$1")}
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../scripts/lib.sh"
# shellcheck source=packaging/image-lib.sh
. packaging/image-lib.sh

OUT=${OUT:-$TARGET/images}
VERSION=$(project_version)

[[ -x $TARGET/release/nsgx ]] || die "nothing is built yet; run make first"
apt_install umoci
umask 022
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
add_program "$scratch/tree" "$TARGET/release/nsgx" usr/bin/nsgx
strip "$scratch/tree/usr/bin/nsgx"
install -Dm 644 -t "$scratch/tree/usr/share/doc/nsgx" LICENSE-MIT LICENSE-APACHE
cd "$scratch"
for part in node serve; do
    new_image "$part:$VERSION" tree --config.user 65532:65532 \
        --config.entrypoint /usr/bin/nsgx --config.entrypoint "$part"
    umoci gc --layout "$part"
    tar -C "$part" -cf "$part.tar" .
    publish "$part.tar" "$OUT/nsgx-$part.tar"
    say "Wrote $OUT/nsgx-$part.tar"
done
