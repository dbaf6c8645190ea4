#!/bin/bash
# quieten.sh TREE [UNIT]...: keeps a test's guest from starting what has nothing to do with enclaves.
set -e
touch "$1"/{etc,var}/.updated
"$(dirname "$0")/../../packaging/disk.sh" enter "$1" systemctl -q mask "${@:2}" \
    {apt-daily,apt-daily-upgrade,dpkg-db-backup,e2scrub_all,fstrim}.timer \
    {e2scrub_reap,getty-static,getty@tty1}.service modprobe@{configfs,drm,efi_pstore,fuse}.service \
    {dev-hugepages,dev-mqueue,sys-fs-fuse-connections,sys-kernel-{config,debug,tracing}}.mount
