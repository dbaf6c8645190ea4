#!/bin/sh
set -e

ldconfig
[ ! -d /run/systemd/system ] || systemctl daemon-reload || true
[ "$1" = remove ] || exit 0
