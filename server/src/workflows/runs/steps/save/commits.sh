# shellcheck shell=bash disable=SC2034,SC2154 # The parts of the script share their variables.
# The commits that a save makes: whose they are, what they say, and which hooks they pass by.

# By commit, the hooks that `git commit` would have run for it.
declare -A skipped_hooks=()
author='Paddock run <run@paddock.invalid>'

# Takes a tree, a parent or nothing, and a message. The parent need not exist.
make_commit() {
    local date=$started parent_date
    parent_date=$([[ $2 ]] && git log --max-count=1 --format=%ct "$2") || parent_date=0
    ((parent_date > date)) && date=$parent_date
    printf 'tree %s\n%sauthor %s\ncommitter %s\n\n%s\n' "$1" "${2:+parent $2$'\n'}" \
        "$author $date +0000" "$author $date +0000" "$3" | git hash-object -w -t commit --stdin
}

# Takes a tree, and a parent or nothing.
commit_uncommitted() {
    make_commit "$1" "$2" "$subject"$'\n\nPaddock committed these changes, which the run had left uncommitted.'
}

# A helper VM has neither the session's variables nor its system configuration, so the record has both.
record_identity() {
    local key
    for key in name email; do
        note identity "system-$key $(unset GIT_CONFIG_NOSYSTEM && git config --system --includes "user.$key")"
        note identity "variable-$key ${author_variables[$key]}"
    done
}

# Prints `name` or `email`, from where the agent's own git would take it.
identity_part() {
    local value=${identity[variable-$1]-}
    [[ $value ]] || value=$(HOME=$home ask "${store:-$GIT_DIR}" config "user.$1") || value=${identity[system-$1]-}
    printf %s "${value//[<>$'\n']/}"
}

choose_author() {
    local name email
    name=$(identity_part name)
    email=$(identity_part email)
    [[ ! $name || ! $email ]] || author="$name <$email>"
}

# Takes a checkout, and prints the hooks that can refuse a commit there.
list_commit_hooks() {
    local folder hook names=()
    folder=$(HOME=$home ask "$store" config --path core.hooksPath) || folder=$common/hooks
    [[ $folder == /* ]] || folder=$1/$folder
    for hook in pre-commit prepare-commit-msg commit-msg; do
        [[ -f $folder/$hook && -x $folder/$hook ]] || continue
        # Husky has a stub for every hook, which runs the project's script in the folder above, if any.
        [[ ${folder%/} != */_ || -f $folder/../$hook ]] || continue
        names+=("$hook")
    done
    echo "${names[*]}"
}

note_skipped_hooks() {
    local hook
    for hook in ${skipped_hooks[$1]-}; do
        note hook "$hook"
    done
}
