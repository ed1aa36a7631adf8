# shellcheck shell=sh
# NAME EMAIL. Runs as root. Git's system configuration counts least, so an identity there gives way to any
# that the set-up or the agent sets.
set -eu
umask 022
identity=/etc/paddock/identity.gitconfig
mkdir -p "${identity%/*}"
# A prepared snapshot has the identity of whoever prepared it.
[ -e "$identity" ] || git config --system --add include.path "$identity"
: >"$identity"
git config --system --includes user.name >/dev/null || git config --file "$identity" user.name "$1"
git config --system --includes user.email >/dev/null || git config --file "$identity" user.email "$2"

# A login shell sets a PATH of its own, without the toolbox's programs.
if [ "$(command -v git-lfs)" = /run/paddock/bin/git-lfs ]; then
    mkdir -p /usr/local/bin
    ln -sf /run/paddock/bin/git-lfs /usr/local/bin/
fi
# A git that the set-up installs takes the place of this link.
if [ "$(command -v git)" = /run/paddock/bin/git ]; then
    mkdir -p /usr/bin
    ln -sf /run/paddock/bin/git /usr/bin/
fi
