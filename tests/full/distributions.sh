#!/bin/sh
# Runs what `make dist` has built: the package in a root of each supported distribution, and the arm64 client
# under qemu-user. Arguments: the folder of `make dist`, a folder to keep the roots in, and any suites.
# Run it as root, in mount and PID namespaces of its own.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive
dist=$1
roots=$2
shift 2
[ $# -gt 0 ] || set -- bookworm trixie jammy noble
mkdir -p "$roots"

(cd "$dist" && sha256sum --check --quiet SHA256SUMS)
tar -xf "$dist/paddock-linux-aarch64.tar.gz" -C "$roots" paddock
qemu-aarch64 -L /usr/aarch64-linux-gnu "$roots/paddock" install --help | grep -q -- --package
echo "ran: the client on arm64"

make_root() {
    rm -rf --one-file-system "$2.new"
    case $1 in
    jammy | noble)
        # Debian 12 has no package of Ubuntu's keys, and Debian 13 has.
        [ -d "$roots/keys" ] || mmdebstrap --variant=extract --include=ubuntu-archive-keyring trixie "$roots/keys"
        debootstrap --keyring="$roots/keys/usr/share/keyrings/ubuntu-archive-keyring.gpg" --variant=minbase \
            --components=main,universe "$1" "$2.new" '' gutsy
        # A real server has the updates, and without them 22.04's Ansible does not install.
        sed -i "p; s/ $1 / $1-updates /" "$2.new/etc/apt/sources.list"
        ;;
    *) mmdebstrap --variant=apt "$1" "$2.new" ;;
    esac >&2
    mv "$2.new" "$2"
}

for suite; do
    root=$roots/$suite
    [ -d "$root" ] || make_root "$suite" "$root"
    mount -t proc proc "$root/proc"
    mount --rbind /dev "$root/dev"
    mount --bind -o ro /sys "$root/sys"
    mount --bind -o ro "$dist" "$root/mnt"
    cp /etc/hosts /etc/resolv.conf "$root/etc/"
    chroot "$root" sh -eu <<'END'
apt-get update -qq
apt-get install -qqy --no-install-recommends --allow-downgrades /mnt/paddock_*.deb \
    ansible-core e2fsprogs mmdebstrap zstd </dev/null >/dev/null
paddock serve --openapi | grep -q /v1/sessions
paddock-guest 2>&1 | grep -q "inside Paddock's VMs"
paddock host check | grep -q '^failed  *system'
cd /usr/share/paddock/ansible
ansible-playbook --inventory inventory.example.yml --syntax-check site.yml </dev/null 2>&1 | grep -x 'playbook: site.yml'
END
    # The images are Debian 13's, whose keys and tools the oldest system lacks most.
    if [ "$suite" = jammy ]; then
        rm -rf --one-file-system "$root/var/cache/paddock"
        # A recipe makes a mount namespace, which needs the root to be a mount.
        mount --mkdir --rbind "$root" "$root.bound"
        chroot "$root.bound" sh -ec '! command -v gpg; paddock host prepare toolbox base'
    fi
    echo "ran: the package on $suite"
done
