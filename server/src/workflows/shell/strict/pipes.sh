# shellcheck shell=bash disable=SC2034,SC2154 # The parts of the script share their variables.
# Failures in a pipe, which `set -e` overlooks.
#
# `pipefail` cannot be used. It fails `yes | head`, and it changes what conditions answer, so
# `! tests | grep -q FAILED` would pass when the tests fail. Here every status stays what it is in any
# shell, and before each command a trap looks back at the last pipeline.

__main_shell=$BASHPID
__shell=$BASHPID
__project=$PWD
__previous=
__second_previous=
__previous_options=
__previous_file=
__excused_statuses=
__is_exiting=
# The assignment whose `$(…)` this shell runs, and for each depth of functions the command there.
__assignment=
__command_at_depth=()

# A pipeline whose last command passes never reaches its `|| true`. So a mark is put before each of those,
# and the trap takes the mark as the pipeline's excuse.
# shellcheck disable=SC2016 # The script expands `$_`.
__mark_excuses() {
    local LC_ALL=C before='' rest=$__script marked='' piece
    local excuse='^[[:space:]]*(true|:|echo)([^[:alnum:]_-]|$)'
    while [[ $rest == *'||'* ]]; do
        piece=${rest%%'||'*} rest=${rest:${#piece}+2}
        before+=$piece marked+=$piece
        if [[ $rest =~ $excuse ]] && __probe "$before &&" "||$rest"; then
            # A command replaces the statuses, so that the next pipeline's are told from these.
            if __reads_statuses "$rest"; then marked+=' && case __excused in esac '; else marked+=' && : __excused "$_" '; fi
        fi
        before+='||' marked+='||'
    done
    __script=$marked$rest
}

# Whether `|| true` follows every use of this command, or a group that ends with the command.
__is_always_excused() {
    # Bash before 5.2 would end the expansion below at a `}` that stood in it.
    local rest=$__form openers=' (`|' closers=$' ;)}`\n' is_used=''
    while [[ $1 && $rest == *["$openers"]"$1"* ]]; do
        rest=${rest#*["$openers"]"$1"}
        # Otherwise this is the start of a longer command, or a function's definition.
        [[ $rest == ' '[\|\&\)]* || $rest == [!\ ]* && $rest == ["$closers"\|]* ]] || continue
        case ${rest#"${rest%%[!"$closers"]*}"} in
        '|| true'* | '|| :'* | '|| echo'*) is_used=yes ;;
        *) return 1 ;;
        esac
    done
    [[ $is_used ]]
}

# A function or a subshell ends before the mark that follows it is reached, and a sourced file has no marks,
# so those go by the text.
__is_excused() {
    local command commands=("${__command_at_depth[@]}" "$__assignment")
    [[ $BASH_COMMAND != @(:|case)' __excused '* ]] || return 0
    [[ $__shell == "$__main_shell" && ! $__previous_file ]] || commands+=("$__second_previous | $__previous" "$__previous")
    local __form=$__form
    [[ ! -f $__previous_file ]] || __form+=$(__normal_form "$(<"$__previous_file")")
    for command in "${commands[@]}"; do
        __is_always_excused "$command" && return 0
    done
    return 1
}

# Takes the statuses of the last pipeline. Bash keeps those until another command has ended.
__check_pipeline() {
    local status position=0 pipeline=$__previous
    [[ ${*: -1} == 0 && ($- == *e* || $__assignment) && $* != "$__excused_statuses" ]] || return 0
    # A sourced file from outside the project, such as nvm.sh, was written for a shell's usual rules.
    [[ $__previous_file != /* || $__previous_file == "$__project"/* ]] || return 0
    for status; do
        position=$((position + 1))
        # A writer whose reader has had enough ends with SIGPIPE.
        [[ $status == 0 || $status == 141 ]] && continue
        if __is_excused; then
            [[ $BASH_COMMAND == ': __excused '* ]] || __excused_statuses=$*
            return 0
        fi
        [[ $__form != *"$__second_previous | $__previous"* ]] || pipeline="$__second_previous | $__previous"
        __complain "$status" "command $position of $# in the pipe with \`$pipeline\`" 2>&9
        trap - DEBUG
        # A subshell's own status could be negated, so the script is told directly.
        [[ $BASHPID == "$__main_shell" ]] || kill -USR1 "$__main_shell"
        exit "$status"
    done
}

# Takes the number of functions that are under way, and the last pipeline's statuses, before each command.
__look_back() {
    local depth=$1
    shift
    __command_at_depth=("${__command_at_depth[@]:0:depth}")
    [[ $* == "$__excused_statuses" ]] || __excused_statuses=
    # No trap runs before a subshell, so a pipeline that stands before one is checked from inside.
    (($# < 2)) || [[ $__is_exiting ]] || __check_pipeline "$@"
    # After `exit`, only the script's own trap runs, and a trap's text has no marks.
    [[ $BASH_COMMAND != exit?( *) ]] || __is_exiting=yes
    if [[ $BASHPID != "$__shell" ]]; then
        __shell=$BASHPID
        # Of all command substitutions, only an assignment's has a status that counts.
        [[ $__previous == [A-Za-z_]*=* && ${__previous%%=*} != *' '* && $__previous_options == *e* ]] && __assignment=$__previous
        trap : EXIT
    fi
    __command_at_depth[depth]=$BASH_COMMAND
    __second_previous=$__previous
    __previous=$BASH_COMMAND
    __previous_options=$-
    __previous_file=${BASH_SOURCE[2]-}
    # Versions of bash differ in what they call the file of the script's own functions.
    [[ $__previous_file != "${BASH_SOURCE[0]-}" ]] || __previous_file=
}
