# shellcheck shell=sh
# Fetches three published projects with their own tests, and the packages that they need, into the folder
# $1. A testbed has no route out.
set -eu
[ ! -e "$1" ] || exit 0
rm -rf "$1.draft"
mkdir -p "$1.draft/javascript" "$1.draft/python" "$1.draft/rust" "$1.draft/packages"
cd "$1.draft"

tar -xzf "$(npm pack --silent minimist@1.2.8)" -C javascript --strip-components 1
(
    cd javascript
    # The project's linters and coverage tool would only slow the test down.
    npm pkg delete devDependencies scripts
    npm pkg set 'scripts.test=tape test/*.js'
    rm -f .npmrc
    # The guest has npm 9, which cannot use what a later npm has cached.
    install() {
        npx --yes npm@9 install --silent --no-audit --cache ../packages/npm "$@"
    }
    install --save-dev --save-exact tape@5.9.0
    install --no-save ms@2.1.3
    rm -r node_modules
    npm config get registry >../packages/registry
)

python3 -m venv venv
venv/bin/pip download --quiet --no-deps --no-binary idna --dest packages/pip idna==3.10 six==1.17.0
tar -xzf packages/pip/idna-3.10.tar.gz -C python --strip-components 1

mkdir wanted
cat >wanted/Cargo.toml <<'END'
package = { name = "wanted", edition = "2021" }
lib.path = "none.rs"
dependencies = { strsim = "=0.11.1", itoa = "=1.0.15" }
[workspace]
END
cargo vendor --quiet --manifest-path wanted/Cargo.toml packages/cargo >/dev/null
cp -r packages/cargo/strsim/* rust

tar -cf packages.tar packages
rm -rf ./*.tgz venv wanted packages
cd ..
mv "$1.draft" "$1"
