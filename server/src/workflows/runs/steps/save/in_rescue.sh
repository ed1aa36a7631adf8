# shellcheck shell=sh
# SCRATCH COMMAND... Runs as root in a helper VM, which has a copy of the agent's disk at /rescue. Git
# knows worktrees by their whole paths, so the folders that can hold one go back to where they were.
set -eu
for folder in workspace home root tmp var/tmp opt srv mnt; do
    [ ! -d "/rescue/$folder" ] || mount --bind "/rescue/$folder" "/$folder"
done
mkdir -p "$1"
shift
exec "$@"
