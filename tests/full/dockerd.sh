# shellcheck shell=sh
# Starts the image's dockerd in a stand-in guest. The daemon's network namespace takes over the guest's
# link, which the script $1 sets up, and containers share that link with `--network host`.
set -eu
ln -sf docker/docker.sock /run/docker.sock
setsid sh rootless.sh --net dockerd --rootless --host unix:///run/docker/docker.sock \
    --exec-root /run/docker --pidfile /run/docker/pid --data-root /var/lib/rootless/docker \
    --bridge none --iptables=false --ip-forward=false >/var/log/docker.log 2>&1 &
until docker info >/dev/null 2>&1; do
    kill -0 $! || { cat /var/log/docker.log; exit 1; }
    sleep 0.2
done
chmod 755 /run/docker
chmod 666 /run/docker/docker.sock
ip link set eth0 netns $!
printf %s "$1" | nsenter --target $! --net ip -batch -
