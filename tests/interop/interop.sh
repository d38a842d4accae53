#!/usr/bin/env bash
# Installs PyTorch, transformers and TensorBoard, once, and tests Tessera against them. Arguments go
# to pytest:
#
#   tools/bazel run //tests/interop -- -k tokenize
set -euo pipefail

prefix=$(tools/build/install_env.sh tools/build/locks/peer.lock)
export PATH=$prefix/bin:$PATH
export PYTHONDONTWRITEBYTECODE=1
exec python -m pytest -q -rsf -p no:cacheprovider -o tmp_path_retention_policy=none \
  --rootdir=tests/interop tests/interop "$@"
