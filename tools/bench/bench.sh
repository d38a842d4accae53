#!/usr/bin/env bash
# Installs the PyTorch peer, once, and runs bench.py with it. Start it through Bazel:
#
#   tools/bazel run //tools/bench -- --help
set -euo pipefail

prefix=$(tools/build/install_env.sh tools/build/locks/peer.lock)
export PATH=$prefix/bin:$PATH
export CXX=$prefix/bin/x86_64-conda-linux-gnu-g++ # For torch.compile.
export TORCHINDUCTOR_CACHE_DIR=$prefix/inductor-cache
export PYTHONDONTWRITEBYTECODE=1
export PYTHONPATH=$PWD/tools/bench/gpu # For the cells of the race.
exec python tools/bench/bench.py "$PWD/trainer/trainer" "$@"
