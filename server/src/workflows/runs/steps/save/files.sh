# shellcheck shell=bash disable=SC2034,SC2154,SC2164 # The parts of the script share their variables.
# Reading a checkout's files into a tree. Every file is hashed, since the agent's index may be damaged
# or have been told to overlook some.

# After this many files that could not be stored, the scratch space is taken to be full.
readonly MAX_FAILURES=50
# In KiB. No one file may crowd the rest out of the bundle.
readonly MAX_FILE_SIZE=$((512 << 10))

# Worktrees of the run's repository. One may lie inside another, and is no part of that one's files.
declare -A is_worktree=()

set_entries() {
    each "$@" | git update-index -z --replace --index-info
}

store_files() {
    local flags=(-z --add --remove --replace)
    [[ $mode != record ]] || flags+=(--info-only)
    if ! each "$@" | storing git update-index "${flags[@]}" --stdin 2>"$scratch/complaint"; then
        rm -f "$GIT_INDEX_FILE.lock"
        return 1
    fi
    # Git only warns of a name that it does not accept.
    [[ $(<"$scratch/complaint") != *'Ignoring path'* ]]
}

storing() {
    (ulimit -f "$MAX_FILE_SIZE" && GIT_OBJECT_DIRECTORY=$scratch/blobs "$@") && return
    rm -f "$scratch"/blobs/{*/,}tmp_*
    return 1
}

# Git gives up on a file that changes while it reads.
store_copy() {
    local id file_mode=100644
    [[ -f $1 && ! -L $1 ]] || return 1
    [[ -x $1 ]] && file_mode=100755
    id=$(storing cp -- "$1" "$scratch/blobs/tmp_copy" && storing git hash-object -w --path="$1" "$scratch/blobs/tmp_copy") || return 1
    rm -f "$scratch/blobs/tmp_copy"
    git update-index --add --replace --cacheinfo "$file_mode" "$id" "$1"
}

