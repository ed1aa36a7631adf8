# shellcheck shell=sh
# FOLDER. Turns on the LFS filter in a checkout and its submodules, also for an agent that starts to use LFS.
# Prints something if any of those repositories uses LFS already.
set -eu
cd "$1"
enable='
    if git grep --quiet --cached filter=lfs -- .gitattributes "*/.gitattributes"; then echo used; fi
    command -v git-lfs >/dev/null || exit 0
    git config filter.lfs.clean "git-lfs clean -- %f"
    git config filter.lfs.smudge "git-lfs smudge -- %f"
    git config filter.lfs.process "git-lfs filter-process"
    git config filter.lfs.required true'
sh -ec "$enable"
[ ! -e .gitmodules ] || git submodule --quiet foreach --recursive "$enable"
