#!/bin/bash
# build.sh FOLDER: has umoci and GNU tar make the OCI layout FOLDER/layout, with the images
#   base   busybox alone
#   app    more layers on that: whiteouts, links, owners, our checks, musl, and "Intel's" library
out=$(realpath "$1")
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/../../scripts/lib.sh"
# shellcheck source=packaging/image-lib.sh
. packaging/image-lib.sh
cd "$out"
umask 022

mkdir -p base/{bin,etc,gone,opaque,tmp,var/run}
cp "$TARGET/tools/debian/busybox" base/bin
for name in $(base/bin/busybox --list | grep -vx busybox); do ln -s busybox "base/bin/$name"; done
printf 'root:x:0:0::/root:/bin/sh\napp:x:1000:100::/home/app:/bin/sh\n' >base/etc/passwd
printf 'users:x:100:\nsgx:x:7:app\n' >base/etc/group
ln -s /run/absent base/etc/resolv.conf
touch base/{deleted,gone/file,opaque/old}
new_image layout:base base --config.cmd sh

umoci unpack --rootless --image layout:base bundle
tree=bundle/rootfs
rm -r $tree/{deleted,gone}
echo linked >$tree/first
ln $tree/first $tree/second
add_program $tree "$TARGET/tests/guest/checks" checks
mkdir -p $tree/opt/intel
echo 'int sgx_qe_get_quote_size(void) { return 1; }' |
    musl-gcc -shared -xc - -Wl,-soname,libsgx_dcap_ql.so.1 -o $tree/opt/intel/libsgx_dcap_ql.so.1
cp $tree/opt/intel/* $tree/lib/x86_64-linux-gnu
cp -L /lib/ld-musl-x86_64.so.1 $tree/lib
echo 'int sgx_qe_get_quote_size(unsigned *); int main(void) { unsigned size; return sgx_qe_get_quote_size(&size); }' |
    musl-gcc -xc - -xnone $tree/opt/intel/libsgx_dcap_ql.so.1 -o $tree/on-musl
umoci repack --image layout:app bundle

mkdir -p top/{opaque,home/app}
touch top/opaque/{new,.wh..wh..opq} top/setuid
chmod 4755 top/setuid
tar -cf top.tar --owner=1000 --group=100 --numeric-owner --transform s,dev/null,device, \
    -C top opaque home/app setuid -C / dev/null
umoci raw add-layer --image layout:app top.tar
umoci config --image layout:app --config.user app --config.workingdir /home/app \
    --config.env GREETING=hello --config.env LD_LIBRARY_PATH=/opt/intel --config.stopsignal SIGUSR1 \
    --config.entrypoint env --config.entrypoint FROM=entrypoint --config.cmd sh
rm -rf base bundle top top.tar
