# shellcheck shell=bash
# Publishes features to the open registry and as a tarball, and an agent to a stand-in for npm. Each feature's
# script adds a line to /installed.
registry=https://registry.origin.test:5000/v2/features

# feature FOLDER KEYS
feature() {
    mkdir -p "$1"
    echo "{\"id\": \"${1##*/}\", \"name\": \"${1##*/}\", \"version\": \"1.0.0\" $2}" >"$1/devcontainer-feature.json"
    # shellcheck disable=SC2016 # The feature's shell expands this.
    printf '#!/bin/sh\necho %s $WORD $_REMOTE_USER >>/installed\n' "${1##*/}" >"$1/install.sh"
}

# blob NAME FILE MEDIA-TYPE prints the descriptor of a file that it has pushed.
blob() {
    digest=sha256:$(sha256sum <"$2" | cut -d ' ' -f 1)
    place=$(curl -sSf -X POST -o /dev/null -w '%header{location}' "$registry/$1/blobs/uploads/")
    curl -sSf -X PUT -H 'Content-Type: application/octet-stream' --data-binary "@$2" "$place&digest=$digest"
    echo "{\"mediaType\": \"$3\", \"digest\": \"$digest\", \"size\": $(stat -c %s "$2")}"
}

publish() {
    tar -C "features/$1" -cf feature.tar .
    echo '{}' >empty.json
    kind=application/vnd.oci.image.manifest.v1+json
    # An id without a version, as in `installsAfter`, stands for the latest.
    curl -sSf -X PUT -H "Content-Type: $kind" "$registry/$1/manifests/"{1,latest} -d "{
        \"schemaVersion\": 2, \"mediaType\": \"$kind\",
        \"config\": $(blob "$1" empty.json application/vnd.devcontainers),
        \"layers\": [$(blob "$1" feature.tar application/vnd.devcontainers.layer.v1+tar)]}"
}

feature features/needed ''
# shellcheck disable=SC2016 # The feature's variables are not this shell's.
feature features/tool ', "options": {"word": {"type": "string", "default": "plain"}},
    "dependsOn": {"registry.origin.test:5000/features/needed:1": {}},
    "containerEnv": {"PATH": "/opt/tool:${PATH}"}, "postCreateCommand": "echo feature >>~/order"'
feature features/archive ', "installsAfter": ["./local"]'
feature app/.devcontainer/local ', "installsAfter": ["registry.origin.test:5000/features/tool"]'
publish needed
publish tool
tar -C features/archive -czf www/devcontainer-feature-archive.tgz .

mkdir -p www/npm package
echo '{"name": "scribe", "version": "1.0.0", "bin": {"scribe": "scribe.js"}}' >package/package.json
cat >package/scribe.js <<'END'
#!/usr/bin/env node
const seen = require("node:child_process").execSync("whoami; node");
require("node:fs").writeFileSync("notes.txt", `${seen}${process.version}\n`);
END
tar -czf www/npm/scribe.tgz package
echo '{"name": "scribe", "dist-tags": {"latest": "1.0.0"}, "versions": {"1.0.0": {"name": "scribe", "version": "1.0.0",
    "bin": {"scribe": "scribe.js"}, "dist": {"tarball": "https://packages.origin.test/files/npm/scribe.tgz"}}}}' >www/npm/scribe
