# shellcheck shell=sh
# Makes a fresh Debian machine in the present folder, with a firewall of its own and the user `renter`.
#
# The testbed has no route out. So its packages come from a mirror on its own disk, and the folders that
# are named as arguments are in /var/cache/paddock already.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

ssh-keygen -q -t ed25519 -N '' -f key
# The hooks expand their own arguments.
# shellcheck disable=SC2016
mmdebstrap --variant=apt trixie tree \
    --include=ca-certificates,dbus,iproute2,kmod,linux-image-cloud-amd64,nftables,openssh-server,procps,python3,python3-apt,sudo,systemd-sysv,udev \
    --customize-hook='chroot "$1" mkdir -p /srv/mirror/partial' \
    --customize-hook='chroot "$1" apt-get install -qy --download-only --no-install-recommends -o Dir::Cache::Archives=/srv/mirror \
        ansible-core certbot debian-archive-keyring e2fsprogs mmdebstrap postgresql postgresql-client ssl-cert unattended-upgrades xfsprogs zstd'
(cd tree/srv/mirror && dpkg-scanpackages . >Packages)
rm -f tree/etc/apt/sources.list.d/* tree/etc/apt/apt.conf.d/99mmdebstrap
echo 'deb [trusted=yes] file:/srv/mirror ./' >tree/etc/apt/sources.list

# QEMU brings the kernel, and an emulated CPU would take minutes over a new initramfs.
echo update_initramfs=no >tree/etc/initramfs-tools/update-initramfs.conf

chroot tree useradd --create-home --shell /bin/bash renter
install -D -m 644 key.pub tree/home/renter/.ssh/authorized_keys
echo 'renter ALL=(ALL) NOPASSWD: ALL' >tree/etc/sudoers.d/renter
echo rented >tree/etc/hostname
echo '127.0.0.1 localhost rented' >tree/etc/hosts
echo 'nameserver 198.51.100.10' >tree/etc/resolv.conf
printf '[Match]\nName=eth0\n[Network]\nAddress=10.0.2.15/24\nGateway=10.0.2.2\n' >tree/etc/systemd/network/uplink.network
cat >tree/etc/nftables.conf <<'END'
flush ruleset
table inet theirs {
    chain input {
        type filter hook input priority 0; policy drop
        ct state established,related accept
        iif lo accept
        tcp dport { 22, 80, 2222, 7420 } accept
    }
}
END
chroot tree systemctl --quiet enable nftables systemd-networkd

mkdir -p tree/var/cache/paddock
cp -a --sparse=always "$@" tree/var/cache/paddock
cp tree/boot/vmlinuz-* vmlinuz
cp tree/boot/initrd.img-* initrd
mkfs.ext4 -q -d tree disk.new 64G
rm -rf --one-file-system tree
mv disk.new disk
