#!/bin/sh
# certbot runs this for each certificate that it renews. The server notices the new file by itself.
set -eu
lineage=${RENEWED_LINEAGE:-/etc/letsencrypt/live/paddock}
[ "${lineage##*/}" = paddock ] || exit 0
# shellcheck disable=SC2016
cat "$lineage/fullchain.pem" "$lineage/privkey.pem" |
    runuser -u paddock -- sh -ec 'umask 077; cat >"$0.new"; mv "$0.new" "$0"' /var/lib/paddock/server/public.pem
