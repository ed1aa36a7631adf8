# shellcheck shell=sh
# FOLDER. Prints the name, path and address of each submodule that the folder's commit lists, each ended
# by a NUL.
cd "$1" || exit
[ -e .gitmodules ] || exit 0
# The file is fresh from the checkout. Git would not read its blob past a byte order mark.
listed() {
    git config --no-includes --file .gitmodules "$@" 2>/dev/null || true
}

listed --name-only --get-regexp '^submodule\..*\.path$' | sort -u | while IFS= read -r key; do
    section=${key%.path}
    path=$(listed --get "$key")
    [ "$(listed --get "$section.update")" != none ] || continue
    # An entry often outlives its submodule.
    case $(git --literal-pathspecs ls-tree -d HEAD -- "$path" 2>/dev/null) in
    160000*) printf '%s\0' "${section#submodule.}" "$path" "$(listed --get "$section.url")" ;;
    esac
done
