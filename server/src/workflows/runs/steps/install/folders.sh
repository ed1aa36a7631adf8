# shellcheck shell=bash
# ACTION FOLDER. An install works at the checkout's own path, since tools write that path into what they
# install. So the checkout and the install's folder take turns there. Each action can be repeated.
set -euo pipefail
shopt -s dotglob nullglob
repo=$2
checkout=${repo%/*}/.paddock-checkout
installed=${repo%/*}/.paddock-installed

# An image may lack even mkdir.
command_not_found_handle() {
    /run/paddock/toolbox/usr/bin/busybox "$@"
}

# The checkout's files and submodules, and the folders that hold them.
declare -A tracked=([.git]=yes)

unpack() {
    mkdir -p "$repo"
    /run/paddock/toolbox/usr/bin/busybox tar -x -o -m -C "$repo"
}

unpack_in_place() {
    [[ -e $checkout ]] || mv "$repo" "$checkout"
    unpack
}

set_aside() {
    [[ -e $installed || ! -e $repo ]] || mv "$repo" "$installed"
}

read_tracked() {
    local path
    # Git lets root read a repository that belongs to the user of this variable.
    SUDO_UID=$(stat -c %u "$repo") git -C "$repo" -c core.fsmonitor= ls-files -z --recurse-submodules >"$installed.list"
    while IFS= read -r -d '' path; do
        until [[ ${tracked[$path]-} ]]; do
            tracked[$path]=yes
            path=${path%/*}
        done
    done <"$installed.list"
    rm "$installed.list"
}

is_folder() {
    [[ -d $1 && ! -L $1 ]]
}

# Takes a folder of the install, as an empty prefix or one with a last slash.
move_entries() {
    local entry path
    for entry in "$installed/$1"*; do
        path=${entry#"$installed"/}
        [[ $path != .git && $path != */.git ]] || continue
        # The mount point of a volume cannot be removed, and is filled instead.
        if [[ ! ${tracked[$path]-} ]] && rm -rf "${repo:?}/$path" 2>/dev/null; then
            mv "$entry" "$repo/$path"
        elif is_folder "$entry" && is_folder "$repo/$path"; then
            move_entries "$path/"
        fi
    done
}

# Moves what the install has made into the checkout, whose tracked files stay as they are.
merge() {
    if [[ -e $checkout ]]; then
        set_aside
        mv "$checkout" "$repo"
    fi
    [[ -e $installed ]] || return 0
    read_tracked
    move_entries ''
    rm -rf "$installed"
}

"$1"
