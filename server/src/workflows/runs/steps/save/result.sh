# shellcheck shell=bash disable=SC2004,SC2034,SC2154 # The parts of the script share their variables.
# Finding every line of work in a repository, and choosing the one that is the run's result.

# Commits to save, in order, and what each is called.
kept=()
declare -A name_of=() is_name_taken=()
# Commits that could be the result, the likeliest first.
candidates=()
# Checkouts that have only gained untracked files, such as a log, away from where the agent worked.
leftovers=()
# Where the agent stands, if that is on a branch and has work.
settled=
# Commits that were fetched, in the form of the file `old`.
upstream=$scratch/upstream
: >"$upstream"

keep() {
    local name=${2//[^A-Za-z0-9_-]/-} count=1 unique
    [[ ! ${name_of[$1]-} ]] || return 0
    name=${name:0:80}
    unique=$name
    while [[ ${is_name_taken[${unique,,}]-} ]]; do
        unique=$name-$((++count))
    done
    is_name_taken[${unique,,}]=yes
    name_of[$1]=$unique
    kept+=("$1")
}

# Keeps a commit if it is new, or as much of it as can be kept. Fails unless it was kept whole.
keep_new() {
    [[ $1 ]] && is_new "$1" || return 1
    if [[ $keeps_history ]] && is_whole "$1"; then
        keep "$1" "$2"
        return
    fi
    local files
    if files=$(make_commit "$(git rev-parse "$1^{tree}")" '' "The files of $1") && is_whole "$files"; then
        keep "$files" "$2"
    else
        note unsaved "the commit $1 in $common"
    fi
    return 1
}

offer() {
    ! keep_new "$1" "$2" || candidates+=("$1")
}

# A remote branch that the agent has pushed to holds its own work.
note_upstream() {
    local id ref
    while read -r id ref; do
        [[ ! ${is_known[$id]-} && $(ask "$store" log --walk-reflogs --max-count=1 --format=%gs "$ref") == *push* ]] || echo "^$id"
    done < <(ask "$store" for-each-ref --format='%(objectname) %(refname)' refs/remotes) | tee -a "$upstream" >>"$old"
}

# Takes what to start names with.
read_refs() {
    local id ref
    while read -r id ref; do
        if git cat-file -e "$id"; then
            offer "$id" "$1branch-${ref#refs/heads/}"
        else
            note unsaved "the branch ${ref#refs/heads/} in $common"
        fi
    done < <(ask "$store" for-each-ref --sort=-committerdate --format='%(objectname) %(refname)' refs/heads)
    for id in $(ask "$store" log --walk-reflogs --format=%H refs/stash; ask "$store" rev-parse -q --verify refs/stash); do
        ! keep_new "$id" "$1stash-${id:0:7}" || has_stash=yes
    done
}

unfinished_operation() {
    local marker
    for marker in rebase-merge:rebase rebase-apply:rebase MERGE_HEAD:merge CHERRY_PICK_HEAD:cherry-pick REVERT_HEAD:revert; do
        [[ -e $store/${marker%:*} ]] && echo "${marker#*:}" && return
    done
    [[ ! $(ask "$store" ls-files --unmerged) ]] || echo conflict
}

# Takes a folder, what to start names with, and the commit to use if its HEAD is of no use. Sets `tip`
# to its files as a commit, and `unfinished`.
read_checkout() {
    local head id line
    head=$(ask "$store" rev-parse --quiet --verify 'HEAD^{commit}') || head=
    if [[ $head && ! $keeps_history ]] || { [[ $head ]] && ! is_whole "$head"; }; then
        keep_new "$head" "$2head" || true
        read_files "$1" "$store" "$(git rev-parse --verify -q "$head^{tree}" || echo "$empty_tree")"
        [[ $tree != "$(git rev-parse --verify -q "$head^{tree}")" ]] || is_known[$tree]=yes
        head=$3
    else
        head=${head:-$3}
        read_files "$1" "$store" "${head:-$empty_tree}"
    fi
    tip=$head
    if [[ $tree != "$(git rev-parse "${head:-$empty_tree}^{tree}")" && ! ($1 != "$repo" && ${is_known[$tree]-}) ]]; then
        tip=$(commit_uncommitted "$tree" "$head")
        skipped_hooks[$tip]=$(list_commit_hooks "$1")
    fi
    [[ ! $staged_tree ]] || keep_new "$(make_commit "$staged_tree" "$head" 'Save staged work')" "$2staged" || true
    for line in "$store"/{rebase-merge/autostash,rebase-apply/autostash,MERGE_AUTOSTASH}; do
        [[ -f $line ]] || continue
        id=$(<"$line")
        keep_new "$id" "$2autostash-${id:0:7}" || true
    done
    # Commits that were made on no branch, and then left.
    while read -r line; do
        [[ $line =~ ^checkout:\ moving\ from\ ([0-9a-f]{40})\  ]] && abandoned+=("${BASH_REMATCH[1]}")
    done < <(ask "$store" log --walk-reflogs --format=%gs HEAD)

    unfinished=$(unfinished_operation)
    local is_on_branch=
    ! ask "$store" symbolic-ref --quiet HEAD >/dev/null || is_on_branch=yes
    if [[ $unfinished ]]; then
        # Its files may hold conflict markers, so they are never the result.
        keep_new "$tip" "$2unfinished-$unfinished" || true
        [[ $unfinished == rebase ]] || offer "$head" "$2head"
    elif [[ $tip != "$head" && ! $has_edits && ($1 != "$repo" || ! $is_on_branch) ]]; then
        offer "$head" "$2head"
        ! keep_new "$tip" "$2untracked" || leftovers+=("$tip")
    else
        [[ $tip == "$head" ]] || offer "$tip" "$2uncommitted"
        [[ $is_on_branch && $tip == "$head" ]] || offer "$head" "$2head"
        if [[ $1 == "$repo" && $is_on_branch ]] && is_new "$tip" && { [[ $has_edits ]] || is_new "$head"; }; then
            settled=$tip
        fi
    fi
}

# Whether the second commit has nothing that the first lacks, as after a rebase or a squash.
supersedes() {
    is_ancestor "$2" "$1" || [[ $(git rev-parse "$1^{tree}") == "$(git rev-parse "$2^{tree}")" ]] ||
        { git merge-base "$1" "$2" >/dev/null && [[ $(git cherry "$1" "$2") != *+* ]]; }
}

# Sets `result` to the evident result or else the likeliest, and `rivals` to the others that it could be.
choose_result() {
    local commit newest own
    result=$settled
    rivals=()
    ((${#candidates[@]} > 0)) || candidates=("${leftovers[@]}")
    ((${#candidates[@]} > 0)) || return 0
    newest=$(git merge-base --independent "${candidates[@]}")
    own=$(ask "$main_store" rev-parse --quiet --verify "refs/heads/$branch") || own=
    [[ $result || ! $own || $newest != *"$own"* ]] || result=$own
    # Commits come before files that were never committed.
    for commit in "${candidates[@]}"; do
        [[ $result || $newest != *"$commit"* || ${name_of[$commit]} == *uncommitted ]] || result=$commit
    done
    result=${result:-${newest:0:40}}
    for commit in $newest; do
        supersedes "$result" "$commit" || rivals+=("$commit")
    done
    for commit in "${leftovers[@]}"; do
        [[ $settled || $(git rev-parse "$commit^") != "$result" ]] || result=$commit
    done
}
