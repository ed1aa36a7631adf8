# shellcheck shell=bash
# Runs the script in $1, which fails if any of its commands does, in a pipe too.
#
# `pipefail` cannot be used for that. It fails `yes | head`, and it changes what conditions answer, so
# `! tests | grep -q FAILED` would pass when the tests fail. Here every status stays what it is in any
# shell. Before each command, a trap looks back for a failure that `set -e` has overlooked.

__script=$1
shift
__main_shell=$BASHPID
__shell=$BASHPID
__previous=
__previous_at_depth=()
__previous_statuses=
__previous_options=
__is_assignment=
__statement=0

# Prints a script as bash itself writes it, which is the form of $BASH_COMMAND. Fails if it is unfinished.
__normal_form() (
    eval "__form() { :
$1
}" 2>/dev/null && declare -f __form
)
__form=$(__normal_form "$__script") || __form=$__script
# Whether a block's failure is handled, as in `{ build && test; clean; } || true`.
__guards_a_group=
[[ $__form != *' '@(')'|'}'|done|fi|esac)@(' ||'|'; then'|'; do')* ]] || __guards_a_group=yes

# The text of each top-level statement, and for each line the statement that the line belongs to.
__statements=('')
__statement_forms=()
__statement_of_line=(0)
while IFS= read -r __line; do
    __statement_of_line+=($((${#__statements[@]} - 1)))
    __statements[-1]+=$__line$'\n'
    if __line=$(__normal_form "${__statements[-1]}"); then
        __statement_forms+=("$__line")
        __statements+=('')
    fi
done <<<"$__script"

__fail() {
    echo "paddock: $2 ended with status $1. To let it fail, add \`|| true\`" >&9
    trap - DEBUG
    # A subshell's own status could be negated, so the script is told directly.
    [[ $BASHPID == "$__main_shell" ]] || kill -USR1 "$__main_shell"
    exit "$1"
}

# Whether the script says that this command, or a group that ends with it, may fail.
__may_fail() {
    local rest=$__form
    while [[ $rest == *"$1"* ]]; do
        rest=${rest#*"$1"}
        case ${rest#"${rest%%[!$' ;)}\n']*}"} in
        '|| true'* | '|| :'* | '|| echo'*) return 0 ;;
        esac
    done
    return 1
}

# Takes the statuses of the last pipeline. Bash keeps those until another command has ended.
__check_pipeline() {
    local status command
    [[ ${*: -1} == 0 && ($- == *e* || $__is_assignment) ]] || return 0
    [[ $* != "$__previous_statuses" || ($__form == *"| $__previous"* && $__form != *"$__previous | "*) ]] || return 0
    for status; do
        # A writer whose reader has had enough ends with SIGPIPE.
        [[ $status == 0 || $status == 141 ]] && continue
        for command in "$__previous" "${FUNCNAME[@]:2}"; do
            __may_fail "$command" && return 0
        done
        __fail "$status" "a command in the pipe with \`$__previous\`"
    done
}

# `set -e` overlooks a line such as `! grep TODO notes` or `build && test`. That is right only where the
# line asks a question, as `[ -f .env ] && . .env` and `grep -q FAILED log && exit 1` do.
__check_statement() {
    local text=${__statements[__statement]%$'\n'}
    [[ $1 != 0 && $- == *e* && $text != *'&& exit'* ]] || return 0
    [[ $text == *'&&'* ]] && __is_question "$__previous" && return 0
    __fail "$1" "\`$text\`"
}

__is_question() {
    case "${1%% *}" in
    '[' | '[[' | '(('* | test | grep | command | which | type | hash) return 0 ;;
    esac
    return 1
}

# Sets `lines` to those of the script that hold a command, and fails if any of them handles its failure.
__unguarded_lines() {
    local line
    lines=()
    while read -r line; do
        [[ " $line" == *[' (']"$1"[' ;']* || " $line" == *" $1" ]] || continue
        case $line in
        *' ()') continue ;;
        'if '* | 'while '* | 'until '* | *'||'* | *'; then' | *'; do') return 1 ;;
        esac
        lines+=("${line%;}")
    done <<<"$__form"
    ((${#lines[@]} > 0))
}

# The same for a statement in a loop or a function, or before a `;`. Takes a status, its command,
# and that status before any `!`. Bash does not say where such a statement ends, so this goes by the text,
# and lets a doubtful case pass.
__check_inner_statement() {
    local line lines caller
    [[ $1 != 0 && $- == *e* && $2 && ! $__guards_a_group ]] || return 0
    for caller in "${FUNCNAME[@]:2}"; do
        __unguarded_lines "$caller" && [[ ${lines[*]} != *'! '* && ${lines[*]} != *'&&'* ]] || return 0
    done
    __unguarded_lines "$2" || return 0
    for line in "${lines[@]}"; do
        [[ $line == '! '*"$2" && $3 == 0 ]] && continue
        [[ $line == *"$2 && "* ]] && ! __is_question "$2" || return 0
        # As in `npm ci && break`, the script acts on the answer.
        case ${line#*"$2"} in
        *'&& {'* | *'&& ('* | *'&& break'* | *'&& continue'* | *'&& return'* | *'&& exit'* | *'&& '[A-Za-z_]*=*) return 0 ;;
        esac
    done
    __fail "$1" "\`$2\`"
}

# Takes the last status, the last pipeline's statuses, and the script's `$_`, which so stays as it was.
__before_command() {
    local statuses=("${@:2:$#-2}") line=$((BASH_LINENO[0] - __first_line + 1))
    local statement=${__statement_of_line[line > 0 ? line : 0]:-0} depth=${#FUNCNAME[@]}
    # Functions, other files and the text of an `eval` have line numbers of their own.
    if ((depth == 1 && ${#BASH_SOURCE[@]} <= 1 && statement > __statement)) &&
        [[ ${__statement_forms[statement]-} == *"${BASH_COMMAND%%$'\n'*}"* ]]; then
        __check_statement "$1"
        __statement=$statement
    fi
    __check_inner_statement "$1" "${__previous_at_depth[depth]-}" "${statuses[*]: -1}"
    __previous_at_depth[depth]=$BASH_COMMAND
    __previous_at_depth[depth + 1]=
    if [[ $BASHPID != "$__shell" ]]; then
        __shell=$BASHPID
        # Of all command substitutions, only an assignment's has a status that counts.
        [[ $__previous == [A-Za-z_]*=* && ${__previous%%=*} != *' '* && $__previous_options == *e* ]] && __is_assignment=yes
        trap : EXIT
    elif ((${#statuses[@]} > 1)); then
        __check_pipeline "${statuses[@]}"
    fi
    __previous=$BASH_COMMAND
    __previous_statuses=${statuses[*]}
    __previous_options=$-
}

trap 'exit 1' USR1
# This trap gives each function's last pipeline a command to be looked back from. So do the `exit` below
# for the script, and the trap on EXIT for a subshell.
trap : RETURN
__first_line=$((LINENO + 3))
trap '{ __before_command $? "${PIPESTATUS[@]}" "$_"; } 9>&2 2>/dev/null' DEBUG
set -eT
eval "$__script"$'\n\nexit'
