# shellcheck shell=sh
# Prints a line with the number of the session's own commits and a hash of their tips. Unless that hash
# is the known one, a bundle of those commits follows.
set -eu
folder=$1
known=$2

cd "$folder"
[ -e .git ] || exit 0
set -- --branches
! git rev-parse --quiet --verify HEAD >/dev/null || set -- "$@" HEAD
tips=$(git rev-parse "$@" --symbolic-full-name "$@" | git hash-object --stdin)
set -- "$@" --not --glob='refs/paddock/sent/*'
count=$(git rev-list --count "$@" --)
echo "$count $tips"
[ "$count" = 0 ] || [ "$tips" = "$known" ] || git bundle create --quiet - "$@" --
