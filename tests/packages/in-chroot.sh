#!/bin/bash
# Installs the host's package in a throwaway layer over the Debian tree, and there, as a user who is
# not root, runs the copy of the demo that is in the named folder.
((EUID == 0)) || exec sudo "$0" "$@"
[[ ${1:-} == --inside ]] || exec unshare --mount "$0" --inside "$@"
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"

VERSION=$(project_version)
layer=$TARGET/packages/layer
tree=$layer/tree
mkdir -p "$layer"
mount -t tmpfs layer "$layer"
mkdir "$layer"/{upper,work,tree}
(cd "$layer" && mount -t overlay tree -o lowerdir=../tree,upperdir=upper,workdir=work tree)

packaging/disk.sh add "$tree" "$TARGET/deb/nsgx_${VERSION}_amd64.deb"
packaging/disk.sh enter "$tree" apt-get -qq install -y --no-install-recommends -o Dpkg::Use-Pty=0 openssl
cp -R "$2" "$tree/srv/demo"
packaging/disk.sh enter "$tree" runuser -u tester -- \
    env NSGX=/usr/bin/nsgx /srv/demo/scripts/demo.sh /home/tester/demo
packaging/disk.sh enter "$tree" sh -ec 'dpkg --purge nsgx; test ! -e /usr/lib/nsgx'
