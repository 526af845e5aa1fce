#!/usr/bin/env bash
# Builds an unpatched Linux 6.12 with Rust and its debugging checks, and prints the tree's path.
# The tree is kept in the user's cache under a hash of what it was made from.
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

source=${LINUX_SOURCE:-/usr/src/linux-source-6.12.tar.xz}
llvm=${LLVM:--16}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/hca-sim
bindgen_version=0.72.1

fail() {
    echo "$0: $*" >&2
    exit 1
}

[[ -f $source ]] || fail "$source is missing; \`make deps\` installs it, or set LINUX_SOURCE"
for tool in "clang$llvm" "ld.lld$llvm" "llvm-ar$llvm" bc bison flex xz; do
    command -v "$tool" >/dev/null || fail "$tool is missing; \`make deps\` installs it"
done

# The tree is outside the checkout, where rustup would choose its default toolchain instead.
PATH=$(cd "$here" && rustc --print sysroot)/bin:$PATH

key=$({
    sha256sum <"$source"
    grep CONFIG_ "$here/config"
    rustc --version
    "clang$llvm" --version | sed -n 1p
    echo "$bindgen_version"
} | sha256sum | cut -c1-16)
tree=$cache/linux-$key
bindgen=$cache/bindgen-$bindgen_version

kbuild() {
    # A calling make's flags and variables are not meant for the kernel.
    env -u MAKEFLAGS make -s -C "$tree" -j"$(nproc)" LLVM="$llvm" BINDGEN="$bindgen/bin/bindgen" "$@"
}

build() {
    echo "Building the test kernel in $tree; this takes some minutes."
    [[ -d ${RUST_LIB_SRC:-$(rustc --print sysroot)/lib/rustlib/src/rust/library} ]] ||
        fail "Rust's source is missing; run \`rustup component add rust-src\`, or set RUST_LIB_SRC"
    if [[ ! -x $bindgen/bin/bindgen ]]; then
        CARGO_PROFILE_RELEASE_OPT_LEVEL=1 cargo install --quiet --locked --root "$bindgen" \
            --version "$bindgen_version" bindgen-cli
    fi
    rm -rf "$tree"
    mkdir "$tree"
    tar -xf "$source" -C "$tree" --strip-components=1

    kbuild rustavailable
    kbuild tinyconfig >/dev/null
    (cd "$tree" && scripts/kconfig/merge_config.sh -m .config "$here/config" >/dev/null)
    kbuild olddefconfig
    if grep CONFIG_ "$here/config" | grep -vxFf "$tree/.config"; then
        fail "the options above did not take effect"
    fi
    kbuild bzImage modules
    touch "$tree/.complete"
}

mkdir -p "$cache"
exec 9>"$cache/linux.lock"
flock 9
[[ -f $tree/.complete ]] || build >&2
echo "$tree"
