# shellcheck shell=sh
# Fetches the real programs that tools.rs and containers.rs run, into the folder $1. A testbed has no route out.
set -eu
mkdir -p "$1"
cd "$1"

# once NAME has the function NAME fill the folder NAME, which appears whole or not at all.
once() {
    [ -e "$1" ] && return
    rm -rf --one-file-system draft
    mkdir draft
    (cd draft && "$1")
    mv draft "$1"
}

# An apt repository of what guests and containers install after they have started.
debian() {
    packages=chromium,chromium-headless-shell,crun,default-jre-headless,maven,podman,ruby,wget
    # shellcheck disable=SC2016
    mmdebstrap --variant=extract --include="$packages,ca-certificates,curl" --skip=essential/unlink \
        --extract-hook='cp "$1"/var/cache/apt/archives/*.deb .' trixie /dev/null
    dpkg-scanpackages . >Packages
}

# The root filesystems of two images: a bare one with no CAs, and one with three language runtimes.
images() {
    slim() {
        mmdebstrap --variant=apt --skip=output/dev --dpkgopt='path-exclude=/usr/share/doc/*' \
            --dpkgopt='path-exclude=/usr/share/locale/*' "$@"
    }
    slim trixie bare.tar
    slim --include=ca-certificates,curl,default-jre-headless,git,nodejs,python3-requests,wget trixie runtimes.tar
}

# Programs that Debian does not have. This JDK brings its own CAs, as every downloaded one does.
conda() {
    micromamba create --quiet --yes --always-copy --prefix "$PWD/prefix" -c conda-forge openjdk uv deno
    tar -chf jdk.tar -C prefix/lib jvm
    cp prefix/bin/uv .
    tar -cf deno.tar -C prefix --exclude=lib/jvm bin/deno lib
    rm -rf prefix
}

npm() {
    gunzip <"$(command npm pack --silent pnpm@10)" >pnpm.tar
    gunzip <"$(command npm pack --silent @oven/bun-linux-x64-baseline@1)" >bun.tar
    rm ./*.tgz
}

once debian
once images
once conda
once npm
