# shellcheck shell=sh
# Runs as root, after a line that sets `package`. Installs an agent with the image's own Node, if that is
# new enough. Otherwise the agent gets the toolbox's Node, and the project keeps the Node that it has.
busybox=/run/paddock/toolbox/usr/bin/busybox
runtimes=/run/paddock/toolbox/opt/runtimes
prefix=/opt/paddock/agent
unset NODE_OPTIONS

# An image may turn off the scripts and the optional packages that agents are installed by.
install() {
    npm install --global --no-audit --no-fund --no-update-notifier --ignore-scripts=false --include=optional \
        --cache /tmp/npm "$@" "${package:?}"
    "$busybox" rm -rf /tmp/npm
}

is_on_path() {
    case :$PATH: in
    *:"$1":*) ;;
    *) return 1 ;;
    esac
}

if own=$(npm prefix --global 2>/dev/null) && is_on_path "$own/bin" &&
    node -e 'process.exit(parseInt(process.versions.node) < 20 ? 1 : 0)'; then
    install
    exit
fi

echo "The image has no Node 20 whose npm installs onto the PATH, so the agent gets a Node of its own"
# The toolbox's Node picks the agent's build for glibc.
if [ ! -e /lib64/ld-linux-x86-64.so.2 ]; then
    "$busybox" mkdir -p /lib64 /usr/lib/x86_64-linux-gnu
    "$busybox" ln -s "$runtimes/lib/ld-linux-x86-64.so.2" /lib64/
    "$busybox" ln -s "$runtimes"/lib/*.so* /usr/lib/x86_64-linux-gnu/
fi
programs=/usr/local/bin
is_on_path "$programs" || programs=${PATH%%:*}
PATH=$runtimes/bin:$PATH install --prefix "$prefix"

"$busybox" mkdir -p "$programs"
for program in "$prefix"/bin/*; do
    launcher=$programs/${program##*/}
    "$busybox" rm -f "$launcher"
    case $("$busybox" head -c 64 "$program" | "$busybox" tr -d '\0' | "$busybox" sed 1!d) in
    '#!'*node*) printf '#!%s sh\nexec %s/bin/node %s "$@"\n' "$busybox" "$runtimes" "$program" >"$launcher" ;;
    *) "$busybox" ln -s "$program" "$launcher" ;;
    esac
    "$busybox" chmod 755 "$launcher"
done
