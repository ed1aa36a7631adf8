#!/run/paddock/bin/sh
# shellcheck shell=sh
# Drives the toolbox's Buildah, as root, on an empty disk that is thrown away afterwards.
# The first argument names one of the functions below.
set -eu

toolbox=/run/paddock/toolbox
work=/build
export PATH=/usr/sbin:/usr/bin TMPDIR=$work/tmp

# Makes the disk a system that Buildah can run on.
prepare() {
    for folder in bin sbin lib lib64 libexec; do
        $toolbox/usr/bin/busybox ln -s $toolbox/usr/$folder /usr/$folder
        $toolbox/usr/bin/busybox ln -s usr/$folder /$folder
    done
    mkdir -p $work/context "$TMPDIR" /tmp /var/tmp /etc/containers /usr/local/libexec/podman
    cp $toolbox/etc/passwd $toolbox/etc/group /etc
    # crun looks at this mount even when it uses no cgroups.
    [ -d /sys/fs/cgroup ] || /usr/bin/mount --mkdir -t tmpfs -o ro tmpfs /sys/fs/cgroup
    # Buildah insists on finding this helper, but runs it only for a network of a container's own.
    ln -s /usr/bin/false /usr/local/libexec/podman/netavark
    echo '{"default": [{"type": "insecureAcceptAnything"}]}' >/etc/containers/policy.json
    echo 'unqualified-search-registries = ["docker.io"]' >/etc/containers/registries.conf
    cat >/etc/containers/storage.conf <<END
[storage]
driver = "overlay"
graphroot = "$work/storage"
runroot = "/run/containers"
END
}

# receive FILE writes the input to a file under the working folder.
receive() {
    mkdir -p "$work/$(dirname "$1")"
    cat >"$work/$1"
}

# This shell would prefer its own tar, which lacks the options.
tar() {
    /usr/bin/tar "$@"
}

unpack_context() {
    tar --extract --no-same-owner --directory $work/context
}

# load NAME moves the image whose files were received in image/ into Buildah's storage.
load() {
    echo 'Directory Transport Version: 1.1' >$work/image/version
    id=$(buildah pull --quiet dir:$work/image)
    buildah tag "$id" "$1"
    rm -r $work/image
}

# limit NAME prints this process's own limit, as SOFT:HARD.
limit() {
    sed -En "s/unlimited/-1/g; s/^Max $1 +([^ ]+) +([^ ]+).*/\1:\2/p" /proc/self/limits
}

# build OPTION... builds the file Dockerfile that was received.
build() {
    # Each RUN gets Docker's capabilities. Where root may not make devices, the usual ones are bound.
    set -- --cap-add AUDIT_WRITE,NET_RAW "$@"
    if mknod "$TMPDIR/null" c 1 3 2>/dev/null; then
        set -- --cap-add MKNOD "$@"
    else
        for device in full null random tty urandom zero; do
            set -- --volume /dev/$device:/dev/$device "$@"
        done
    fi
    # The runtime is the guest's wrapper, which lends each RUN the proxy's CA. The client has left the
    # ignored files out already. Docker's format has SHELL, and a history would hold the build arguments.
    buildah build --runtime /etc/paddock/crun --runtime-flag cgroup-manager=disabled --network host \
        --ulimit "nofile=$(limit 'open files')" --ulimit "nproc=$(limit processes)" \
        --ignorefile /dev/null --format docker --omit-history --identity-label=false \
        --file $work/Dockerfile --tag localhost/result "$@" $work/context 2>&1
}

# Prints a tar of the image's files, with the image's configuration among them.
export_image() {
    container=$(buildah from --quiet --pull=never localhost/result)
    root=$(buildah mount "$container")
    mkdir -p $work/added/etc/paddock
    buildah inspect --type image --format '{{.Config}}' localhost/result >$work/added/etc/paddock/image.json
    tar --create --format pax --numeric-owner --xattrs --xattrs-include security.capability \
        --directory "$root" . --directory $work/added etc/paddock/image.json
}

"$@"
