# shellcheck shell=sh
# The toolbox's programs for images that lack them: git, Node with npm, and the dev container CLI. Each
# program brings its own C library, so it runs beside musl or an old glibc.

DEVCONTAINER_CLI=@devcontainers/cli@0.91.0
DEVCONTAINER_CLI_SHA256=d83e2291a799818ea8abfba634f0bb699f05a8df21376feefb07bb631844f41f
# Where a guest sees the programs.
RUNTIMES=/run/paddock/toolbox/opt/runtimes

# relocate PROGRAM moves a program of ./packages to ./runtimes, with its libraries. Unlike a wrapper around the
# loader, a patched program can start itself again, and leaves no variable to its children.
relocate() {
    chroot packages /usr/lib/x86_64-linux-gnu/ld-linux-x86-64.so.2 --list "/usr/$1" |
        awk '$2 == "=>" && $1 !~ /^\// { print $3 }' |
        while read -r library; do cp --dereference "packages$library" runtimes/lib/; done
    chroot packages patchelf --set-interpreter "$RUNTIMES/lib/ld-linux-x86-64.so.2" "/usr/$1"
    chroot packages patchelf --force-rpath --set-rpath "$RUNTIMES/lib" "/usr/$1"
    mv "packages/usr/$1" "runtimes/$1"
}

# launcher NAME LINE writes a script that needs no shell in the image.
launcher() {
    printf '#!/run/paddock/bin/sh\n%s "$@"\n' "$2" >"runtimes/bin/$1"
    chmod 755 "runtimes/bin/$1"
}

# Runs the new npm where a guest will have it, with this machine's network and npm settings.
fetch_devcontainer_cli() {
    # shellcheck disable=SC2016 # Another shell expands this.
    unshare --mount sh -euc '
        mkdir -p /run/paddock
        mount -t tmpfs tmpfs /run/paddock
        mkdir -p "$1"
        mount --bind runtimes "$1"
        ln -s "$1/share/nodejs" /run/paddock/node
        "$1/bin/node" "$1/share/nodejs/npm/bin/npm-cli.js" pack --loglevel error --cache packages/tmp "$2"
    ' sh "$RUNTIMES" "$DEVCONTAINER_CLI" >archive-name || return
    echo "$DEVCONTAINER_CLI_SHA256  $(cat archive-name)" | sha256sum --check --quiet || return
    mkdir runtimes/share/devcontainer
    tar --extract --file "$(cat archive-name)" --no-same-owner --strip-components 1 --directory runtimes/share/devcontainer
}

# add_runtimes puts the programs into ./tree.
add_runtimes() {
    mmdebstrap --keyring="$DEBIAN_KEYS" --variant=extract --include=git,nodejs,npm,patchelf trixie packages
    ln -s usr/lib usr/lib64 packages/
    mkdir -p runtimes/bin runtimes/lib/git-core runtimes/share
    libraries=packages/usr/lib/x86_64-linux-gnu
    # Programs that npm installs may ask for the parts that glibc once had apart.
    cp --dereference "$libraries"/ld-linux-x86-64.so.2 "$libraries"/libdl.so.2 "$libraries"/librt.so.1 "$libraries"/libpthread.so.0 \
        "$libraries"/libutil.so.1 runtimes/lib/

    relocate lib/git-core/git
    relocate lib/git-core/git-remote-http
    relocate lib/git-core/git-sh-i18n--envsubst
    # The other compiled programs serve or mail repositories.
    find packages/usr/lib/git-core -maxdepth 1 -type f -size +1M -delete
    cp --archive packages/usr/lib/git-core runtimes/lib/
    cp --archive packages/usr/share/git-core runtimes/share/
    launcher git "GIT_EXEC_PATH=$RUNTIMES/lib/git-core GIT_TEMPLATE_DIR=$RUNTIMES/share/git-core/templates \
exec $RUNTIMES/lib/git-core/git"

    relocate bin/node
    # Debian's npm depends on tools that it never runs.
    (cd packages/usr/share/nodejs && rm -rf @babel @types caniuse-lite core-js* eslint* webpack*)
    find packages/usr/share/nodejs -type f \( -name '*.map' -o -name '*.d.ts' \) -delete
    mv packages/usr/share/nodejs runtimes/share/
    # Debian's Node reads some of its own modules from a fixed folder. The guest links this path, which is
    # just as long, to the copy.
    LC_ALL=C sed --in-place 's,/usr/share/nodejs/,/run/paddock/node/,g' runtimes/lib/libnode.so.*
    launcher npm "exec $RUNTIMES/bin/node $RUNTIMES/share/nodejs/npm/bin/npm-cli.js"

    # A host that reaches only Debian's packages can do everything but install a dev container's features.
    fetch_devcontainer_cli || echo "cannot get $DEVCONTAINER_CLI from npm, so dev containers cannot have features" >&2
    rm -rf --one-file-system packages archive-name ./*.tgz
    mkdir -p tree/opt
    mv runtimes tree/opt/
}
