#!/bin/sh
# Runs the `paddock` of the package that has been sent, before that package is installed.
set -eu
folder=$(mktemp -d /var/lib/paddock-install.XXXXXX)
trap 'rm -rf "$folder"' EXIT
dpkg-deb --extract /var/cache/paddock.deb "$folder"
"$folder/usr/bin/paddock" "$@"
