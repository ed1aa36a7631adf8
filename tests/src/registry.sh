# shellcheck shell=bash disable=SC2154
# Makes two small images, and pushes them to two real registries: one open, and one that wants the
# user `ci` with the password `hunter2`. The caller sets busybox.
there() { nsenter --net="$TESTBED/internet.ns" "$@"; }

# shellcheck disable=SC2016
perl -e 'print "ci:", crypt("hunter2", q($2b$04$abcdefghijklmnopqrstuu)), "\n"' >htpasswd
for port in 5000 5001; do
    cat >registry-$port.yml <<END
version: 0.1
storage: { filesystem: { rootdirectory: $TESTBED/registry } }
http: { addr: ":$port", tls: { certificate: origin.crt, key: origin.key } }
END
done
echo 'auth: { htpasswd: { realm: test, path: htpasswd } }' >>registry-5001.yml
for port in 5000 5001; do
    there setsid --fork docker-registry serve registry-$port.yml >>registry.log 2>&1
done

# archive NAME LAYER... writes NAME.tar as `docker save` would.
cat >archive <<'END'
name=$1
shift
ids=$(sha256sum "$@" | awk '{ printf "%s\"sha256:%s\"", sep, $1; sep = "," }')
echo '{"architecture": "amd64", "os": "linux", "rootfs": {"type": "layers", "diff_ids": ['"$ids"']},
    "config": {"Env": ["PATH=/opt/bin:/bin", "FLAVOUR='"$name"'"]}}' >config.json
layers=$(printf '"%s",' "$@")
echo '[{"Config": "config.json", "Layers": ['"${layers%,}"']}]' >manifest.json
tar -cf "$name.tar" manifest.json config.json "$@"
END

echo 'int puts(const char *); int main(void) { return puts("hello") < 0; }' >hello.c
mkdir -p glibc/{bin,opt/bin,old/gone} musl/{bin,lib,opt/bin} upper/{old,opt}
gcc -o glibc/opt/bin/hello hello.c
cp /bin/sh /bin/ls glibc/bin
ldd /bin/ls | grep -o '/[^ ]*' | xargs cp --parents --target-directory glibc
touch glibc/opt/dropped upper/opt/.wh.dropped upper/old/.wh..wh..opq upper/old/new

musl-gcc -o musl/opt/bin/hello hello.c
cp /lib/ld-musl-x86_64.so.1 musl/lib
cp "$busybox" musl/bin
for applet in cat httpd id ls sh sleep wget; do
    ln -s busybox musl/bin/$applet
done

for tree in glibc musl upper; do
    tar -C $tree -cf $tree-layer.tar .
done
sh archive glibc glibc-layer.tar upper-layer.tar
sh archive musl musl-layer.tar
curl --silent --retry 30 --retry-all-errors --retry-delay 1 -o /dev/null -o /dev/null https://registry.origin.test:500{0,1}
for name in glibc musl; do
    skopeo copy --quiet --insecure-policy docker-archive:$name.tar docker://registry.origin.test:5000/$name:1
done
