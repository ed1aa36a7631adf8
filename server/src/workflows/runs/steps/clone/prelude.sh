# shellcheck shell=sh
# The start of each script of the clone. A prepared snapshot may have hooks, and no code of the
# repository's may run before its submodules have been listed.
set -eu
export GIT_TERMINAL_PROMPT=0
# A later step checks out the LFS files, whether or not the image has Git LFS.
export GIT_LFS_SKIP_SMUDGE=1
git() {
    command git -c core.hooksPath=/dev/null -c core.fsmonitor= -c submodule.recurse=false "$@"
}
