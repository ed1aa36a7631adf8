#!/bin/sh
# The way into one world. The capitalised words are filled in when the world is made.
set -eu

if [ "$(cut -d ' ' -f 22 /proc/INIT_PID/stat 2>/dev/null)" != "INIT_STARTED" ]; then
    echo "the testbed has stopped. Start it with 'make testbed'" >&2
    exit 255
fi
unset DATABASE_URL PADDOCK_URL PADDOCK_TOKEN PADDOCK_FINGERPRINT SSH_AUTH_SOCK
unset http_proxy https_proxy all_proxy HTTP_PROXY HTTPS_PROXY ALL_PROXY
# EXPORTS
if [ "${1:-}" = --internet ]; then
    shift
    set -- nsenter --net="$TESTBED/internet.ns" "$@"
fi
exec nsenter --target INIT_PID --pid --net --mount env --chdir="$PWD" "$@"
