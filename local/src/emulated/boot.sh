#!/bin/bash
# PID 1 of the emulated host. Bash reaps orphans while it waits for a command.
set -eu
export PATH=/usr/local/bin:/usr/sbin:/usr/bin SSL_CERT_FILE=/etc/paddock/system-cas.pem

mount -t devtmpfs devtmpfs /dev
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t cgroup2 cgroup2 /sys/fs/cgroup
ln -s /proc/self/fd /dev/fd
modprobe --all kvm_amd tun xfs
# A restored VM gets a new mapping for each range of pages that its balloon gives back.
echo 4194304 >/proc/sys/vm/max_map_count
mount --all --mkdir
xfs_growfs -d /var/lib/paddock >/dev/null 2>&1 || true
ip -batch - <<'END'
link set lo up
link set eth0 up
address add 10.0.2.15/24 dev eth0
route add default via 10.0.2.2
END

mapfile -t variables </etc/paddock/environment
while [ ! -e /run/stopping ]; do
    env "${variables[@]}" paddock host serve || sleep 2
done &

power_off() {
    touch /run/stopping
    paddock host stop >/dev/console 2>&1
    umount /var/lib/paddock || sync
    busybox poweroff -f
}

# The control port: one command a line. Its output follows, and then `status=N` on a line.
exec 3<>/dev/ttyS1
stty raw -echo <&3
set +e
while read -r line <&3; do
    (eval "$line") </dev/null >&3 2>&1 3>&-
    printf '\nstatus=%s\n' "$?" >&3
done
