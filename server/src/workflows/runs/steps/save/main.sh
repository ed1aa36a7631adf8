# shellcheck shell=bash disable=SC2004,SC2034,SC2154 # The parts of the script share their variables.
# The last part of the script that saves a workspace: which repositories it reads, and what it prints.

# In KiB. A repository beside the run's with more history than this is saved as its files alone.
readonly MAX_OTHER_HISTORY=$((100 << 10))

shopt -s lastpipe
has_base=
has_stash=
keeps_history=yes
abandoned=()
# Files in the folder of a submodule that was never checked out.
strays=()
work=
result=
rivals=()

find_global_ignores() {
    global_ignores=$(HOME=$home git config --global --path core.excludesFile) || global_ignores=$home/.config/git/ignore
}

list_worktrees() {
    local link folder
    worktrees=()
    for link in "$common"/worktrees/*/gitdir; do
        folder=$(cd "${link%/*}" && cd "$(dirname -- "$(<"$link")")" && pwd -P) || continue
        worktrees+=("$folder")
        is_worktree[$folder]=yes
    done
}

# Sets `others` to the checkouts of other repositories in the workspace, apart from ignored ones.
list_other_checkouts() {
    local folder
    others=()
    { find "$workspace" -xdev -name .git -prune -print0 || true; } | while IFS= read -r -d '' folder; do
        folder=${folder%/.git}
        [[ $folder == "$repo" || ${is_worktree[$folder]-} ]] && continue
        [[ $folder == "$repo"/* ]] && (cd "$repo" && git --work-tree=. check-ignore --quiet --no-index -- "$folder") && continue
        others+=("$folder")
    done
}

record() {
    local folder entry
    open_repository "$repo" || die "the set-up left no repository in $repo"
    has_base=yes
    home=$(awk -F : -v owner="$(stat -c %u "$repo")" '$3 == owner { print $6; exit }' /etc/passwd)
    find_global_ignores
    choose_base
    note home "$home"
    record_identity
    record_base
    record_commits "$store"
    list_worktrees
    read_files "$repo" "$store" "$base"
    record_files "$tree"
    list_other_checkouts
    for folder in "${worktrees[@]}" "${others[@]}"; do
        open_repository "$folder" || continue
        record_commits "$store"
        read_files "$folder" "$store" "$(ask "$store" rev-parse --quiet --verify HEAD || echo "$empty_tree")"
        note known "$tree"
    done
    for entry in "$workspace"/*; do
        note entry "${entry##*/}"
    done
}

read_main_repository() {
    local folder id name own
    main_store=$store
    note_upstream
    # What the forge has of the run's branch must not be rewritten.
    ! id=$(ask "$store" rev-parse --quiet --verify refs/paddock/published) || echo "^$id" >>"$upstream"
    list_worktrees
    read_checkout "$repo" '' "$base"
    [[ ! $unfinished ]] || note unfinished "$unfinished"
    read_refs ''
    while read -r id name; do
        [[ ${is_known[$id]-} ]] || keep_new "$(git rev-parse --quiet --verify "$id^{commit}")" "tag-${name#refs/tags/}" || true
    done < <(ask "$store" for-each-ref --format='%(objectname) %(refname)' refs/tags)
    for folder in "${worktrees[@]}"; do
        store=$(ask "$folder/.git" rev-parse --absolute-git-dir) || store=$main_store
        read_checkout "$folder" "worktree-${folder##*/}-" "$base"
        [[ ! $unfinished ]] || note unfinished "$unfinished"
    done
    for id in "${abandoned[@]}"; do
        offer "$id" "detached-${id:0:7}"
    done

    choose_result
    # The branch may have moved with no commit of the agent's own, by a reset or a fast-forward.
    if [[ ! $result ]] && own=$(ask "$main_store" rev-parse --quiet --verify "refs/heads/$branch") && is_whole "$own"; then
        result=$own
        [[ $own == "$base" ]] || ! is_ancestor "$own" "$base" ||
            result=$(make_commit "$(git rev-parse "$own^{tree}")" "$base" "Go back to ${own:0:12}")
    fi
    [[ $result ]] && leave_out_setup "$result"
    if [[ $work == "$base" || ! $work ]]; then
        work=
        [[ ! $has_stash ]] || note stashed
    else
        is_ancestor "$base" "$work" || note unrelated
        note_mixed_files "$work"
        note_skipped_hooks "$result"
    fi
}

# The files are all that is left, or they are in a new repository that knows nothing of the base.
read_files_alone() {
    note history_lost
    read_files "$repo" '' "$empty_tree"
    [[ $(ls -A "$repo") ]] || die "$repo is empty"
    [[ $tree != "$base_tree" ]] || return 0
    work=$(commit_uncommitted "$tree" "$base")
    # This keeps git from looking for the commit's parent.
    echo "$work" >"$GIT_DIR/shallow"
}

