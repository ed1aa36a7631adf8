# shellcheck shell=bash disable=SC2034,SC2154 # The parts of the script share their variables.
# Git LFS. A tree gets a file's pointer, and the contents are printed beside the bundle. The script makes
# the pointers itself, since Git LFS would first copy every file into the scratch space.

readonly LFS_VERSION='version https://git-lfs.github.com/spec/v1'
readonly MAX_POINTER_SIZE=1023
readonly HASHED_AT_ONCE=500

# By path in the checkout that is being read: the index entry of the file's pointer, and the file's size.
declare -A pointer_of=() lfs_size_of=()
# By SHA-256: a file in some checkout that has those contents.
declare -A lfs_file=()
# The bytes of the LFS files that no commit of the agent's has.
uncommitted_lfs_bytes=0
# What is to be printed, each as a size and a file.
lfs_queue=()

# Halves a list whose answers cannot be matched with its files, as when one has vanished.
hash_lfs_files() {
    local files=("$@") sums stats index size permissions
    if sums=$(sha256sum "${@/#/./}") && stats=$(stat -c '%s %A' "${@/#/./}") &&
        mapfile -t sums <<<"$sums" && ((${#sums[@]} == $# || $# == 1)); then
        mapfile -t stats <<<"$stats"
    else
        (($# > 1)) || return 0
        hash_lfs_files "${@:1:$# / 2}"
        hash_lfs_files "${@:$# / 2 + 1}"
        return
    fi
    local pointers=() entries=() oid id
    mkdir -p "$scratch/pointers"
    for index in "${!files[@]}"; do
        # A line starts with a backslash if the file's name had to be escaped.
        oid=${sums[index]#\\}
        oid=${oid:0:64}
        size=${stats[index]% *}
        permissions=${stats[index]#* }
        # Git LFS leaves an empty file as it is, and a pointer whose contents were never downloaded.
        ((size > 0)) || continue
        ((size > MAX_POINTER_SIZE)) || ! is_pointer "${files[index]}" || continue
        printf '%s\noid sha256:%s\nsize %s\n' "$LFS_VERSION" "$oid" "$size" >"$scratch/pointers/$index"
        pointers+=("$scratch/pointers/$index")
        lfs_file[$oid]=$PWD/${files[index]}
        lfs_size_of[${files[index]}]=$size
        if [[ $permissions == ???[xs]* ]]; then entries+=("100755 $index"); else entries+=("100644 $index"); fi
    done
    ((${#pointers[@]} > 0)) || return 0
    git hash-object -w --no-filters "${pointers[@]}" >"$scratch/pointers/ids"
    for index in "${entries[@]}"; do
        read -r id
        pointer_of[${files[${index#* }]}]="${index% *} $id"
    done <"$scratch/pointers/ids"
}

is_pointer() {
    local start
    IFS= read -r -n "${#LFS_VERSION}" start <"./$1" && [[ $start == "$LFS_VERSION" ]]
}

# Sets `pointer_of` for those of the paths that are plain files.
make_pointers() {
    local path files=() start
    for path; do
        [[ ${pointer_of[$path]-} || ! -f $path || -L $path ]] || files+=("$path")
    done
    for ((start = 0; start < ${#files[@]}; start += HASHED_AT_ONCE)); do
        hash_lfs_files "${files[@]:start:HASHED_AT_ONCE}"
    done
}

# Has git overlook each file of the index that is still what its pointer says.
overlook_unchanged_lfs_files() {
    local entries entry path unchanged=()
    pointer_of=()
    collect entries git ls-files -z --stage ':(attr:filter=lfs)'
    make_pointers "${entries[@]#*$'\t'}"
    for entry in "${entries[@]}"; do
        path=${entry#*$'\t'}
        [[ $entry != "${pointer_of[$path]-} 0"$'\t'* ]] || unchanged+=("$path")
    done
    ((${#unchanged[@]} == 0)) || each "${unchanged[@]}" | git update-index -z --assume-unchanged --stdin
}

# Puts the pointers of the LFS files among the paths in the index. Sets `plain` to the other paths.
add_lfs_files() {
    local -A is_added=()
    local fields index path paths=() entries=()
    plain=()
    (($# > 0)) || return 0
    each "$@" | collect fields git check-attr -z --stdin filter
    for ((index = 0; index < ${#fields[@]}; index += 3)); do
        [[ ${fields[index + 2]} != lfs ]] || paths+=("${fields[index]}")
    done
    make_pointers "${paths[@]}"
    for path; do
        if [[ ! ${pointer_of[$path]-} || /${path,,} == */.git/* ]]; then
            plain+=("$path")
        elif [[ ${is_added[$path]-} ]]; then
            continue
        elif [[ $mode != record ]] && ((uncommitted_lfs_bytes + ${lfs_size_of[$path]} > max_lfs_bytes)); then
            note unsaved "$GIT_WORK_TREE/$path"
        else
            uncommitted_lfs_bytes=$((uncommitted_lfs_bytes + ${lfs_size_of[$path]}))
            entries+=("${pointer_of[$path]}"$'\t'"$path")
        fi
        is_added[$path]=yes
    done
    ((${#entries[@]} == 0)) || set_entries "${entries[@]}"
}

# Reads what `git rev-list --objects` prints. Prints a SHA-256, a size, a blob and a path for each pointer.
list_pointers() {
    git cat-file --batch-check='%(objecttype) %(objectsize) %(objectname) %(rest)' |
        awk -v most="$MAX_POINTER_SIZE" '$1 == "blob" && $2 <= most { sub(/^blob [0-9]+ /, ""); print }' |
        git cat-file --batch=$'\001%(objectname) %(rest)' | tr -d '\000\r' |
        awk -v version="$LFS_VERSION" '
            /^\001/ { blob = substr($0, 2); first = NR + 1; is_pointer = 0; oid = "" }
            NR == first { is_pointer = $0 == version }
            is_pointer && /^oid sha256:[0-9a-f]+$/ && length($2) == 71 { oid = substr($2, 8) }
            oid != "" && /^size [1-9][0-9]*$/ && length($2) < 18 { print oid, $2, blob; is_pointer = 0; oid = "" }'
}

# Takes a SHA-256, and sets `source` to a file with those contents, or to nothing.
find_lfs_contents() {
    local folder
    for folder in "${lfs_stores[@]}"; do
        source=$folder/objects/${1:0:2}/${1:2:2}/$1
        [[ ! -f $source ]] || return 0
    done
    source=${lfs_file[$1]-}
}

# Takes a pointer's blob and path. The forge has the contents of a pointer that the agent only fetched.
note_unsaved_contents() {
    [[ -e $scratch/own-objects ]] ||
        cut -d ' ' -f 1 "$scratch/refs" | cat - "$old" |
        git rev-list --ignore-missing --objects --missing=allow-any --stdin >"$scratch/own-objects"
    ! grep -q "^$1" "$scratch/own-objects" || note unsaved "the LFS contents of $2"
}

# Chooses the contents to print, the result's first, and names each in a note.
choose_lfs_contents() {
    local -A is_seen=()
    local part oid size blob path source room=$max_lfs_bytes
    list_pointers <"$scratch/objects" >"$scratch/other-pointers"
    [[ -s $scratch/other-pointers ]] || return 0
    { [[ ! $work ]] || echo "$work" | list_objects; } | list_pointers >"$scratch/result-pointers"
    for part in result other; do
        while read -r oid size blob path; do
            [[ ! ${is_seen[$oid]-} ]] || continue
            is_seen[$oid]=yes
            find_lfs_contents "$oid"
            if [[ $source ]] && ((size <= room && ${#lfs_queue[@]} < max_lfs_files)); then
                room=$((room - size))
                lfs_queue+=("$size $source")
                note lfs "$part $oid $size $path"
            # A file can look like a pointer and be none, as a test's sample does.
            elif [[ $source || $(git -C "$repo" --work-tree=. check-attr filter -- "$path") == *': lfs' ]]; then
                note_unsaved_contents "$blob" "$path"
            fi
        done <"$scratch/$part-pointers"
    done
}

# Prints exactly as many bytes as each note has said. The server finds out if a file has changed since.
print_lfs_contents() {
    local item
    for item in "${lfs_queue[@]}"; do
        { cat "${item#* }" /dev/zero || true; } | head -c "${item%% *}"
    done
}
