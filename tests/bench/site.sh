# shellcheck shell=bash disable=SC2154
# Starts an origin on port 9443 of the mock internet, and on this machine nginx in front of it.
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
    server { listen 127.0.0.1:9080; root www; default_type text/event-stream; ssi on; ssi_types *; }
    server {
        listen 9443 ssl;
        location /large { root www; }
        location /npm/ { root www; }
        # The request is read whole, and the answer then comes in chunks.
        location /v1/messages {
            client_max_body_size 0;
            client_body_buffer_size 2m;
            proxy_method GET;
            proxy_pass_request_body off;
            proxy_set_header Content-Length "";
            proxy_buffering off;
            proxy_buffer_size 64k;
            proxy_buffers 8 64k;
            proxy_pass http://127.0.0.1:9080/answer;
        }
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
        listen 9004 ssl http2;
        location / {
            proxy_pass https://origin;
            proxy_http_version 1.1;
            proxy_ssl_protocols TLSv1.3;
            proxy_set_header Connection "";
            proxy_set_header Authorization real-value;
            # Without this, nginx would also write a download to a file.
            proxy_max_temp_file_size 0;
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
