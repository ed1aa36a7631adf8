# shellcheck shell=bash disable=SC2154
# Serves the folder $recording, which has a folder for each registry, on the mock internet.
mapfile -t registries < <(ls "$recording")
origin=$(getent ahostsv4 origin.test | awk '{ print $1; exit }')
names=$(printf 'DNS:%s,' "${registries[@]}")
openssl req -x509 -new -key origin.key -CA ca.crt -CAkey ca.key -subj /CN=registries -out registries.crt \
    -addext "subjectAltName=${names%,}" -addext basicConstraints=CA:false
sed -i '$d' nginx.conf
cat >>nginx.conf <<END
    server {
        listen 443 ssl;
        server_name ${registries[*]};
        ssl_certificate registries.crt;
        ssl_certificate_key origin.key;
        root $recording/\$host;
        default_type text/html;
        try_files \$uri/_ =404;
    }
}
END
kill -HUP "$(cat nginx.pid)"
printf "$origin %s\n" "${registries[@]}" >names
kill -HUP "$(cat dns.pid)"
curl --silent --retry 30 --retry-all-errors --output /dev/null "https://${registries[0]}"
