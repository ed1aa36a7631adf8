# shellcheck shell=bash disable=SC2034,SC2154,SC2164 # The parts of the script share their variables.
# The record of what the set-up left, which is not the agent's work. The record holds names and hashes,
# and never the content of a file. The server keeps it, so it outlasts whatever the agent deletes.

# By path, a mode and an id. `made` is what the set-up left there, and `unmade` what the base has.
declare -A made=() unmade=()
# The base's submodules and ignored files, which cannot be told from the folder alone.
declare -A tracked=()
declare -A is_known=() was_in_workspace=() identity=()
made_entries=()
base_tree=
home=/nonexistent

read_record() {
    local entry value new_mode new_id old_mode old_id path
    while IFS= read -r -d '' entry; do
        value=${entry#* }
        path=${entry#*$'\t'}
        case $entry in
        'home '*) home=$value ;;
        'identity '*) identity[${value%% *}]=${value#* } ;;
        'tree '*) base_tree=$value ;;
        'commit '*)
            echo "^$value" >>"$old"
            is_known[$value]=yes
            ;;
        'known '*) is_known[$value]=yes ;;
        'entry '*) was_in_workspace[$value]=yes ;;
        'tracked '*) tracked[$path]=${value%%$'\t'*} ;;
        'made '*)
            read -r old_mode new_mode old_id new_id _ <<<"${value%%$'\t'*}"
            made[$path]="$new_mode $new_id"
            unmade[$path]="${old_mode#:} $old_id"
            made_entries+=("${made[$path]}"$'\t'"$path")
            ;;
        esac
    done
}

# Commits that the set-up made are in no checkout but this one, so they cannot be the base.
choose_base() {
    local head
    head=$(ask "$store" rev-parse --verify HEAD)
    [[ $(ask "$store" rev-list --max-count=1 HEAD --not --remotes "$base") ]] || base=$head
    note base "$base"
}

record_base() {
    local -x GIT_WORK_TREE=$repo GIT_INDEX_FILE=$scratch/index
    local entry ignored submodules
    note tree "$(git rev-parse "$base^{tree}")"
    cd "$repo"
    git read-tree "$base"
    collect ignored git ls-files -z --stage --cached --ignored --exclude-standard
    collect submodules list_submodules "$base"
    for entry in "${ignored[@]/ 0$'\t'/$'\t'}" "${submodules[@]}"; do
        tracked[${entry#*$'\t'}]=${entry%%$'\t'*}
        note tracked "$entry"
    done
}

record_files() {
    local fields index
    collect fields git diff-tree -r -z "$base" "$1"
    for ((index = 0; index < ${#fields[@]}; index += 2)); do
        note made "${fields[index]}"$'\t'"${fields[index + 1]}"
    done
}

record_commits() {
    local id
    for id in $(ask "$1" rev-parse --all HEAD; ask "$1" log --walk-reflogs --format=%H refs/stash); do
        note commit "$id"
    done
}

# For a checkout that has lost its history: the entries of the base that reading the folder would miss.
restore_tracked() {
    local path entries=()
    for path in "${!tracked[@]}"; do
        entries+=("${tracked[$path]}"$'\t'"$path")
    done
    for path in "${!unmade[@]}"; do
        entries+=("${unmade[$path]}"$'\t'"$path")
    done
    set_entries "${entries[@]}"
}

# Sets `work` to a commit's history without the set-up's files, which `git add --all` will have swept up.
# A commit that has none of them, and no ancestor that has, keeps its id.
leave_out_setup() {
    local -x GIT_INDEX_FILE=$scratch/index
    local -A rewritten=()
    local line commit parent parents reverts fields index new_mode new_id path new_tree
    work=$1
    ((${#made[@]} > 0)) || return 0
    git rev-list --ignore-missing --reverse --topo-order --parents "$1" "^$base" --stdin <"$upstream" >"$scratch/commits"
    while read -r commit line; do
        parents=()
        for parent in $line; do
            parents+=("${rewritten[$parent]:-$parent}")
        done
        reverts=()
        collect fields git diff-tree -r -z "$base" "$commit"
        for ((index = 0; index < ${#fields[@]}; index += 2)); do
            path=${fields[index + 1]}
            [[ ${made[$path]-} ]] || continue
            read -r _ new_mode _ new_id _ <<<"${fields[index]}"
            [[ ${made[$path]} != "$new_mode $new_id" ]] || reverts+=("${unmade[$path]}"$'\t'"$path")
        done
        [[ ${#reverts[@]} != 0 || ${parents[*]} != "$line" ]] || continue
        git read-tree "$commit"
        set_entries "${reverts[@]}"
        new_tree=$(git write-tree --missing-ok)
        if [[ ${#parents[@]} == 1 && $new_tree == "$(git rev-parse "${parents[0]}^{tree}")" ]]; then
            rewritten[$commit]=${parents[0]}
        else
            rewritten[$commit]=$(copy_commit "$commit" "$new_tree" "${parents[@]}")
        fi
    done <"$scratch/commits"
    work=${rewritten[$1]:-$1}
}

# Takes a commit, and the tree and parents of its copy. A signature would no longer be valid.
copy_commit() {
    local line
    git cat-file commit "$1" | {
        echo "tree $2"
        (($# == 2)) || printf 'parent %s\n' "${@:3}"
        while IFS= read -r line && [[ $line ]]; do
            [[ $line != author\ * && $line != committer\ * && $line != encoding\ * ]] || printf '%s\n' "$line"
        done
        echo
        cat
    } | git hash-object -w -t commit --stdin
}

# Names the set-up's files that are in the work after all, since the agent has edited or moved them.
note_mixed_files() {
    local -A made_at=()
    local fields index new_id path
    for path in "${!made[@]}"; do
        [[ ${made[$path]} == *" $empty_blob" ]] || made_at[${made[$path]#* }]=$path
    done
    collect fields git diff-tree -r -z --diff-filter=d "$base" "$1"
    for ((index = 0; index < ${#fields[@]}; index += 2)); do
        path=${fields[index + 1]}
        read -r _ _ _ new_id _ <<<"${fields[index]}"
        [[ ${made[$path]-} ]] || path=${made_at[$new_id]-}
        [[ ! $path ]] || note mixed "$path"
    done
}
