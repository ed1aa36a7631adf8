#!/bin/sh
# Runs a stock Debian server, with OpenSSH and PAM and an open way to the mock internet, until it is killed.
# Started on a testbed's laptop, as `stock.sh ROOT`. ROOT is not changed.
set -eu

if [ $$ != 1 ]; then
    exec unshare --pid --mount --uts --ipc --net --fork --kill-child sh "$0" "$@"
fi
gateway=203.0.113.1
there() { nsenter --net="$TESTBED/internet.ns" "$@"; }
ip link add eth0 type veth peer name stock netns "$TESTBED/internet.ns"
there ip address add $gateway/30 dev stock
there ip link set stock up
ip link set lo up
ip link set eth0 up
ip address add 203.0.113.2/30 dev eth0
ip route add default via $gateway
hostname box

mkdir -p stock/changes stock/work stock/root
mount -t overlay -o "lowerdir=$1,upperdir=stock/changes,workdir=stock/work" overlay stock/root
cd stock/root

# What Debian's installer and systemd would do.
echo box >etc/hostname
cat /etc/resolv.conf >etc/resolv.conf
cat >etc/hosts <<'END'
127.0.0.1 localhost
127.0.1.1 box
::1 localhost ip6-localhost ip6-loopback
ff02::1 ip6-allnodes
ff02::2 ip6-allrouters
END
tr -d - </proc/sys/kernel/random/uuid >etc/machine-id
echo LANG=C.UTF-8 >etc/locale.conf
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
install -d -m 1777 dev/shm run/lock
install -d dev/pts run/sshd
cp -a /dev/full /dev/null /dev/random /dev/tty /dev/urandom /dev/zero dev/
mount -t devpts -o newinstance,gid=5,mode=620,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mount -t proc proc proc
echo 0 2147483647 >proc/sys/net/ipv4/ping_group_range
mount --bind -o ro proc/sys proc/sys

# What the machine's owner would do.
chroot . localedef -i en_US -f UTF-8 en_US.UTF-8
chroot . useradd --create-home --shell /bin/bash --uid 1000 agent
echo 'agent ALL=(ALL:ALL) NOPASSWD: ALL' >etc/sudoers.d/agent
chmod 440 etc/sudoers.d/agent
# Debian 13 gives a user with a group of their own 002. A session keeps 022, on purpose.
sed -i /pam_umask/d etc/pam.d/common-session*
install -d -o 1000 -g 1000 -m 700 home/agent/.ssh
ssh-keygen -q -t ed25519 -N '' -f ../key
install -o 1000 -g 1000 ../key.pub home/agent/.ssh/authorized_keys
cat "$TESTBED/ca.crt" >>etc/ssl/certs/ca-certificates.crt

mount --move . /
# Root in there shares this machine's kernel, and must not change it by accident.
exec setpriv --bounding-set=-audit_control,-mknod,-sys_boot,-sys_module,-sys_rawio,-sys_time \
    chroot . /usr/bin/env -i /bin/sh -c '/usr/sbin/sshd -D -e & wait'
