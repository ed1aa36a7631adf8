# shellcheck shell=sh
# Starts a throwaway Postgres, prints the folder of its socket, and removes it all once standard input
# ends. The test program holds that input, so not even `kill -9` of the tests leaves a cluster behind.
set -eu
for programs in /usr/lib/postgresql/*/bin; do
    PATH=$programs:$PATH
done
folder=$(mktemp -d /tmp/paddock-postgres.XXXXXX)
cd /
trap 'pg_ctl stop -D "$folder/data" -m immediate >/dev/null 2>&1 || true; rm -rf "$folder"' EXIT
trap exit HUP INT PIPE TERM

initdb -D "$folder/data" -U paddock --auth trust --encoding UTF8 --no-locale --no-sync >/dev/null
cat >>"$folder/data/postgresql.conf" <<SETTINGS
listen_addresses = ''
port = 5432
unix_socket_directories = '$folder'
max_connections = 300
shared_buffers = 32MB
plan_cache_mode = force_generic_plan
fsync = off
full_page_writes = off
autovacuum = off
wal_level = minimal
max_wal_senders = 0
max_wal_size = 128MB
search_path = 'public, test_clock, pg_catalog'
SETTINGS
pg_ctl start -D "$folder/data" -l "$folder/log" >/dev/null || { cat "$folder/log" >&2; exit 1; }
echo "$folder"
cat >/dev/null
