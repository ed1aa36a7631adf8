# shellcheck shell=sh
# Fetching a repository's history, as much of it as is worth its size.
#
# Every commit, tree and tag is fetched, so that `git log` and `git describe` always work. Only old versions
# of files are left out, and git fetches those when it needs them. A forge does not tell how large a history
# is, so each way is tried under a limit on the size of its pack.

# Takes a limit in KiB, and options. Fails if the pack is larger, and ends the script on any other error.
fetch_within() {
    blocks=$(($1 * 2))
    shift
    complaint=$(
        trap '' XFSZ
        ulimit -f "$blocks"
        LC_ALL=C git -c fetch.unpackLimit=1 fetch --quiet "$@" origin 2>&1
    ) && return
    case $complaint in
    *'File too large'*)
        rm -f .git/objects/pack/tmp_*
        return 1
        ;;
    *)
        printf '%s\n' "$complaint" >&2
        exit 128
        ;;
    esac
}

# Whether the forge can leave files out, and can also send one later.
can_filter() {
    GIT_TRACE_PACKET=1 git ls-remote origin HEAD 2>&1 |
        grep -aEq 'fetch=.*filter|allow-reachable-sha1-in-want.* filter'
}

# Takes the limit in KiB for a whole history. One without its large files may be four times as large.
fetch_history() {
    if [ -n "$(git for-each-ref --count=1 refs/remotes/origin)" ]; then
        git fetch --quiet --prune --no-recurse-submodules origin
    elif fetch_within "$1"; then
        return
    elif ! can_filter; then
        git fetch --quiet origin
    else
        if fetch_within $(($1 * 4)) --filter=blob:limit=256k; then
            echo 'The history is large, so old files of over 256 KiB are fetched only when git needs them'
        else
            git fetch --quiet --filter=blob:none origin
            echo 'The history is large, so old files are fetched only when git needs them'
        fi
        # Later fetches are whole, since a save can reach no forge. Git would replace a filter that is unset.
        git config remote.origin.partialCloneFilter blob:limit=2g
    fi
}
