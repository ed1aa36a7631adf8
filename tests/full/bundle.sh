# shellcheck shell=sh
# Installs ./runc, and makes a bundle whose image is curl with no CAs, on an overlay as Docker's are.
set -eu
sudo install runc /usr/bin
mkdir -p image/etc/ssl/certs upper work rootfs
echo '# None' >image/etc/ssl/certs/ca-certificates.crt
ldd /usr/bin/curl | grep -o '/[^ ]*' |
    xargs cp --parents --target-directory image /usr/bin/curl /usr/bin/env /etc/resolv.conf
sudo mount -t overlay -o "lowerdir=$PWD/image,upperdir=$PWD/upper,workdir=$PWD/work" overlay rootfs
runc spec
python3 - <<'END'
import json

config = json.load(open("config.json"))
config["process"].update(terminal=False, args="env -i /usr/bin/curl -sSf https://www.origin.test/step".split())
config["linux"]["namespaces"].remove({"type": "network"})
json.dump(config, open("config.json", "w"))
END
