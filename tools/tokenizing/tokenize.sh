#!/usr/bin/env bash
# Installs Hugging Face's tokenizers, once, and runs main.py with them. Start it through Bazel:
#
#   tools/bazel run //tools:tokenize -- --help
set -euo pipefail

tools=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/..
prefix=$("$tools/build/install_env.sh" "$tools/build/locks/tokenize.lock")
cd "${BUILD_WORKING_DIRECTORY:-.}"
exec "$prefix/bin/python" -B -E -s -X utf8 "$tools/tokenizing/main.py" "$@"
