# shellcheck shell=sh
# FOLDER. Turns on the LFS filter in a checkout and its submodules, also for an agent that starts to use LFS.
# Prints something if any of those repositories uses LFS already.
set -eu
cd "$1"
# shellcheck disable=SC2016 # Another shell expands this.
enable='
    used=$(git grep --cached --files-with-matches filter=lfs -- .gitattributes "*/.gitattributes" || true)
    [ -z "$used" ] || echo used
    command -v git-lfs >/dev/null || exit 0
    git config filter.lfs.clean "git-lfs clean -- %f"
    git config filter.lfs.smudge "git-lfs smudge -- %f"
    git config filter.lfs.process "git-lfs filter-process"
    git config filter.lfs.required true
    # Like the filter, this leaves a hook of the project alone.
    [ -z "$used" ] || git lfs update >/dev/null 2>&1 || true'
sh -ec "$enable"
[ ! -e .gitmodules ] || git submodule --quiet foreach --recursive "$enable"
