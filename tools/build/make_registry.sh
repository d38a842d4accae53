#!/usr/bin/env bash
# Writes a Bazel registry of stand-ins for the modules that Bazel itself depends on, so that
# tools/ci/check_examples can try Bzlmod with no network.
#
#   make_registry.sh FOLDER          # For the pinned Bazel 7.
#   make_registry.sh FOLDER BAZEL    # For the binary of Bazel 8 or 9.
#
# Bazel 8 and 9 have moved parts of the C++ rules to rules_cc, so their stand-ins cannot build. They
# only let BUILD and .bzl files load.
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
readonly here registry=${1:?usage: make_registry.sh FOLDER [BAZEL]} later_bazel=${2:-}

# Usage: write_placeholders PATH NAME...
# Writes a .bzl file in which each NAME is a function that does nothing.
write_placeholders() {
  local file=$registry/sources/$1
  mkdir -p "${file%/*}"
  touch "${file%/*}/BUILD.bazel"
  printf 'def %s(**_kwargs):\n    return []\n' "${@:2}" >"$file"
}

mkdir -p "$registry/sources"
echo '{"module_base_path": "sources"}' >"$registry/bazel_registry.json"
if [[ -z $later_bazel ]]; then
  bazel=$("$here/../bazel" info --noenable_bzlmod install_base)
  cp -r "$here"/stand_ins/* "$registry/sources/"
else
  # The binary is also a zip file of the install base.
  bazel=$registry/install_base
  python3 -m zipfile --extract "$later_bazel" "$bazel"
  write_placeholders rules_cc/cc/defs.bzl cc_{binary,common,library,test,toolchain}
  write_placeholders rules_cc/cc/find_cc_toolchain.bzl {find,use}_cc_toolchain
  write_placeholders rules_cc/cc/private/toolchain/unix_cc_toolchain_config.bzl cc_toolchain_config
  write_placeholders rules_cc/cc/cc_library.bzl cc_library
  write_placeholders rules_shell/shell/sh_binary.bzl sh_binary
  write_placeholders rules_shell/shell/sh_test.bzl sh_test
fi
cp -r "$bazel/platforms" "$registry/sources/"
chmod -R u+w "$registry"

while read -r name version; do
  mkdir -p "$registry/modules/$name/$version" "$registry/sources/$name"
  echo "module(name = \"$name\", version = \"$version\")" |
    tee "$registry/sources/$name/MODULE.bazel" >"$registry/modules/$name/$version/MODULE.bazel"
  echo "{\"type\": \"local_path\", \"path\": \"$name\"}" >"$registry/modules/$name/$version/source.json"
done < <(
  echo platforms 0.0.7 # For local_config_platform, whose MODULE.bazel is generated.
  sed -n 's/^bazel_dep(name = "\([^"]*\)", version = "\([^"]*\)".*/\1 \2/p' \
    "$bazel/embedded_tools/MODULE.bazel" "$here/../../MODULE.bazel"
)

for module in "$registry"/{sources/platforms,modules/platforms/*}/MODULE.bazel; do
  echo 'use_repo(use_extension("//host:extension.bzl", "host_platform"), "host_platform")' >>"$module"
done
