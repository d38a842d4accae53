#!/usr/bin/env bash
# Writes a Bazel registry of stand-ins for the modules that Bazel 7 itself depends on, so that
# tools/ci/check_examples can try Bzlmod with no network.
#
#   make_registry.sh FOLDER
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
readonly here registry=${1:?usage: make_registry.sh FOLDER}
bazel=$("$here/../bazel" info --noenable_bzlmod install_base)

mkdir -p "$registry/sources"
echo '{"module_base_path": "sources"}' >"$registry/bazel_registry.json"
cp -r "$here"/stand_ins/* "$bazel/platforms" "$registry/sources/"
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
