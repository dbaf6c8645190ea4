#!/bin/sh
# The end of postinst and postrm: applies /etc/default/grub.d/nsgx-guest.cfg, or takes it back.
if [ -e /boot/grub/grub.cfg ] && command -v update-grub >/dev/null &&
    ! systemd-detect-virt --quiet --container; then
    update-grub || echo "nsgx-guest: the kernel's options are unchanged; run update-grub" >&2
fi
