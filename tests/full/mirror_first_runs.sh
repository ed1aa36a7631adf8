# shellcheck shell=sh
# Fetches three published projects into the folder $1, with a recording of all that the package managers
# ask their registries for. A testbed has no route out, and plays the recording under the same names.
set -eu
[ ! -e "$1" ] || exit 0
source=$(realpath "$(dirname "$0")/../..")
rm -rf "$1.draft"
mkdir -p "$1.draft/javascript" "$1.draft/python" "$1.draft/rust" "$1.draft/registries" "$1.draft/scratch"
cd "$1.draft"
scratch=$PWD/scratch

(
    cd registries
    exec mitmdump --quiet --listen-host 127.0.0.1 --listen-port 18443 --set "confdir=$scratch" \
        --set ssl_verify_upstream_trusted_ca=/etc/ssl/certs/ca-certificates.crt \
        --scripts "$source/tests/full/record_registries.py"
) &
recorder=$!
trap 'kill $recorder' EXIT
until ss --listening --tcp --numeric | grep -q 127.0.0.1:18443; do
    kill -0 $recorder
    sleep 1
done
ca=$scratch/mitmproxy-ca-cert.pem
export https_proxy=http://127.0.0.1:18443 npm_config_cafile="$ca" YARN_CAFILE="$ca" PIP_CERT="$ca" \
    REQUESTS_CA_BUNDLE="$ca" \
    CARGO_HTTP_CAINFO="$ca" CARGO_HOME="$scratch/cargo" npm_config_cache="$scratch/npm" \
    YARN_CACHE_FOLDER="$scratch/yarn" PIP_NO_CACHE_DIR=1 PIP_FIND_LINKS=
cd scratch

# What `paddock preset learn` and the agent's profile fetch.
npm init --yes >/dev/null
npm install --silent --no-save is-number yarn@1 \
    "$(sed -n 's/^package = "\(.*\)"/\1/p' "$source/server/src/catalog/run_settings/defaults/claude.toml")"
(mkdir probe && cd probe && ../node_modules/.bin/yarn --silent add is-odd)
python3 -m venv venv
venv/bin/pip download --quiet six
# `cargo init` would add the package to Paddock's own workspace.
cat >Cargo.toml <<'END'
package = { name = "wanted", edition = "2021" }
lib.path = "none.rs"
dependencies = { itoa = "*", either = "=1.15.0" }
[workspace]
END
cargo fetch --quiet

# A published package has no lock file, so the project gets the one that its maintainers would make.
tar -xzf "$(npm pack --silent split2@4.2.0)" -C ../javascript --strip-components 1
(cd ../javascript && npm install --silent --ignore-scripts && rm -r node_modules)

venv/bin/pip download --quiet --no-deps --no-binary blinker blinker==1.9.0
tar -xzf blinker-1.9.0.tar.gz -C ../python --strip-components 1
venv/bin/pip download --quiet --requirement ../python/requirements/tests.txt

tar -xzf cargo/registry/cache/*/either-1.15.0.crate -C ../rust --strip-components 1 --exclude Cargo.toml.orig
outside_workspace=$(mktemp -d)
cp -r ../rust/. "$outside_workspace"
cargo fetch --quiet --locked --manifest-path "$outside_workspace/Cargo.toml"

# shellcheck source=tests/full/small_projects.sh
. "$source/tests/full/small_projects.sh"

cd ../..
rm -rf "$scratch" "$outside_workspace"
mv "$1.draft" "$1"
