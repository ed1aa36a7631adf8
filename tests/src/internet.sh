# shellcheck shell=bash disable=SC2154
# Builds the mock internet. The caller sets site, origin, addresses, origin_v6 and providers.

touch internet.ns names
unshare --net=internet.ns true
there() { nsenter --net="$TESTBED/internet.ns" "$@"; }

# One link, and no default route on either side.
ip link set lo up
ip link add uplink type veth peer name eth0 netns "$TESTBED/internet.ns"
ip address add "$site/24" dev uplink
ip address add 2001:db8::1/64 dev uplink nodad
ip link set uplink up
for address in $addresses; do
    there ip address add "$address/24" dev eth0
done
there ip address add "$origin_v6/64" dev eth0 nodad
there ip link set eth0 up
there ip link set lo up
there nft -f - <<'END'
table inet mock {
    counter seen {}
    chain watch {
        type filter hook prerouting priority 0
        icmpv6 type 130-143 accept
        iifname eth0 counter name seen
    }
}
END

# The world's machine uses this resolver, and has the mock's CA installed.
echo "nameserver $origin" >resolv.conf
mount --bind resolv.conf /etc/resolv.conf
cat /etc/ssl/certs/ca-certificates.crt ca.crt >bundle.crt
mount --bind bundle.crt /etc/ssl/certs/ca-certificates.crt
mount -t tmpfs tmpfs /usr/local/share/ca-certificates
cp ca.crt /usr/local/share/ca-certificates/testbed.crt
install -d -m 700 /root/.ssh
mount --bind ssh /root/.ssh

# A database cluster, whose list of members is too long for one datagram.
{
    seq -f 'srv-host=_mongodb._tcp.db.origin.test,shard-%02g.origin.test,27017' 40
    echo 'txt-record=db.origin.test,"replicaSet=rs0"'
    echo 'mx-host=db.origin.test,mail.origin.test'
} >records.conf
there dnsmasq --conf-file="$TESTBED/records.conf" --no-resolv --no-hosts --user=root \
    --local="/test/$providers/" --address="/test/$providers/$origin" --addn-hosts="$TESTBED/names" \
    --log-queries --log-facility="$TESTBED/dns.log" --pid-file="$TESTBED/dns.pid"

mkdir www
# shellcheck disable=SC2016
cat >nginx.conf <<END
user root;
pid nginx.pid;
events { worker_connections 4096; }
http {
    log_format seen '\$scheme \$host \$server_addr:\$server_port "\$request" \$status';
    access_log web.log seen;
    client_max_body_size 0;
    client_body_temp_path temp;
    fastcgi_temp_path temp;
    proxy_temp_path temp;
    scgi_temp_path temp;
    uwsgi_temp_path temp;
    server {
        listen 80;
        listen [::]:80;
        listen 8080;
        listen 443 ssl http2;
        listen 8443 ssl;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate origin.crt;
        ssl_certificate_key origin.key;
        location /files/ { alias www/; dav_methods PUT; }
        location /large-head {
            set \$k $(printf 'x%.0s' $(seq 2000));
            set \$large $(printf '$k%.0s' $(seq 10));
            add_header X-Large \$large;
            set \$trailer \$large;
            if (\$args = short) { set \$trailer \$k; }
            add_trailer X-Trailer \$trailer;
            $(printf 'add_header X-Many %s; ' $(seq 150))
            return 200 "body\n";
        }
        location ~ ^/(app|git)/ {
            proxy_pass http://127.0.0.1:8001;
            proxy_set_header Host \$http_host;
            proxy_set_header X-Protocol \$server_protocol;
            proxy_set_header X-Connection \$connection;
            proxy_buffering off;
        }
        location / { return 200 "\$host at \$server_addr\n"; }
    }
    server {
        listen 443 ssl;
        server_name ${providers//\// };
        ssl_certificate origin.crt;
        ssl_certificate_key origin.key;
        proxy_buffering off;
        proxy_set_header Host \$http_host;
        location /acme/ {
            rewrite ^/acme/(\w+)(.git)?/(.*) /git/acme/\$1.git/\$3 break;
            proxy_pass http://127.0.0.1:8001;
        }
        location ~ ^/(app/installations|repos/|repositories/|graphql$) { proxy_pass http://127.0.0.1:8011; }
        location / { proxy_pass http://127.0.0.1:8004; }
    }
    server {
        listen 443 ssl;
        server_name github.origin.test gitlab.origin.test;
        ssl_certificate origin.crt;
        ssl_certificate_key origin.key;
        proxy_set_header Host \$http_host;
        location / { proxy_pass http://127.0.0.1:8011; }
    }
    server {
        listen 443 ssl;
        listen 8443 ssl;
        server_name gitea.origin.test;
        ssl_certificate origin.crt;
        ssl_certificate_key origin.key;
        proxy_buffering off;
        proxy_set_header Host \$http_host;
        proxy_set_header X-Forwarded-Proto https;
        location / {
            if (\$server_port = 8443) { return 404; }
            proxy_pass http://127.0.0.1:8010;
        }
        # A branch's name keeps its encoded slash only if the path is taken from the request as it came.
        location /forge/ {
            rewrite ^ \$request_uri;
            rewrite ^/forge(/.*) \$1 break;
            proxy_pass http://127.0.0.1:8010\$uri;
        }
    }
}
END
there nginx -p "$TESTBED" -c nginx.conf -e web-errors.log >/dev/null 2>&1
