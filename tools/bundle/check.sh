#!/usr/bin/env bash
# Builds against PyTorch's own wheel, runs the tests with it, and runs the bundle where there is nothing
# but Python and that wheel. It installs the wheel from PyPI, once, beside the other environments.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
readonly version=2.11.0
peer=$(tools/build/install_env.sh tools/build/locks/peer.lock)
venv=${peer%/*}/wheel-$version
if [[ ! -e $venv/.complete ]]; then
  "$peer/bin/python" -m venv --clear "$venv"
  "$venv/bin/pip" install --quiet --no-cache-dir "torch==$version"
  touch "$venv/.complete"
fi

LIBTORCH_ROOT=$("$venv/bin/python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')/torch
export LIBTORCH_ROOT
tools/bazel test --config=cuda //... //tools/bundle
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
tar --extract --file bazel-bin/tools/bundle/tessera-bundle.tar.gz --directory "$scratch"
du --bytes bazel-bin/tools/bundle/tessera-bundle.tar.gz
cd "$scratch/tessera-bundle"

bare() { env --ignore-environment PATH=/usr/bin:/bin HOME="$scratch" "$@"; }

refusal=$(bare PYTHON="$peer/bin/python" ./run.sh 2>&1) && exit 1
grep "needs PyTorch $version" <<<"$refusal"

# The programs still name the build's environment, but must load nothing from it.
bare PYTHON="$venv/bin/python" LD_DEBUG=libs LD_DEBUG_OUTPUT="$scratch/loaded" bin/gpu_tests --gpus=1 \
  --rehearse --gtest_list_tests >/dev/null
grep --quiet "calling init: $venv/.*/libtorch_cuda.so" "$scratch"/loaded.*
if grep "calling init: ${peer%/*}/cuda" "$scratch"/loaded.*; then exit 1; fi

bare PYTHON="$venv/bin/python" ./run.sh
