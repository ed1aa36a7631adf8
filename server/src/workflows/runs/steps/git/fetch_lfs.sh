# shellcheck shell=sh
# FOLDER `pull`|`checkout`. Puts the contents of LFS files in place of their pointers: from the forge, or
# for a folder that was sent, from what came with the folder.
set -eu
export GIT_TERMINAL_PROMPT=0
cd "$1"
case ${GIT_LFS_SKIP_SMUDGE-} in
1 | true | yes | on)
    echo 'GIT_LFS_SKIP_SMUDGE is set, so LFS files stay pointers'
    exit
    ;;
esac

fail() {
    # shellcheck disable=SC2016 # The backticks are Markdown's.
    echo 'To run with pointers in place of the LFS files, add `--env GIT_LFS_SKIP_SMUDGE=1`' >&2
    exit 1
}

# A folder's session has no forge to ask for the contents of other commits.
[ "$2" = pull ] || git config lfs.skipDownloadErrors true
fetch='if git grep --quiet --cached filter=lfs -- .gitattributes "*/.gitattributes"; then git lfs'
sh -ec "$fetch $2; fi" || fail
[ ! -e .gitmodules ] || git submodule --quiet foreach --recursive "$fetch pull; fi" || fail
echo 'The LFS files are checked out'
