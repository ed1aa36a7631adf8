# shellcheck shell=sh
# Puts the workspace on top of the run's saved result, and merges what others have pushed. The repository has the
# objects of both already. Fails if the merge is left to the agent, and no file of the workspace is changed then.
set -eu
cd "$1"
branch=$2
published_branch=$3
base=$4
result=$5   # Empty if there is none.
tip=$6      # Empty unless others have pushed.
saved_at=$7 # In seconds.

git() {
    command git -c core.hooksPath=/dev/null -c commit.gpgSign=false -c merge.autoStash=false \
        -c merge.verifySignatures=false --no-pager "$@"
}
store=$(git rev-parse --absolute-git-dir)
scratch=$store/paddock-catch-up
mkdir -p "$scratch"
trap 'rm -rf "$scratch"' EXIT

is_ancestor() {
    git merge-base --is-ancestor "$1" "$2"
}

is_in_an_operation() {
    for marker in rebase-merge rebase-apply MERGE_HEAD CHERRY_PICK_HEAD REVERT_HEAD; do
        [ ! -e "$store/$marker" ] || return 0
    done
    [ -n "$(git ls-files --unmerged)" ]
}

# Whether the result was saved from these files, and not from another branch or checkout.
holds_result() (
    export GIT_INDEX_FILE="$scratch/index"
    git read-tree "$result" || return
    git update-index -q --refresh >/dev/null || true
    { echo /; git diff-files --name-only; } >"$scratch/different"
    git diff-tree -r --name-only --diff-filter=d "$base" "$result" >"$scratch/written"
    [ ! -s "$scratch/written" ] || grep -qvxFf "$scratch/different" "$scratch/written"
)

# A save commits what was uncommitted, and leaves out the set-up's files, without writing to this repository.
# So the forge may have commits that stand for the same work as this checkout's files and commits.
adopt_result() {
    ! is_ancestor "$result" HEAD && [ -z "$(git for-each-ref --contains "$result" refs/heads)" ] || return 0
    is_ancestor HEAD "$result" || [ "$(git log -1 --format=%ct)" -le "$saved_at" ] || return 0
    holds_result || return 0
    git reset --quiet --mixed "$result" --
    git update-ref refs/paddock/published "$result"
}

# A merge leaves a submodule's checkout as it was, which the next save would take for a change back.
follow_submodules() {
    git -c core.quotePath=false diff-tree -r --diff-filter=M "$1" HEAD | grep '^:160000 160000' | cut -f 2 |
        while IFS= read -r path; do
            git --literal-pathspecs submodule --quiet update -- "$path" || echo "The submodule $path is not up to date"
        done
}

merge_tip() {
    before=$(git rev-parse HEAD)
    # A download that fails would leave the merge half done.
    if ! (
        export GIT_LFS_SKIP_SMUDGE=1
        git merge --quiet --ff --no-edit --no-overwrite-ignore -m "Merge origin/$published_branch" "$tip"
    ); then
        [ ! -e "$store/MERGE_HEAD" ] || git merge --abort
        return 1
    fi
    follow_submodules "$before"
    [ ! -d "$store/lfs" ] || git lfs pull || echo 'Some LFS files have only their pointers'
}

if [ -n "$tip" ]; then
    # A save counts a branch that was pushed as the run's own work, and never rewrites a published commit.
    git update-ref -m 'pushed to the pull request' "refs/remotes/origin/$published_branch" "$tip"
fi
status=0
if is_in_an_operation; then
    status=1
else
    [ -z "$result" ] || adopt_result
    [ -z "$tip" ] || merge_tip || status=1
    if [ "$status" = 0 ] && is_ancestor "refs/heads/$branch" HEAD 2>/dev/null; then
        git branch --quiet --force "$branch" HEAD 2>/dev/null || true
    fi
fi
[ -z "$tip" ] || git update-ref refs/paddock/published "$tip"

if [ -n "$tip" ] && [ "$status" != 0 ]; then
    echo "Others have pushed to $published_branch. Their commits are in origin/$published_branch, and have not been merged"
    exit 1
fi
git log -1 --format='At %h %s'
