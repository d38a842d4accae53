#!/usr/bin/env bash
# Installs DeepMind's AlphaFold, once, and writes the references into FOLDER, by default this one.
#
#   TESSERA_TEST_DATA=... tests/references/write.sh [FOLDER]
set -euo pipefail

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
tools=$here/../../tools
prefix=$("$tools/build/install_env.sh" "$tools/build/locks/alphafold.lock")
PYTHONPATH=$tools:$tools/bench exec "$prefix/bin/python" -B "$here/write.py" "${1:-$here}"
