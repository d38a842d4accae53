#!/usr/bin/env bash
# Installs Hugging Face's tokenizers, once, and runs main.py with them. Start it through Bazel:
#
#   tools/bazel run //tools:tokenize -- --help
set -euo pipefail

tools=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/..
prefix=$("$tools/build/install_env.sh" "$tools/build/locks/tokenize.lock")
cd "${BUILD_WORKING_DIRECTORY:-.}"
# Or transformers would say at every start that it finds no PyTorch.
export TRANSFORMERS_VERBOSITY=${TRANSFORMERS_VERBOSITY:-error}
exec "$prefix/bin/python" -B -E -s -X utf8 "$tools/tokenizing/main.py" "$@"
