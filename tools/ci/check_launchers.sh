#!/usr/bin/env bash
# Checks that torchrun, mpirun and our flags for several hosts all give the losses of --ranks.
#
# The two hosts are network namespaces, which takes iproute2 and the right to make a user namespace.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
trainer=(bazel-bin/trainer/trainer --config=configs/tp.textproto
  --set='steps: 8 parallelism { data { name: HSDP } timeout_seconds: 60 }')

# In a new namespace, which becomes the first host.
if [[ ${1:-} == --on-two-hosts ]]; then
  unshare --net sleep 300 &
  holder=$!
  trap 'kill "$holder"' EXIT
  while [[ $(readlink "/proc/$holder/ns/net") == "$(readlink /proc/self/ns/net)" ]]; do sleep 0.1; done
  second=(nsenter --target "$holder" --net)
  ip link add first type veth peer name second netns "$holder"
  ip -batch - <<<$'address add 10.0.0.1/24 dev first\nlink set first up\nlink set lo up'
  "${second[@]}" ip -batch - <<<$'address add 10.0.0.2/24 dev second\nlink set second up\nlink set lo up'
  trainer+=(--ranks=2 --hosts=2 --rendezvous=10.0.0.1:29500 --out="$2")
  "${second[@]}" "${trainer[@]}" --host_index=1 &
  other=$!
  "${trainer[@]}" --host_index=0
  wait "$other"
  exit
fi

peer=$(tools/build/install_env.sh tools/build/locks/peer.lock)
mpi=$(tools/build/install_env.sh tools/build/locks/mpi.lock)
tools/bazel build //trainer
out=$(mktemp -d)
trap 'rm -r "$out"' EXIT

"${trainer[@]}" --ranks=4 --out="$out/ours"
"$peer/bin/python" -m torch.distributed.run --nproc-per-node=4 --no-python --rdzv-backend=c10d \
  --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 "${trainer[@]}" --out="$out/torchrun"
# In the first attempt, a rank is killed once there is a checkpoint.
# shellcheck disable=SC2016
"$peer/bin/python" -m torch.distributed.run --nproc-per-node=4 --no-python --rdzv-backend=c10d \
  --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1 --max-restarts=1 bash -c '
    if ((RANK == 3 && TORCHELASTIC_RESTART_COUNT == 0)); then
      rank=$BASHPID
      (until [[ -d $0/checkpoints/1 ]]; do sleep 0.01; done; kill -KILL "$rank") &
    fi
    exec "$@"' "$out/restarted" "${trainer[@]}" --out="$out/restarted" \
  --set='checkpoint { every_steps: 1 } parallelism { fsdp { sharded_ckpt_prefix_dir: "{batch}" } }' |
  grep 'resumed from'
# Two agents count their restarts differently. The second one's last rank is killed, or stops for good.
for signal in KILL STOP; do
  port=$("$peer/bin/python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  # shellcheck disable=SC2016
  agent=("$peer/bin/python" -m torch.distributed.run --nnodes=2 --nproc-per-node=2 --no-python --rdzv-backend=c10d
    --rdzv-endpoint="127.0.0.1:$port" --rdzv-conf=last_call_timeout=1 --local-addr=127.0.0.1 --max-restarts=3 bash -c '
      if ((RANK == 3)) && mkdir "$0.struck" 2>/dev/null; then
        worker=$BASHPID
        (until [[ -d $0/checkpoints/1 ]]; do sleep 0.01; done; pkill "-${0##*/}" --parent "$worker" --exact trainer) &
      fi
      exec "$@"' "$out/$signal" "${trainer[@]}" --out="$out/$signal"
    --set='checkpoint { every_steps: 1 } parallelism { timeout_seconds: 15 fsdp { sharded_ckpt_prefix_dir: "{batch}" } }')
  "${agent[@]}" >"$out/$signal.first" &
  first=$!
  "${agent[@]}" >"$out/$signal.second"
  wait "$first"
  cat "$out/$signal".{first,second} | grep 'resumed from'
done
"$mpi/bin/mpirun" --allow-run-as-root --map-by :OVERSUBSCRIBE --bind-to none -n 4 "${trainer[@]}" --out="$out/mpirun"
unshare --map-root-user --net tools/ci/check_launchers.sh --on-two-hosts "$out/hosts"
grep '2 replicas x 1 shard.*shared memory and Gloo\|DDP 2.*shared memory and Gloo' "$out/hosts/rank-0.log"

# With two hosts there are two replicas, whose sums round otherwise.
for launcher in torchrun restarted KILL STOP mpirun hosts; do
  paste -d, <(cut -d, -f2 "$out/ours/metrics.jsonl") <(cut -d, -f2 "$out/$launcher/metrics.jsonl") |
    awk -F '[:,]' '($2 - $4) ^ 2 > 1e-10 {bad = 1} {print} END {exit bad || NR != 8}'
done
