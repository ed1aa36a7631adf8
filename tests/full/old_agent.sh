# shellcheck shell=sh
# Fills the current folder with the agent at $1 and its C library, as a host of 0.1.0 did.
set -eu
cp "$1" paddock-guest
cp /lib64/ld-linux-x86-64.so.2 ld.so
ldd paddock-guest | awk '$2 == "=>" { print $3 }' | xargs cp --target-directory .
