#!/usr/bin/env bash
# Builds the package, and trains with it where neither the cache nor the checkout can be seen. The
# arguments go to Bazel, as in --config=cuda.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
tools/bazel build "$@" //tools:package
prefix=$(tools/build/install_env.sh tools/build/locks/bazel.lock)
scratch=$(mktemp -d)
trap 'rm -r "$scratch"' EXIT
mkdir "$scratch/any where"
du --bytes bazel-bin/tools/tessera.tar.gz
tar --extract --file bazel-bin/tools/tessera.tar.gz --directory "$scratch/any where"

hidden=("${prefix%/envs/*}" "$PWD")
bare() {
  # shellcheck disable=SC2016
  unshare --map-root-user --mount bash -ec \
    'mount -t tmpfs none "$1"; mount -t tmpfs none "$2"; exec env --ignore-environment "${@:3}"' \
    - "${hidden[@]}" "$@"
}

cd "$scratch/any where"
bare tessera/bin/tessera --version
bare tessera/bin/tessera
bare tessera/bin/tessera verify --config=tessera/configs/hsdp_tp.textproto --ranks=8
# libtorch's own kernels, which MKL opens as it runs.
bare tessera/bin/tessera --config=tessera/configs/evoformer.textproto --ranks=2 --set='steps: 2 kernels: ATEN'
bare tessera/bin/tessera plan --config=tessera/configs/llama3_8b.textproto --ranks=8
grep '^| libtorch ' tessera/licenses/README.md
test -s tessera/LICENSE
