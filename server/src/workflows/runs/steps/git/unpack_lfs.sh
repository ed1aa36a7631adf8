# shellcheck shell=sh
# FOLDER. Adds the tar on its input to the checkout's LFS objects.
set -eu
cd "$1/.git"
objects=$(git config lfs.storage || echo lfs)/objects
mkdir -p "$objects"
/run/paddock/toolbox/usr/bin/busybox tar -x -o -m -C "$objects"
