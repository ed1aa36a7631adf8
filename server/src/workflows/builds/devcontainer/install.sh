# shellcheck shell=sh
# CONFIG PATH USER [NAME TEXT]... Runs as root. Writes the dev container's programs, and sets the container up.
set -eu
folder=/etc/paddock/devcontainer
busybox=/run/paddock/toolbox/usr/bin/busybox
config=$1
path=$2
user=$3
shift 3

"$busybox" mkdir -p "$folder"
echo '{"type": "module"}' >"$folder/package.json"
while [ $# -gt 0 ]; do
    printf %s "$2" >"$folder/$1"
    shift 2
done
for program in setup lifecycle; do
    "$busybox" cat >"$folder/$program" <<END
#!$busybox sh
export IMAGE_NODE_OPTIONS="\${NODE_OPTIONS-}"
unset NODE_OPTIONS
exec /run/paddock/toolbox/opt/runtimes/bin/node $folder/$program.js "\$@"
END
    "$busybox" chmod 755 "$folder/$program"
done
exec "$folder/setup" "$config" "$path" "$user"
