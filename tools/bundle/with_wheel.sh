#!/usr/bin/env bash
# Runs the bundled program of this script's name on the libtorch of the installed PyTorch, which must be
# the very wheel that the bundle was built for. PYTHON names the interpreter; python3 by default.
set -euo pipefail

bundle=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/..
wanted=$(<"$bundle/WHEEL")
python=${PYTHON:-python3}

refuse() {
  echo "This bundle needs PyTorch $wanted, but $python $*. Set PYTHON, or build another bundle." >&2
  exit 2
}

# Importing it would take seconds.
torch=$("$python" -c 'import importlib.util as u; print(*u.find_spec("torch").submodule_search_locations)' 2>/dev/null) ||
  refuse "has no PyTorch"
found=$(sed -n "s/^__version__ = ['\"]\(.*\)['\"]/\1/p" "$torch/version.py")
[[ $found == "$wanted" ]] || refuse "has $found, whose C++ ABI may differ"

path=$bundle/lib:$torch/lib
for folder in "$torch"/../nvidia/*/lib; do path+=:$folder; done
LD_LIBRARY_PATH=$path${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} exec "$bundle/libexec/${0##*/}" "$@"
