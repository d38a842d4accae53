#!/usr/bin/env bash
# Installs PyTorch, once, and runs convert_openfold.py with it. Start it through Bazel:
#
#   tools/bazel run //tools:convert_openfold -- params_model_1_ptm.npz model_1_ptm
set -euo pipefail

tools=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
prefix=$("$tools/build/install_env.sh" "$tools/build/locks/peer.lock")
cd "${BUILD_WORKING_DIRECTORY:-.}"
exec "$prefix/bin/python" -E -s -B "$tools/convert_openfold.py" "$@"