# Halves a list that fails, so that one bad file costs no other.
add_files() {
    if (($# == 0)) || { ((failures < MAX_FAILURES)) && store_files "$@"; }; then
        return
    elif (($# > 1 && failures < MAX_FAILURES)); then
        add_files "${@:1:$# / 2}"
        add_files "${@:$# / 2 + 1}"
    elif (($# > 1)) || ! store_copy "$1"; then
        failures=$((failures + 1))
        [[ $mode != record ]] || return 0
        for path; do
            note unsaved "$GIT_WORK_TREE/$path"
        done
    fi
}

# Prints the index entries of a tree's submodules.
list_submodules() {
    local entry
    git ls-tree -r -d -z "$1" | while IFS= read -r -d '' entry; do
        [[ $entry != 160000* ]] || each "${entry/ commit / }"
    done
}

is_submodule() {
    local line
    [[ $GIT_WORK_TREE == "$repo" && ${tracked[$1]-} == 160000* ]] && return
    while IFS= read -r line; do
        [[ $line == *".path $1" ]] && return
    done < <(git config --file .gitmodules --get-regexp '\.path$')
    return 1
}

# Sets `untracked`. Git stops at a repository inside another, and goes on only if the index has a file there.
list_untracked() {
    local path found placeholders
    while :; do
        collect found git ls-files -z --others --exclude-standard
        untracked=()
        placeholders=()
        for path in "${found[@]}"; do
            if [[ $path != */ ]]; then
                untracked+=("$path")
            elif is_submodule "${path%/}"; then
                untracked+=("${path%/}")
            elif [[ ! ${is_worktree[$GIT_WORK_TREE/${path%/}]-} ]]; then
                placeholders+=("100644 $empty_blob"$'\t'"$path.paddock-placeholder")
            fi
        done
        ((${#placeholders[@]} > 0)) || return 0
        set_entries "${placeholders[@]}"
    done
}

# Takes a path and a commit. The agent may have had git ignore a file that the set-up made.
is_ignored_and_untracked() {
    git check-ignore --quiet --no-index -- "./$1" && ! git cat-file -e "$2:$1"
}

# Takes a git folder and a commit. Sets `staged` to the index's entries that differ, and `is_sparse`.
read_agents_index() {
    local fields index new_mode new_id path
    staged=()
    [[ $1 ]] || return 0
    ask "$1" diff-index --cached --ita-invisible-in-index --diff-filter=AMT -z "$2" >"$scratch/staged" || return 0
    mapfile -d '' fields <"$scratch/staged"
    for ((index = 0; index < ${#fields[@]}; index += 2)); do
        read -r _ new_mode _ new_id _ <<<"${fields[index]}"
        staged+=("$new_mode $new_id"$'\t'"${fields[index + 1]}")
    done
    [[ $(ask "$1" config --bool core.sparseCheckout) == true ]] || return 0
    while IFS= read -r -d '' path; do
        [[ $path == 'S '* ]] && is_sparse[${path#S }]=yes
    done < <(ask "$1" --work-tree="$PWD" ls-files -t -z)
    return 0
}

# Takes a folder, its git folder if it has one, and the commit or tree that it is a checkout of. Sets
#   tree          to its files, without what the set-up made and the agent left alone
#   staged_tree   to its index, if that has a version of a file that is nowhere else
#   has_edits     if it has changed more than untracked files
read_files() {
    local -x GIT_WORK_TREE=$1 GIT_INDEX_FILE=$scratch/index
    local -A is_sparse=()
    local entry path fields index edited=() removed=() untracked staged plain failures=0
    cd "$1"
    { cat "$global_ignores"; echo; [[ $2 ]] && cat "$common/info/exclude"; } >"$scratch/ignored" || true
    read_agents_index "$2" "$3"

    git read-tree "$3"
    [[ $1 != "$repo" || $2 ]] || restore_tracked
    # `git add` takes a new repository for a submodule, and so would commit none of its files.
    collect fields list_submodules "$3"
    for entry in "${fields[@]}"; do
        path=${entry#*$'\t'}
        if [[ -e $path/.git ]]; then
            is_submodule "$path" || git update-index --force-remove -- "$path"
        elif [[ -d $path && $(ls -A -- "$path") ]]; then
            strays+=("$1/$path")
        fi
    done
    cp "$GIT_INDEX_FILE" "$scratch/result"

    [[ $1 != "$repo" ]] || set_entries "${made_entries[@]}"
    overlook_unchanged_lfs_files
    git update-index -q --unmerged --refresh >/dev/null || true
    collect fields git diff-files -z --name-status --ignore-submodules=dirty
    for ((index = 0; index < ${#fields[@]}; index += 2)); do
        path=${fields[index + 1]}
        if [[ $1 == "$repo" && ${unmade[$path]-} == 000000* ]] && is_ignored_and_untracked "$path" "$3"; then
            continue
        elif [[ ${fields[index]} != D ]]; then
            edited+=("$path")
        elif [[ ! ${is_sparse[$path]-} ]]; then
            removed+=("$path")
        fi
    done
    has_edits=${edited[0]-}${removed[0]-}
    each "${removed[@]}" | git update-index -z --force-remove --stdin
    list_untracked
    # A file that was added by force is not ignored.
    for entry in "${staged[@]}"; do
        path=${entry#*$'\t'}
        [[ $1 == "$repo" && ${made[$path]-} ]] && continue
        has_edits=yes
        [[ -f $path || -L $path ]] && edited+=("$path")
    done

    GIT_INDEX_FILE=$scratch/result
    each "${removed[@]}" | git update-index -z --force-remove --stdin
    add_lfs_files "${edited[@]}" "${untracked[@]}"
    add_files "${plain[@]}"
    tree=$(git write-tree --missing-ok)

    staged_tree=
    ((${#staged[@]} > 0)) || return 0
    local -A is_stored=()
    collect fields git ls-files -z --stage
    for entry in "${fields[@]}"; do
        is_stored[${entry/ 0$'\t'/$'\t'}]=yes
    done
    for entry in "${staged[@]}"; do
        [[ ${is_stored[$entry]-} || $entry == 160000* || ${made[${entry#*$'\t'}]-} == "${entry%%$'\t'*}" ]] && continue
        git read-tree "$3"
        set_entries "${staged[@]}"
        staged_tree=$(git write-tree --missing-ok)
        break
    done
}
