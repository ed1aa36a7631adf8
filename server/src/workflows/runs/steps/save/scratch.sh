# shellcheck shell=bash disable=SC2034,SC2154 # The parts of the script share their variables.
# The first part of the script that saves a workspace: its arguments, and the scratch repository.
#
# The script reads the agent's repositories, and writes only to SCRATCH. It prints notes, each ended by a
# NUL, then an empty note, then the contents of the LFS files that the notes name, and then a git bundle if
# anything is new. manifest.rs reads that.
set -euo pipefail
shopt -s inherit_errexit nullglob

mode=$1   # `record` describes what the set-up left, and `save` and `print_diff` take that description on their input.
repo=$2
scratch=$3
base=$4
branch=$5
started=$6 # In seconds. Dating commits from this gives the same work the same commit in every save.
subject=$7 # For the commit of what was not committed.
max_lfs_bytes=$8
max_lfs_files=$9
workspace=${repo%/*}
declare -A author_variables=([name]=${GIT_AUTHOR_NAME-} [email]=${GIT_AUTHOR_EMAIL-})

# Git's warnings would bury the cause of a failure.
exec 3>&2 2>"$scratch/errors"
trap '[[ $? == 0 ]] || tail -n 2 "$scratch/errors" >&3' EXIT

# Of an image's own programs, only git is needed.
command_not_found_handle() {
    /run/paddock/toolbox/usr/bin/busybox "$@"
}

unset "${!GIT_@}" XDG_CONFIG_HOME
export HOME=$scratch TMPDIR=$scratch LC_ALL=C GIT_CONFIG_NOSYSTEM=1 GIT_OPTIONAL_LOCKS=0 GIT_NO_LAZY_FETCH=1
export GIT_NO_REPLACE_OBJECTS=1
cd "$scratch"
git init --quiet --bare --template= git
export GIT_DIR=$scratch/git
mkdir -p blobs/info blobs/pack git/objects/info
# Files go to a folder of their own, so that too many of them cannot keep commits from being saved.
echo "$scratch/blobs" >git/objects/info/alternates
cat >>git/config <<END
[core]
    bare = false
    bigFileThreshold = 16m
    excludesFile = $scratch/ignored
    safecrlf = false
[pack]
    threads = 1
    windowMemory = 32m
END
empty_tree=$(git hash-object -w -t tree /dev/null)
empty_blob=$(git hash-object -w /dev/null)

die() {
    echo "$1" >&2
    exit 1
}

note() {
    printf '%s\0' "$*"
}

# Reads what a command prints into an array, split at NULs. Unlike a pipe, this fails if the command does.
collect() {
    "${@:2}" >"$scratch/collected"
    mapfile -d '' "$1" <"$scratch/collected"
}

each() {
    (($# == 0)) || printf '%s\0' "$@"
}

# Asks one of the agent's repositories, which may be broken in any way.
ask() {
    (
        unset GIT_INDEX_FILE GIT_WORK_TREE
        git -c core.fsmonitor=false -c log.showSignature=false --git-dir="$1" "${@:2}"
    )
}

# The folders where Git LFS keeps contents, for each repository that has been opened.
lfs_stores=()

# Sets `store` to a checkout's git folder and `common` to the one that has its objects and refs.
open_repository() {
    local storage
    store=$(ask "$1/.git" rev-parse --absolute-git-dir) || return 1
    common=$(ask "$store" rev-parse --git-common-dir)
    echo "$common/objects" | tee -a "$scratch/blobs/info/alternates" >>"$GIT_DIR/objects/info/alternates"
    storage=$(HOME=$home ask "$store" config lfs.storage) || storage=lfs
    [[ $storage == /* ]] || storage=$common/$storage
    lfs_stores+=("$storage")
}

is_ancestor() {
    git merge-base --is-ancestor "$1" "$2"
}

# Commits that were there before the agent, or that it only fetched, are listed in this file.
old=$scratch/old
echo "^$base" >"$old"

is_new() {
    [[ $(git rev-list --ignore-missing --max-count=1 --stdin "$1" <"$old") ]]
}

# Whether every object is there that a commit adds to the base. A partial clone may lack old files of a
# branch that the agent has merged, and the forge has those.
is_whole() {
    local promises=("$repo"/.git/objects/pack/*.promisor)
    git cat-file -e "$1" || return 1
    if [[ $has_base && $common == "$repo/.git" ]] && ((${#promises[@]} > 0)); then
        git rev-list --objects --quiet --ignore-missing --stdin "$1" <"$old"
    else
        git rev-list --objects --quiet "$1" ${has_base:+"^$base"}
    fi
}
