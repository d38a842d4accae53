#!/usr/bin/env bash
# Runs one of the tokenizing helpers on the pinned Python, which it installs on first use, or on the
# one that TESSERA_PYTHON names. The trainer unpacks this script into one folder with the helpers,
# install_env.sh and the lock.
#
#   with_python.sh SCRIPT [ARGUMENT...]
set -euo pipefail

here=${BASH_SOURCE[0]%/*}
if [[ -n ${TESSERA_PYTHON:-} ]]; then
  if ! command -v "$TESSERA_PYTHON" >/dev/null; then
    printf 'TESSERA_PYTHON is %q, which is no program.\n' "$TESSERA_PYTHON" >&2
    exit 2
  fi
  exec "$TESSERA_PYTHON" -B -X utf8 "$here/$1" "${@:2}"
fi
if ! prefix=$("$BASH" "$here/install_env.sh" "$here/tokenize.lock"); then
  echo "To use a Python of your own, with transformers and pyarrow, name it in TESSERA_PYTHON." >&2
  exit 1
fi
exec "$prefix/bin/python" -B -E -s -X utf8 "$here/$1" "${@:2}"
