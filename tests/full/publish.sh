# shellcheck shell=sh
# Makes the smallest package for each of pip, npm and cargo, laid out for a web server.
set -eu
mkdir -p published/npm/@scope published/crates/le/af wheel-1.dist-info package
base=https://packages.origin.test/files

printf 'Metadata-Version: 2.1\nName: wheel\nVersion: 1\n' >wheel-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nTag: py3-none-any\n' >wheel-1.dist-info/WHEEL
python3 -m zipfile -c published/wheel-1-py3-none-any.whl wheel-1.dist-info

echo '{"name": "@scope/package", "version": "1.0.0"}' >package/package.json
tar -czf published/npm/package.tgz package
jq --arg url "$base/npm/package.tgz" \
    '{name, "dist-tags": {latest: .version}, versions: {(.version): (. + {dist: {tarball: $url}})}}' \
    package/package.json >published/npm/@scope/package

echo "{\"dl\": \"$base/crates\"}" >published/crates/config.json
echo '{"name": "leaf", "vers": "1.0.0", "deps": [], "cksum": "0", "features": {}}' >published/crates/le/af/leaf
