# shellcheck shell=sh
# Makes the smallest package for each package manager, laid out for a web server. Each registry has
# a name of its own, so that it is reached through its own preset.
set -eu
mkdir -p published
published=$PWD/published
cd "$(mktemp -d)"

mkdir -p "$published/simple/leaf" leaf-1.dist-info
echo 'print("from pip")' >leaf.py
printf 'Metadata-Version: 2.1\nName: leaf\nVersion: 1\n' >leaf-1.dist-info/METADATA
printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' >leaf-1.dist-info/WHEEL
printf '%s,,\n' leaf.py leaf-1.dist-info/METADATA leaf-1.dist-info/WHEEL leaf-1.dist-info/RECORD >leaf-1.dist-info/RECORD
python3 -m zipfile -c "$published/simple/leaf/leaf-1-py3-none-any.whl" leaf.py leaf-1.dist-info
echo '<!DOCTYPE html><a href="leaf-1-py3-none-any.whl">leaf-1-py3-none-any.whl</a>' >"$published/simple/leaf/index.html"

mkdir -p "$published/npm/@scope" package
echo '{"name": "@scope/leaf", "version": "1.0.0"}' >package/package.json
echo 'console.log("from npm")' >package/index.js
tar -czf "$published/npm/leaf.tgz" package
jq --arg url https://npm.origin.test/files/npm/leaf.tgz --arg sum "$(sha1sum <"$published/npm/leaf.tgz" | cut -c -40)" \
    '{name, "dist-tags": {latest: .version}, versions: {(.version): (. + {dist: {tarball: $url, shasum: $sum}})}}' \
    package/package.json >"$published/npm/@scope/leaf"

mkdir -p "$published/crates/le/af" "$published/crates/leaf/1.0.0" leaf-1.0.0/src
printf '[package]\nname = "leaf"\nversion = "1.0.0"\n' >leaf-1.0.0/Cargo.toml
touch leaf-1.0.0/src/lib.rs
tar -czf "$published/crates/leaf/1.0.0/download" leaf-1.0.0
echo '{"dl": "https://cargo.origin.test/files/crates"}' >"$published/crates/config.json"
jq -nc --arg sum "$(sha256sum <"$published/crates/leaf/1.0.0/download" | cut -c -64)" \
    '{name: "leaf", vers: "1.0.0", deps: [], cksum: $sum, features: {}}' >"$published/crates/le/af/leaf"

module=example.test/leaf
mkdir -p "$published/go/$module/@v" $module@v1.0.0
echo "module $module" | tee $module@v1.0.0/go.mod >"$published/go/$module/@v/v1.0.0.mod"
echo 'package leaf' >$module@v1.0.0/leaf.go
python3 -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1], "w"); [z.write(f) for f in sys.argv[2:]]; z.close()' \
    "$published/go/$module/@v/v1.0.0.zip" $module@v1.0.0/*
echo '{"Version": "v1.0.0"}' >"$published/go/$module/@v/v1.0.0.info"

mkdir -p "$published/maven/test/leaf/1"
pom=$published/maven/test/leaf/1/leaf-1.pom
echo '<project><modelVersion>4.0.0</modelVersion><groupId>test</groupId><artifactId>leaf</artifactId>
<version>1</version><packaging>pom</packaging></project>' >"$pom"
sha1sum <"$pom" | cut -c -40 >"$pom.sha1"

# Two clients that fetch their argument. The one in Go is static, and so runs in any image.
cat >"$published/Fetch.java" <<'END'
public class Fetch {
    public static void main(String[] words) throws Exception {
        java.net.URI.create(words[0]).toURL().openStream().transferTo(System.out);
    }
}
END
cat >fetch.go <<'END'
package main

import ("io"; "log"; "net/http"; "os")

func main() {
    answer, err := http.Get(os.Args[1])
    if err != nil {
        log.Fatal(err)
    }
    io.Copy(os.Stdout, answer.Body)
}
END
CGO_ENABLED=0 go build -ldflags=-s -o "$published/fetch" fetch.go
