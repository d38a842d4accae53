#!/usr/bin/env bash
# Checks that PyTorch's own torchrun starts the trainer, and that the losses are those of --ranks.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.."
peer=$(tools/build/install_env.sh tools/build/locks/peer.lock)
tools/bazel build //trainer
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT

trainer=(bazel-bin/trainer/trainer --config=configs/tp.textproto --set='steps: 3')
"${trainer[@]}" --ranks=2 --out="$out/ours"
"$peer/bin/python" -m torch.distributed.run --nproc-per-node=2 --no-python --rdzv-backend=c10d \
  --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "${trainer[@]}" --out="$out/theirs"
diff <(cut -d, -f1-4 "$out/ours/metrics.jsonl") <(cut -d, -f1-4 "$out/theirs/metrics.jsonl")
