#!/usr/bin/env bash
# Writes compile_commands.json for clangd and the like. The arguments go to Bazel, as in
# --config=cuda.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
jq=$(tools/build/install_env.sh tools/build/locks/utilities.lock)/bin/jq
# Only the very same clang could read the precompiled header.
flags=(--config=no_pch "$@")
tools/bazel query 'attr(cmd, protoc, //...)' | xargs tools/bazel build "${flags[@]}"
base=$(tools/bazel info output_base)
# shellcheck disable=SC2016
tools/bazel aquery "${flags[@]}" --include_artifacts=false --output=jsonproto 'mnemonic(CppCompile, //...)' |
  "$jq" --arg root "$PWD" --arg base "$base" '[.actions[].arguments | {
    directory: $root,
    file: .[index("-c") + 1],
    arguments: map(sub("^external/"; $base + "/external/"))
  }]' >compile_commands.json
