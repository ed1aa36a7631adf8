# shellcheck shell=sh
# ADDRESS. Says why a fetch may have failed. Prints `readable` if the repository's refs can be listed, and
# otherwise the last address that the forge redirected to, if any.
if trace=$(GIT_TRACE_CURL=1 GIT_TRACE_CURL_NO_DATA=1 git ls-remote -- "$1" HEAD 2>&1 >/dev/null); then
    echo readable
else
    printf '%s\n' "$trace" | sed -n 's/.* Recv header: [Ll]ocation: //p' | tail -n 1
fi
