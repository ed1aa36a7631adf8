# shellcheck shell=sh
# FOLDER SOURCE START BRANCH. The folder may hold the repository already, from a prepared snapshot.
set -eu
export GIT_TERMINAL_PROMPT=0
git -c init.defaultBranch="$4" init --quiet "$1"
cd "$1"
git config remote.origin.url "$2"
git config remote.origin.fetch '+refs/heads/*:refs/remotes/origin/*'
git config push.default current
git config user.name >/dev/null || git config user.name "Paddock run"
git config user.email >/dev/null || git config user.email run@paddock.invalid
git fetch --quiet origin
git fetch --quiet origin "$3"
git checkout --quiet --force --no-track -B "$4" FETCH_HEAD
git log -1 --format="On $4, at %h %s"
