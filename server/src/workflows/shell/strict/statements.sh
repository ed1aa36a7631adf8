# shellcheck shell=bash disable=SC2034,SC2154 # The parts of the script share their variables.
# Failures of a statement such as `build && test` or `! grep TODO notes`, which `set -e` overlooks.
#
# A guard is put after the statement. If the statement has failed, the guard fails as a simple command,
# so bash itself decides whether the failure is handled, as it is under `if` or before `||`.

__statements=()
__last_of_script=
__judge=__judge_statement

# Sets `guard`. A `case` leaves `$_` and PIPESTATUS as they were, and the subshell gives `$?` back.
# `__judge` is unset in another shell, to which the script may export a function.
__make_guard() {
    # shellcheck disable=SC2016 # The script expands these.
    printf -v guard '; case $? in 0) ;; *) __status=$?; "${__judge-:}" $__status %d; (exit $__status) && : ;; esac ' "$1"
}

# Keeps the script's own last command, before each command.
__note_command() {
    case $BASH_COMMAND in
    'case $? in ' | '__status=$?' | *" \$__status"*) ;;
    *) __last_of_script=$BASH_COMMAND ;;
    esac
}

# Whether the statement asks a question, as `[ -f .env ] && . .env` does, or acts on the answer, as
# `npm ci && break` does.
__expects_failure() {
    local jump=$'&& (\\{ .*\n +)?(break|continue|return|exit)([ ;\n]|$)'
    local assignment=$'&& [A-Za-z_][A-Za-z0-9_]*=[^ ]*(\n|$)'
    local question='(\[\[?|\(\(|test|grep|command|which|type|hash) ' flag='^"?\$\{?([A-Za-z_][A-Za-z0-9_]*)\}?"?$'
    # This needs no record of the last command, which a subshell or a trap does not leave.
    local only_a_question="^(\\( )?$question"$'[^&|;\n]*&& [^&]*$'
    [[ $1 =~ $jump || $1 =~ $assignment || $1 =~ $only_a_question ]] && return 0
    [[ $__last_of_script =~ ^$question || ($__last_of_script =~ $flag && ${!BASH_REMATCH[1]-} == false) ]] || return 1
    # The commands of a subshell are not seen from here, so one of those may have failed since.
    local rest=${1##*"$__last_of_script"}
    [[ $rest == *'&&'* && $rest != *' ) && '* ]]
}

# Takes a status, and the statement's number.
__judge_statement() (
    trap - DEBUG
    [[ $- == *e* && ! $__is_exiting ]] && ! __expects_failure "${__statements[$2]}" || exit 0
    trap '__complain "$1" "\`${__statements[$2]}\`"' ERR
    (exit "$1")
)

# Takes the two halves of the script, and fails unless a statement ends between them. Otherwise adds
# that statement to `__statements`.
__find_statement() {
    local form lines index indentation continuation='^( |(\}|do|done|else|fi|esac)([ ;]|$))'
    __probe "$1;" "$2" || return 1
    mapfile -t lines <<<"${BASH_REMATCH[1]}"
    indentation=${lines[-1]}
    for ((index = ${#lines[@]} - 2; index > 0; index--)); do
        [[ ${lines[index]} != "$indentation"* || ${lines[index]#"$indentation"} =~ $continuation ]] || break
    done
    printf -v form '%s\n' "${lines[@]:index:${#lines[@]}-index-1}"
    form=${form#"$indentation"}
    __statements+=("${form%;$'\n'}")
}

# Puts a guard after each statement that may hold `&&` or `!`, or close a block that does.
__add_guards() {
    local LC_ALL=C before='' rest=$__script$'\n' guarded='' piece is_due='' guard
    local next_piece=$'^.[^;#\n]*' sign='&&|!|[})]|(^|[[:space:];])(done|fi|esac)([^[:alnum:]]|$)'
    while [[ $rest =~ $next_piece ]]; do
        piece=${BASH_REMATCH[0]}
        before+=$piece guarded+=$piece rest=${rest:${#piece}}
        [[ ! $piece =~ $sign ]] || is_due=yes
        # A `#` starts a comment only after a space that is not escaped.
        [[ $is_due && ($rest != '#'* || $piece == *[!\\][[:blank:]]) ]] || continue
        # After a failure, a guard would replace the statuses that the script is about to read.
        __reads_statuses "$rest" && continue
        __find_statement "$before" "$rest" || continue
        __make_guard $((${#__statements[@]} - 1))
        guarded+=$guard is_due=''
    done
    __script=$guarded$rest
}
