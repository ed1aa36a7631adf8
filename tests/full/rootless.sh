# shellcheck shell=sh
# Runs a container engine in a stand-in guest, which may make neither devices nor cgroups. So the engine
# is root only in a user namespace, with no rights on this machine.
set -eu
user=100000
export HOME=/var/lib/rootless XDG_RUNTIME_DIR=/run/rootless
if [ ! -e $XDG_RUNTIME_DIR ]; then
    install -d -o $user -g $user $HOME $XDG_RUNTIME_DIR /var/lib/containers /var/cache/containers \
        /run/containerd /run/containers /run/crun /run/docker /run/libpod /run/lock /run/runc
    # A runtime wants to see cgroups, even where it can make none.
    unshare --cgroup mount --mkdir -t cgroup2 -o ro cgroup2 /sys/fs/cgroup
fi
# A user namespace may mount /proc for a container only if it has a /proc with nothing mounted on it.
exec unshare --mount-proc unshare --map-users 0:$user:65536 --map-groups 0:$user:65536 \
    --setuid 0 --setgid 0 --mount "$@"
