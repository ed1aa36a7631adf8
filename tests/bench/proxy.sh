# shellcheck shell=bash disable=SC2154
# Starts an origin on port 9443 of the mock internet, and on this machine nginx and mitmproxy in front of it.
# Their client gets a namespace and a link of its own, as a guest has. The caller sets origin.

touch client.ns
unshare --net=client.ns true
ip link add client type veth peer name eth0 netns "$TESTBED/client.ns"
ip address add 192.0.2.1/24 dev client
ip link set client up
nsenter --net=client.ns sh -ec 'ip address add 192.0.2.2/24 dev eth0; ip link set eth0 up'
truncate --size 1G www/large

common="user root; events { worker_connections 4096; }"
tls="ssl_certificate origin.crt; ssl_certificate_key origin.key; ssl_protocols TLSv1.3; keepalive_requests 100000000;"
cat >origin.conf <<END
pid origin.pid; $common
http {
    $tls
    access_log off;
    server {
        listen 9443 ssl;
        location /large { root www; }
        location / {
            if (\$http_authorization != real-value) { return 403; }
            return 200 "It was the real one.\n";
        }
    }
}
END
cat >peer.conf <<END
load_module /usr/lib/nginx/modules/ngx_stream_module.so;
pid peer.pid; worker_processes auto; $common
http {
    $tls
    access_log peer.log;
    upstream origin { server $origin:9443; keepalive 64; keepalive_requests 100000000; }
    server {
        listen 9001 ssl reuseport;
        location / {
            proxy_pass https://origin;
            proxy_http_version 1.1;
            proxy_ssl_protocols TLSv1.3;
            proxy_set_header Connection "";
            proxy_set_header Authorization real-value;
        }
    }
}
stream {
    map \$ssl_preread_server_name \$allowed { www.origin.test $origin:9443; }
    server { listen 9002; ssl_preread on; proxy_pass \$allowed; }
}
END
nsenter --net=internet.ns nginx -p "$TESTBED" -c origin.conf -e origin-errors.log
nginx -p "$TESTBED" -c peer.conf -e peer-errors.log
setsid -f mitmdump --quiet --set confdir=mitm --listen-port 9003 --mode reverse:https://api.origin.test:9443 \
    --set ssl_verify_upstream_trusted_ca=ca.crt --modify-headers '/~q/Authorization/real-value' >mitm.log 2>&1
