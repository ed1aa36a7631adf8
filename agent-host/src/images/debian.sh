# shellcheck shell=sh
# Shared by the image recipes, which run as root in the empty folder that they are to fill.
# DEBIAN_KEYS names a file with the keys that sign Debian.
set -eu
export PATH=/usr/sbin:/usr/bin:/sbin:/bin

# debian PACKAGES [MMDEBSTRAP_OPTION...] installs Debian into ./tree.
debian() {
    packages=$1
    shift
    mmdebstrap --keyring="$DEBIAN_KEYS" --variant=apt --include="$packages" \
        --dpkgopt='path-exclude=/usr/share/doc/*' \
        --dpkgopt='path-exclude=/usr/share/locale/*' \
        --dpkgopt='path-include=/usr/share/locale/locale.alias' \
        --dpkgopt='path-exclude=/usr/share/man/*' \
        "$@" trixie tree
    # These are the build machine's.
    rm -f tree/etc/hostname tree/etc/resolv.conf tree/etc/hosts
}

# workstation [PACKAGE...] installs what every built-in template has, with its user.
workstation() {
    # Users, terminals and text.
    set -- "$@" acl adduser bash-completion locales nano ncurses-term passwd sensible-utils sudo tzdata vim-tiny
    # The network.
    set -- "$@" bind9-dnsutils ca-certificates curl iproute2 iputils-ping netbase netcat-openbsd openssh-client \
        rsync wget
    # Files and archives.
    set -- "$@" bsdextrautils bzip2 cpio e2fsprogs file less mount patch unzip xz-utils zip zstd
    # Processes and scripts.
    set -- "$@" auditd bc gettext-base git gpg gpg-agent jq lsof procps psmisc python3 python3-venv time
    debian "$*"
    # Most SSH clients ask for this locale.
    sed -i 's/^# *\(en_US.UTF-8 \)/\1/' tree/etc/locale.gen
    LC_ALL=C chroot tree locale-gen
    echo LANG=C.UTF-8 >tree/etc/locale.conf
    chroot tree useradd --create-home --shell /bin/bash --uid 1000 agent
    install -d -o 1000 -g 1000 tree/workspace
    cat >tree/etc/sudoers.d/agent <<'END'
agent ALL=(ALL:ALL) NOPASSWD: ALL
Defaults !fqdn
Defaults env_keep += "SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE PIP_CERT"
Defaults env_keep += "GIT_SSL_CAINFO CARGO_HTTP_CAINFO CURL_CA_BUNDLE AWS_CA_BUNDLE"
END
    chmod 440 tree/etc/sudoers.d/agent
}

# pack FILE SIZE [MKFS_OPTION...] turns ./tree into an ext4 image.
pack() {
    file=$1
    size=$2
    shift 2
    mkfs.ext4 -q -b 4096 -m 0 "$@" -d tree "$file" "$size"
    rm -rf --one-file-system tree
}
