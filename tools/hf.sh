#!/usr/bin/env bash
# Installs Hugging Face's command-line client, once, and runs it. Start it through Bazel:
#
#   tools/bazel run //tools:hf -- download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir=smollm
set -euo pipefail

tools=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
prefix=$("$tools/build/install_env.sh" "$tools/build/locks/tokenize.lock")
cd "${BUILD_WORKING_DIRECTORY:-.}"
exec "$prefix/bin/python" -I -B -m huggingface_hub.cli.hf "$@"
