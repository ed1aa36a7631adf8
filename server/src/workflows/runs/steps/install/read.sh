# shellcheck shell=bash
# FOLDER. Reads paths, and prints a line of size, mode and path for each file among them, an empty line, and
# the contents of those files. A link counts as the file that it leads to.
set -euo pipefail
cd "$1"
readonly BUSYBOX=/run/paddock/toolbox/usr/bin/busybox

files=()
while IFS= read -r -d '' path; do
    [[ ! -f $path ]] || files+=("$path")
done

with_files() {
    ((${#files[@]} == 0)) || printf '%s\0' "${files[@]}" | "$BUSYBOX" xargs -0 "$BUSYBOX" "$@" --
}

with_files stat -L -c '%s %a %n'
echo
with_files cat
