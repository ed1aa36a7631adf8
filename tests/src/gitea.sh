#!/bin/bash
# Starts a real Gitea on the mock internet, with LFS and the admin `acme`, whose token is then in
# $TESTBED/gitea/token. The laptop's git logs in with that token, and the team has it as the secret `gitea`.
#
#   tests/enter tests/src/gitea.sh [https://gitea.origin.test:8443/forge [MORE-SETTINGS]]
set -euo pipefail

url=${1:-https://gitea.origin.test}
authority=$(cut -d / -f 3 <<<"$url")
program=$(dirname "$(command -v paddock)")/../gitea/bin/gitea
if [ ! -x "$program" ]; then
    echo "Gitea is not installed. Run: make test-tools" >&2
    exit 1
fi

cd "$TESTBED"
mkdir -p gitea/database "$XDG_CONFIG_HOME/git"
cat >gitea/app.ini <<END
RUN_USER = root
I_AM_BEING_UNSAFE_RUNNING_AS_ROOT = true
WORK_PATH = $TESTBED/gitea
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = 8010
ROOT_URL = $url/
DISABLE_SSH = true
LFS_START_SERVER = true
[database]
DB_TYPE = sqlite3
PATH = $TESTBED/gitea/database/gitea.db
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2\$1\$16
[oauth2]
ENABLED = false
[cron]
ENABLED = false
[actions]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[queue]
TYPE = channel
[log]
LEVEL = Warn
${2:-}
END

# The database is in memory, since making its tables on a disk takes seconds.
# shellcheck disable=SC2016
setsid --fork nsenter --net=internet.ns unshare --mount sh -ec '
    echo $$ >gitea.pid
    mount -t tmpfs tmpfs gitea/database
    set -- "$0" --config "$TESTBED/gitea/app.ini"
    "$@" migrate
    "$@" admin user create --admin --username acme --email acme@origin.test --random-password \
        --must-change-password=false --access-token >gitea/admin
    exec "$@" web' "$program" >gitea.log 2>&1 </dev/null
until curl --silent --fail --output /dev/null "$url/api/v1/version"; do
    if [ -s gitea.pid ] && [ ! -e "/proc/$(<gitea.pid)" ] || [ $SECONDS -gt "${TEST_PATIENCE:-240}" ]; then
        echo "Gitea did not start: $(tail -n 5 gitea.log)" >&2
        exit 1
    fi
    sleep 0.1
done

grep --only-matching --extended-regexp '[0-9a-f]{40}$' gitea/admin >gitea/token
git config --file "$XDG_CONFIG_HOME/git/config" "credential.https://$authority.helper" \
    "!echo username=acme; echo password=\$(cat $TESTBED/gitea/token); :"
paddock secret set gitea --to "$authority" --env GITEA_TOKEN <gitea/token
