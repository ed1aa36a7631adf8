# shellcheck shell=sh
# PID 1 of a stand-in guest: does what the agent's own boot does in a VM, and then becomes it.
# Descriptor 3 is the network namespace that holds the other end of its link.
set -eu

nsenter --net=/proc/self/fd/3 ip link set eth0 netns $$
exec 3<&-
printf %s "$NETWORK" | ip -batch -

mkdir "$RUN/root" "$RUN/link"
mount -o loop,noinit_itable "$DISK" "$RUN/root"
cd "$RUN/root"
mkdir -p dev proc run var/log/audit
mount -t tmpfs -o mode=755 tmpfs run
mount -t tmpfs -o mode=755 tmpfs dev
mount -t tmpfs -o mode=750,size=32m tmpfs var/log/audit
: >var/log/audit/audit.log
mkdir -p run/paddock/agent run/paddock/link run/paddock/toolbox dev/pts dev/shm
# Loop devices are the machine's, so two guests must not set up the same one at once.
flock "$TOOLBOX" mount -o loop,ro "$TOOLBOX" run/paddock/toolbox
index=0
while [ -e "${DISK%/*}/volume-$index.ext4" ]; do
    mount --mkdir -o loop,noinit_itable "${DISK%/*}/volume-$index.ext4" run/paddock/volumes/$index
    index=$((index + 1))
done
mount --bind -o ro "$AGENT" run/paddock/agent
mount --bind "$RUN/link" run/paddock/link
cp -a /dev/full /dev/null /dev/random /dev/tty /dev/urandom /dev/zero dev/
chmod 1777 dev/shm
mount -t devpts -o newinstance,gid=5,mode=620,ptmxmode=666 devpts dev/pts
mount --mkdir -t tmpfs -o mode=1777 tmpfs run/lock
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mount -t proc proc proc
echo 0 2147483647 >proc/sys/net/ipv4/ping_group_range
mount --bind -o ro proc/sys proc/sys

# The image may hold no programs at all, so those that follow are still the machine's.
mount --move . /
# Root in there shares this machine's kernel, and must not change it by accident.
exec setpriv --bounding-set=-audit_control,-mknod,-sys_boot,-sys_module,-sys_rawio,-sys_time \
    chroot . /run/paddock/agent/paddock-guest init /run/paddock/link/agent.sock
