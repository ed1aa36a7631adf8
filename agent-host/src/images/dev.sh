# shellcheck shell=sh
# The `dev` template.
workstation build-essential cargo dbus docker-buildx docker-cli docker-compose docker.io golang-go \
    kmod login nodejs npm pkg-config python3-dev python3-pip ripgrep sqlite3 strace systemd tmux
chroot tree usermod --append --groups docker agent

install -D -m 755 /dev/stdin tree/etc/paddock/start.d/docker <<'END'
#!/bin/sh
# Left to start containerd itself, dockerd gives up on a busy host.
containerd >/var/log/containerd.log 2>&1 &
while kill -0 $! && [ ! -S /run/containerd/containerd.sock ]; do
    sleep 0.5
done
dockerd >/var/log/docker.log 2>&1 &
while kill -0 $! && ! curl --silent --output /dev/null --unix-socket /run/docker.sock http://docker/_ping; do
    sleep 0.5
done
END

pack disk.ext4 4G -J size=64
