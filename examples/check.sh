#!/usr/bin/env bash
# Builds and runs the examples, as the separate repo that they are.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")"
exec ../tools/bazel --max_idle_secs=10 test --experimental_convenience_symlinks=ignore //...
