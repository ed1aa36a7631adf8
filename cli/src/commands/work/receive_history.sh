# shellcheck shell=sh
# Takes in the laptop's commits, and touches no file of the checkout. The input is lines for tags and for
# the ends of a shallow history, an empty line, and a pack.
set -eu
folder=$1
format=$2
commit=$3     # Empty if the laptop has no commit yet.
branch=$4     # In full. Empty if the laptop's HEAD is detached.
old_commit=$5 # What the pack builds on, if anything.
old_branch=$6
replaces=$7 # Not empty if a repository that is there came with the template.

git() {
    command git -c core.hooksPath=/dev/null -c core.fsmonitor= "$@"
}

has_own_commits() {
    [ -n "$(git rev-list --ignore-missing --max-count=1 "$1" --not --glob='refs/paddock/sent/*' --)" ]
}

cd "$folder"
[ -z "$replaces" ] || rm -rf .git
is_new=
if [ ! -e .git ]; then
    is_new=yes
    git -c init.defaultBranch=main init --quiet --object-format="$format"
    if command -v git-lfs >/dev/null; then
        git config filter.lfs.clean 'git-lfs clean -- %f'
        git config filter.lfs.smudge 'git-lfs smudge -- %f'
        git config filter.lfs.process 'git-lfs filter-process'
    fi
fi
[ -z "$old_commit" ] || git cat-file -e "$old_commit"

tags=
while read -r kind id name && [ -n "$kind" ]; do
    case $kind in
    shallow) echo "$id" >>.git/shallow ;;
    tag) tags="${tags}update $name $id
" ;;
    esac
done
if [ -n "$commit" ]; then
    git index-pack --stdin >/dev/null
    git update-ref "refs/paddock/sent/$commit" "$commit"
    git update-ref refs/laptop "$commit"
    printf %s "$tags" | git update-ref --stdin
fi

# HEAD follows the laptop's only while the session has not gone its own way.
if [ -z "$is_new" ]; then
    [ "$(git symbolic-ref --quiet HEAD || true)" = "$old_branch" ] || exit 0
    if [ -e .git/MERGE_HEAD ] || has_own_commits HEAD || has_own_commits "${branch:-HEAD}"; then
        exit 0
    fi
fi
[ -z "$branch" ] || git symbolic-ref HEAD "$branch"
if [ -n "$commit" ]; then
    git update-ref --no-deref "${branch:-HEAD}" "$commit"
    git read-tree --reset "$commit"
fi
