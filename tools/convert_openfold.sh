#!/usr/bin/env bash
# Installs PyTorch, once, and runs convert_openfold.py with it. Start it through Bazel:
#
#   tools/bazel run //tools:convert_openfold -- finetuning_ptm_2.pt openfold.safetensors
set -euo pipefail

prefix=$(tools/build/install_env.sh tools/build/locks/peer.lock)
script=$PWD/tools/convert_openfold.py
cd "${BUILD_WORKING_DIRECTORY:-.}"
exec "$prefix/bin/python" -I -B "$script" "$@"
