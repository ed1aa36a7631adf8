# shellcheck shell=bash disable=SC2034,SC2154 # The parts of the script share their variables.
# Readies the shell and `__script` for the script in $2, which is to fail if any of its commands does.

__script=$2
shift 2
__is_after_guard=

# Prints a script as bash itself writes it, which is the form of $BASH_COMMAND. Fails on a syntax error.
__normal_form() (
    shopt -s extglob
    eval "__form() { :
$1

}" 2>/dev/null && declare -f __form
)

# Takes the two halves of a script, and fails unless a command can stand between them. BASH_REMATCH[1] is
# then the first half's normal form. Bash is asked, so that quotes and here-documents need no parser.
__probe() {
    # Only in code does bash respace the probe, and only in a command's place is the probe no error.
    local form up_to_probe='^(.*)\( __probe here \)'
    form=$(__normal_form "$1 (__probe  here) $2") && [[ $form =~ $up_to_probe ]]
}

# Takes the rest of a script, and says whether PIPESTATUS is on this line or the next that has code.
__reads_statuses() {
    local pattern=$'^[^\n]*(\n([[:space:]]|#[^\n]*)*[^\n]*)?PIPESTATUS'
    [[ $1 =~ $pattern ]]
}

__complain() {
    echo "paddock: $2 ended with status $1. That ends the script, unless \`|| true\` follows" >&2
}

# Takes the last pipeline's statuses, and the script's `$_`, which so stays as it was.
__before_command() {
    [[ ${FUNCNAME[1]-} != __judge_statement ]] || return 0
    # A guard may stand between a pipeline and its mark. Only one is passed over, since the traps on RETURN
    # and EXIT look like the command before them.
    if [[ $BASH_COMMAND == 'case $? in ' && ! $__is_after_guard ]]; then
        __is_after_guard=yes
        return 0
    fi
    __is_after_guard=
    __look_back $((${#FUNCNAME[@]} - 1)) "${@:1:$#-1}"
    __note_command
}

if __form=$(__normal_form "$__script"); then
    [[ $__form != *@('&&'|'! ')* ]] || __add_guards
    [[ $__form != *' | '* ]] || __mark_excuses
elif [[ $__script == *'<<'* ]]; then
    # Bash only warns of a here-document that does not end, and the script would run with no guards.
    echo 'paddock: the script has a syntax error, or a here-document that does not end' >&2
    exit 2
else
    __form=$__script
fi
trap 'exit 1' USR1
# These give the last pipeline of the script and of each function a command to be looked back from, as
# the trap on EXIT does for a subshell.
__script+=$'\n\nexit'
trap : RETURN
trap '{ __before_command "${PIPESTATUS[@]}" "$_"; } 9>&2 2>/dev/null' DEBUG
set -eT
