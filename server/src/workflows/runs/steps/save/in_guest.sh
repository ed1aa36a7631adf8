# shellcheck shell=sh
# SCRATCH COMMAND... Runs as root in a mount namespace of its own, which ends with the command. The
# disk is read-only there, and the scratch space is in memory, of which files get at most a quarter.
set -eu
mount -o remount,bind,ro /
! grep -q ' /workspace ' /proc/mounts || mount -o remount,bind,ro /workspace
mkdir -p "$1"
mount -t tmpfs -o size=15%,mode=700 tmpfs "$1"
mkdir "$1/blobs"
mount -t tmpfs -o size=25% tmpfs "$1/blobs"
shift
exec "$@"
