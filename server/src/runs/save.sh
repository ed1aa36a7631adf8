# shellcheck shell=sh
# FOLDER BASE FINAL BRANCH. Prints a bundle of all that is new since BASE, or nothing. What is not committed
# becomes one more commit. Unless FINAL is "true", the agent is at work and must not notice.
set -eu
cd "$1"
git() { command git -c core.hooksPath=/dev/null -c core.fsmonitor=false -c commit.gpgSign=false "$@"; }

store=$(git rev-parse --absolute-git-dir)
index=$store/paddock-index
# A save that was killed leaves its locks. One that lost power leaves empty files, which git would trust.
rm -f "$index" "$index.lock" "$store/refs/paddock/work.lock"
for file in "$store"/objects/??/[0-9a-f]* "$store/refs/paddock/work"; do
    [ -s "$file" ] || rm -f "$file"
done

head=$(git rev-parse --quiet --verify HEAD) || head=$2
cp -p "$store/index" "$index" || GIT_INDEX_FILE=$index git read-tree "$head"
# One file that cannot be added must not cost the rest.
GIT_INDEX_FILE=$index git add --all --ignore-errors || [ $? = 1 ]
tree=$(GIT_INDEX_FILE=$index git write-tree)

# An agent that has committed on its branch may then have looked at an older commit.
if [ "$tree" = "$(git rev-parse "$head^{tree}")" ] && git merge-base --is-ancestor "$head" "refs/heads/$4" 2>/dev/null; then
    head=$(git rev-parse "refs/heads/$4")
    tree=$(git rev-parse "$head^{tree}")
fi

# A head that was moved back needs a commit too, as a bundle cannot name one that it does not hold.
if [ "$tree" != "$(git rev-parse "$head^{tree}")" ] || { [ "$head" != "$2" ] && git merge-base --is-ancestor "$head" "$2"; }; then
    head=$(git commit-tree -p "$head" -m "Save uncommitted work" "$tree")
    # So that a later attempt builds on it.
    if [ "$3" = true ] && git update-ref HEAD "$head"; then
        mv "$index" "$store/index"
        rm -f "$store/index.lock"
    fi
fi
git update-ref refs/paddock/work "$head"

set -- refs/paddock/work --branches --glob='refs/stash*' "^$2"
# On a line of its own, so that a failure is not taken for "nothing is new".
newest=$(git rev-list -1 "$@")
[ -z "$newest" ] || git bundle create --quiet - "$@"
