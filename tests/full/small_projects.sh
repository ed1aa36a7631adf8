# shellcheck shell=sh disable=SC2154
# Part of mirror_first_runs.sh. Makes a small project for each other package manager, with that manager's own
# lock file, and has the manager install the project so that the recording gets what it asks for.
small=$(realpath -m ../small)

# javascript FOLDER PACKAGE PROGRAM
javascript() (
    npm install --silent --global --prefix "$scratch/$1" "$2"
    mkdir -p "$small/$1"
    cd "$small/$1" || exit
    echo '{"name": "small", "dependencies": {"is-number": "7.0.0"},
        "scripts": {"prepare": "cp index.js built.js", "test": "node built.js"}}' >package.json
    echo 'require("assert")(require("is-number")(1))' >index.js
    printf '%s\n' node_modules built.js .yarn '.pnp.*' >.gitignore
    # Yarn takes an empty lock file for the top of a project.
    [ "$3" != yarn ] || touch yarn.lock
    "$scratch/$1/bin/$3" install >/dev/null
    rm -rf node_modules built.js .yarn .pnp.*
)

# python FOLDER BACKEND MODULE TABLES
python() {
    mkdir -p "$small/$1/small" "$small/$1/tests"
    echo 'import six' >"$small/$1/small/__init__.py"
    printf 'import small\n\n\ndef test_import():\n    assert small.six.PY3\n' >"$small/$1/tests/test_small.py"
    printf '%s\n' .venv __pycache__ >"$small/$1/.gitignore"
    cat >"$small/$1/pyproject.toml" <<END
project = { name = "small", version = "1", requires-python = ">=3.11", dependencies = ["six"] }
build-system = { requires = ["$2"], build-backend = "$3" }
$4
END
}

export XDG_CACHE_HOME="$scratch/cache" XDG_DATA_HOME="$scratch/data" XDG_STATE_HOME="$scratch/state"
javascript pnpm pnpm@10 pnpm
javascript yarn-1 yarn@1 yarn
(
    unset YARN_CAFILE
    export YARN_HTTPS_PROXY="$https_proxy" YARN_HTTPS_CA_FILE_PATH="$ca" YARN_GLOBAL_FOLDER="$scratch/berry" \
        YARN_ENABLE_TELEMETRY=0 YARN_ENABLE_IMMUTABLE_INSTALLS=0
    javascript yarn-4 @yarnpkg/cli-dist@4 yarn
)

# The template `dev` has another Python than this machine may have.
venv/bin/pip download --quiet --python-version 3.13 --only-binary :all: --dest wheels uv poetry
venv/bin/pip install --quiet uv poetry
python uv hatchling hatchling.build 'dependency-groups.dev = ["pytest"]'
SSL_CERT_FILE=$ca UV_PROJECT_ENVIRONMENT=$scratch/uv venv/bin/uv sync --quiet --project "$small/uv"
python poetry poetry-core poetry.core.masonry.api 'tool.poetry.group.test.dependencies.pytest = "*"'
# Locking reads the index as JSON, and the recording has only HTML.
env -u https_proxy -u REQUESTS_CA_BUNDLE venv/bin/poetry lock --quiet --no-cache --project "$small/poetry"
venv/bin/poetry install --quiet --no-root --project "$small/poetry"