# The files of a new repository inside the run's are in the result already. Those of a submodule cannot be.
read_other_checkout() {
    local name=${1#"$workspace"/} count=${#kept[@]} candidates=() leftovers=() abandoned=() settled has_stash id
    name=${name#"${repo##*/}"/}
    open_repository "$1" || return 0
    keeps_history=
    (($(du -sk "$common/objects" | cut -f 1) > MAX_OTHER_HISTORY)) || keeps_history=yes
    note_upstream
    read_checkout "$1" "in-$name-" ''
    read_refs "in-$name-"
    for id in "${abandoned[@]}"; do
        offer "$id" "in-$name-detached-${id:0:7}"
    done
    ((${#kept[@]} > count)) && [[ $1 != "$repo" ]] || return 0
    if [[ $1 == "$repo"/* ]]; then
        ! (cd "$repo" && GIT_WORK_TREE=$repo is_submodule "${1#"$repo"/}") || note elsewhere "$1"
    elif [[ ! $work ]] || { is_ancestor "$base" "${kept[count]}" && ! is_ancestor "${kept[count]}" "$result"; }; then
        note elsewhere "$1"
    fi
}

read_stray() {
    read_files "$1" '' "$empty_tree"
    [[ $tree != "$empty_tree" ]] || return 0
    keep "$(commit_uncommitted "$tree" '')" "in-${1#"$repo"/}-uncommitted"
    note elsewhere "$1"
}

# Prints the bundle's refs. A commit that another one contains needs none.
list_refs() {
    local commit id ref newest=
    [[ ! $work ]] || echo "$work refs/paddock/work"
    ((${#kept[@]} == 0)) || newest=$(git merge-base --independent "${kept[@]}" ${result:+"$result"})
    for commit in "${kept[@]}"; do
        [[ $newest == *"$commit"* || " ${candidates[*]} " == *" $commit "* || ${name_of[$commit]} == *branch-* ]] || continue
        [[ $result ]] && is_ancestor "$commit" "$result" && continue
        echo "$commit refs/paddock/other/${name_of[$commit]}"
    done
    [[ $has_base ]] || return 0
    while read -r id ref; do
        [[ ${name_of[$id]-} ]] || continue
        [[ $work == "$result" ]] || ! is_ancestor "$id" "$result" || continue
        echo "$id $ref"
    done < <(ask "$main_store" for-each-ref --format='%(objectname) %(refname)' refs/heads refs/stash)
}

# Reads commits, and prints the objects that they add to the base. Without the base, its objects that the
# commits still have are missing too.
list_objects() {
    git rev-list --objects --missing=allow-any ${has_base:+"^$base"} --stdin
}

# The commit that stands in for an empty repository's base is at no forge, so the bundle must hold it.
# protocol/src/run/saved.rs has the same commit.
is_base_empty() {
    local author='Paddock run <run@paddock.invalid>' started=946684800
    [[ $base == "$(make_commit "$empty_tree" '' 'Start the repository')" ]]
}

# Sets `work` to the result.
find_work() {
    [[ -d $repo ]] || die "there is no folder $repo"
    read_record
    find_global_ignores
    if open_repository "$repo"; then
        ! git rev-list --objects --quiet --no-walk "$base" || has_base=yes
        [[ $has_base ]] || lost_repository=$repo
    elif [[ -d $repo/.git/objects ]]; then
        note unsaved "$repo/.git, which git cannot open"
    fi
    choose_author
    if [[ $has_base ]]; then read_main_repository; else read_files_alone; fi
}

# Prints only a patch, and no notes.
print_diff() {
    find_work >/dev/null
    [[ $has_base ]] || die 'the repository has lost its history'
    [[ ! $work ]] || git diff-tree -r --ignore-submodules=none --patch --binary -M "$base" "$work"
}

save() {
    local folder commit entry
    find_work
    list_other_checkouts
    for folder in ${lost_repository:+"$repo"} "${others[@]}"; do
        read_other_checkout "$folder"
    done
    for folder in "${strays[@]}"; do
        read_stray "$folder"
    done
    for entry in "$workspace"/*; do
        [[ $entry == "$repo" || -e $entry/.git || ! $base_tree || ${was_in_workspace[${entry##*/}]-} ]] || note outside "$entry"
    done
    for commit in "${rivals[@]}"; do
        note candidate "${name_of[$commit]}"
    done

    list_refs >"$scratch/refs"
    if [[ ! -s $scratch/refs ]]; then
        note
        return
    fi
    cut -d ' ' -f 1 "$scratch/refs" | list_objects >"$scratch/objects"
    choose_lfs_contents
    note
    print_lfs_contents
    echo '# v2 git bundle'
    if is_base_empty; then printf '%s\n' "$base" "$empty_tree" >>"$scratch/objects"; else echo "-$base"; fi
    printf '%s\n\n' "$(<"$scratch/refs")"
    rm -f "$GIT_DIR/shallow"
    git pack-objects --quiet --stdout --delta-base-offset <"$scratch/objects"
}

"$mode"
