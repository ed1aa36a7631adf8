# shellcheck shell=sh
# Clones the run's repository. The folder may hold the repository already, from a prepared snapshot.
folder=$1
source=$2 # An address, or the path of a bundle.
base=$3   # Empty for the repository's default branch.
branch=$4
empty_base=$5 # The text of the commit that an empty repository starts from.
history_limit=$6

# PADDOCK_PUSHES_BASE is set if the run's result is to be pushed to the branch that it starts from.
flag=--base
[ -z "${PADDOCK_PUSHES_BASE-}" ] || flag=--branch

# Prints the names of the origin's branches.
list_branches() {
    git for-each-ref --format='%(refname:lstrip=3)' refs/remotes/origin | sed '/^HEAD$/d'
}

fail() {
    printf '%s. Name one of these with %s:\n' "$1" "$flag" >&2
    list_branches | head -n 8 >&2
    exit 1
}

git -c init.defaultBranch="$branch" init --quiet "$folder"
cd "$folder" || exit
git config remote.origin.url "$source"
git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
git config push.default current
git symbolic-ref --delete refs/remotes/origin/HEAD 2>/dev/null || true

default=${base:-main}
if [ -f "$source" ]; then
    git fetch --quiet --no-recurse-submodules origin "+HEAD:refs/remotes/origin/$default" '+refs/tags/*:refs/tags/*'
else
    fetch_history "$history_limit"
    if [ -z "$(list_branches)" ]; then
        echo 'The repository is empty'
        git mktree </dev/null >/dev/null
        git update-ref "refs/remotes/origin/$default" "$(printf %s "$empty_base" | git hash-object -w -t commit --stdin)"
    elif git remote set-head origin --auto >/dev/null 2>&1; then
        default=$(git symbolic-ref refs/remotes/origin/HEAD)
        default=${default#refs/remotes/origin/}
        if [ "$flag" = --branch ] && [ "$base" = "$default" ]; then
            echo "$base is the default branch, which Paddock never pushes to. Leave --branch out" >&2
            exit 1
        fi
    elif [ -z "$base" ]; then
        # A forge's default branch need not exist, if the first push was of another.
        [ "$(list_branches | wc -l)" -eq 1 ] || fail 'The repository has no default branch'
        default=$(list_branches)
    fi
fi
base=${base:-$default}
start=refs/remotes/origin/$base
git show-ref --quiet --verify "$start" || fail "The repository has no branch $base"
git symbolic-ref refs/remotes/origin/HEAD "refs/remotes/origin/$default"

# PADDOCK_COMMIT is the commit that an earlier clone of this run has found at the base.
if [ -n "${PADDOCK_COMMIT-}" ] && ! git cat-file -e "$PADDOCK_COMMIT" 2>/dev/null; then
    echo "The branch $base was rewritten during the install. Start the run again" >&2
    exit 1
fi
git checkout --quiet --force --no-track -B "$branch" "${PADDOCK_COMMIT:-$start}"
# As in any clone, for `git diff main`. The name may be taken, by the run's own branch or its folder.
git branch --quiet --force --track -- "$base" "$start" 2>/dev/null || true
git --no-pager log -1 --format="On $branch, at %h %s"
