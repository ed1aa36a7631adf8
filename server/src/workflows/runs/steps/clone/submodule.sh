# shellcheck shell=sh
# Checks out one submodule, and none of its own. The history is whole, since a check may need any commit.
cd "$1" || exit
name=$2
path=$3
address=$4
listed_address=$5 # If the submodule is listed under another protocol.

git config "submodule.$name.url" "$address"
git config "submodule.$name.active" true
# `git submodule sync` puts the listed address back.
[ -z "$listed_address" ] || git config --global --add "url.$address.insteadOf" "$listed_address" || true
if [ -e "$path/.git" ]; then
    git -C "./$path" config remote.origin.url "$address"
    git -C "./$path" fetch --quiet --no-recurse-submodules origin
fi
git --literal-pathspecs submodule --quiet update --checkout --force --no-recommend-shallow -- "$path"
git -C "./$path" --no-pager log -1 --format='At %h %s'
