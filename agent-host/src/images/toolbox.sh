# shellcheck shell=sh
# The kernel, and a small read-only Debian that holds its modules. Every guest takes auditd, SFTP and
# Git LFS from it, a template's build takes Buildah, and the emulated host boots from it.

# Installing the kernel's package would build an initramfs that nothing here uses.
cat >kernel-hook <<'END'
#!/bin/sh -eu
kernel=$(chroot "$1" apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ { print $2 }')
chroot "$1" sh -c "cd /tmp && apt-get download $kernel && dpkg-deb --extract $kernel*.deb kernel"
mv "$1"/tmp/kernel/usr/lib/modules "$1"/usr/lib/
mv "$1"/tmp/kernel/boot/vmlinuz-* vmlinuz
END
# Installing Git LFS's package would bring git and Perl. The program works with the image's own git.
cat >lfs-hook <<'END'
#!/bin/sh -eu
chroot "$1" sh -c 'cd /tmp && apt-get download git-lfs && dpkg-deb --extract git-lfs*.deb lfs'
mv "$1"/tmp/lfs/usr/bin/git-lfs "$1"/usr/bin/
END
# Installing Buildah's package would bring GnuPG and a network stack, and a build uses neither.
cat >buildah-hook <<'END'
#!/bin/sh -eu
chroot "$1" sh -ec 'mkdir /tmp/buildah && cd /tmp/buildah && apt-get download buildah libgpgme11t64
    for package in *.deb; do dpkg-deb --extract "$package" .; done'
mv "$1"/tmp/buildah/usr/bin/buildah "$1"/usr/bin/
mv "$1"/tmp/buildah/usr/lib/*/libgpgme.so* "$1"/usr/lib/x86_64-linux-gnu/
END
chmod +x kernel-hook lfs-hook buildah-hook
debian auditd,busybox-static,ca-certificates,iproute2,kmod,mount,nftables,openssh-sftp-server,xfsprogs \
    --include=crun,libassuan9,libsqlite3-0,libsubid5 \
    --customize-hook=./kernel-hook --customize-hook=./lfs-hook --customize-hook=./buildah-hook
rm kernel-hook lfs-hook buildah-hook
# This fails if a library is missing.
chroot tree buildah --version >/dev/null 2>&1
release=$(ls tree/usr/lib/modules)
chroot tree depmod "$release"

# Firecracker boots the ELF kernel, which is the zstd payload of the bzImage. The header gives its
# offset past the setup sectors, and its length with four trailing bytes that are not zstd's.
field() { od --address-radix=n --skip-bytes="$1" --read-bytes="$2" --format="u$2" vmlinuz; }
start=$((($(field 0x1f1 1) + 1) * 512 + $(field 0x248 4)))
tail -c "+$((start + 1))" vmlinuz | head -c "$(($(field 0x24c 4) - 4))" | zstd -dq >vmlinux

# The drivers of a VM's devices, which are loaded before any disk can be read, numbered in their order.
mkdir modules
chroot tree modprobe --set-version "$release" --show-depends --all \
    virtio_mmio virtio_balloon virtio_blk virtio_net vmw_vsock_virtio_transport |
    awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", NR, $2 }' |
    while read -r number path; do
        chroot tree busybox xzcat "$path" >"modules/$number-$(basename "$path" .xz)"
    done

cp tree/usr/bin/busybox busybox
mkdir -p tree/var/log/audit
add_runtimes
pack toolbox.ext4 640M -O ^has_journal
