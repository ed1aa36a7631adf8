# shellcheck shell=bash
# Makes the checkout `project`, and publishes the one module that it needs under www/go.
module=example.test/leaf
published=$PWD/www/go/$module/@v
mkdir -p project "$published" $module@v1.0.0
echo "module $module" | tee $module@v1.0.0/go.mod go.mod >"$published/v1.0.0.mod"
printf 'package leaf\nconst Name = "leaf"\n' >$module@v1.0.0/leaf.go
python3 -c 'import sys, zipfile; z = zipfile.ZipFile(sys.argv[1], "w"); [z.write(f) for f in sys.argv[2:]]; z.close()' \
    "$published/v1.0.0.zip" $module@v1.0.0/*
echo '{"Version": "v1.0.0"}' >"$published/v1.0.0.info"

checksum() {
    echo "h1:$(sha256sum "$@" | openssl dgst -sha256 -binary | base64)"
}
printf 'module small\ngo 1.22\nrequire %s v1.0.0\n' $module >project/go.mod
cat >project/go.sum <<END
$module v1.0.0 $(checksum $module@v1.0.0/*)
$module v1.0.0/go.mod $(checksum go.mod)
END
cat >project/small_test.go <<END
package small
import ("testing"; "$module")
func TestName(t *testing.T) { if leaf.Name != "leaf" { t.Fail() } }
END
