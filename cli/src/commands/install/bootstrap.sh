# shellcheck shell=sh
# Runs on the machine, in the folder that `paddock install` has sent: checks the machine, and then runs the
# package's playbook there. The arguments are for ansible-playbook, and CHECK_FLAGS is for the check.
set -eu
[ "$(id -u)" -eq 0 ] || exec sudo sh "$0"
cd "$(dirname "$0")"
export PATH=/usr/sbin:/usr/bin:/sbin:/bin LC_ALL=C.UTF-8 DEBIAN_FRONTEND=noninteractive

refuse() {
    echo "$1 Nothing was changed." >&2
    exit 1
}

command -v dpkg-deb >/dev/null || refuse "This machine runs neither Debian nor Ubuntu."
[ "$(uname -m)" = x86_64 ] || refuse "This machine is $(uname -m), and Paddock's hosts are x86-64."
# Not in this folder, whose filesystem may forbid programs.
unpacked=$(mktemp -d /var/lib/paddock-install.XXXXXX)
trap 'rm -rf "$unpacked"' EXIT
trap 'exit 1' HUP INT PIPE TERM
dpkg-deb --extract paddock.deb "$unpacked" || refuse "The package is damaged, or the disk is full."
playbook=$unpacked/usr/share/paddock/ansible
[ -d "$playbook" ] || refuse "The package is not Paddock's, or is older than this client."
"$unpacked/usr/bin/paddock" --version >/dev/null ||
    refuse "The package was built for a newer system than this. Give --package, with one from \`make package\`."

# shellcheck disable=SC2086 # Each flag is a word.
"$unpacked/usr/bin/paddock" host check $CHECK_FLAGS || refuse "Mend what has failed, and run this again."

if ! command -v ansible-playbook >/dev/null; then
    echo "Installing Ansible…"
    # A new machine may be busy with its first updates. The install says so if the lists are missing.
    apt-get update -qq || true
    apt-get install -qqy --no-install-recommends -o DPkg::Lock::Timeout=600 ansible-core python3-apt >/dev/null
fi
for archive in firecracker-*.tgz; do
    [ ! -e "$archive" ] || install -D -m 644 "$archive" "/var/cache/paddock/$archive"
done
echo "Running the playbook. It is silent for some minutes while it installs packages, and while it builds images."
ANSIBLE_CONFIG=$playbook/ansible.cfg ANSIBLE_DISPLAY_SKIPPED_HOSTS=false \
    ansible-playbook --inventory inventory.yml "$playbook/site.yml" "$@"
[ ! -e login.toml ] || chown --reference=. login.toml
