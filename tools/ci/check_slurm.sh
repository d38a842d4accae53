#!/usr/bin/env bash
# Runs the trainer under a real Slurm of two nodes: with srun, and with configs/train.sbatch through
# a time limit. The cluster lives in namespaces of its own, and so ends with this script. It needs
# root, as Slurm sets the groups of its processes, which a user namespace forbids. It also needs
# Debian's slurmctld, slurmd and slurm-client, or the like: conda-forge's cannot load their plugins.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
if [[ ${1:-} != --inside ]]; then
  tools/bazel build //trainer
  scratch=$(mktemp -d)
  trap 'rm -r "$scratch"' EXIT
  timeout 900 unshare --net --uts --pid --fork --kill-child --mount-proc \
    tools/ci/check_slurm.sh --inside "$scratch"
  exit
fi

readonly repo=$PWD
cd "$2"
trap 'tail -n 20 ./*.log ./*.out' ERR
ip link set lo up
ip address add 10.0.0.1/32 dev lo # Slurm resolves no address on a host that has only the loopback.
hostname localhost

export SLURM_CONF=$PWD/slurm.conf
cat >"$SLURM_CONF" <<END
ClusterName=check
SlurmctldHost=localhost(127.0.0.1)
AuthType=auth/none
CredType=cred/none
MpiDefault=none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SlurmdParameters=config_overrides
StateSaveLocation=$PWD
SlurmdSpoolDir=$PWD/%n
SlurmctldPidFile=$PWD/controller.pid
SlurmdPidFile=$PWD/%n.pid
NodeName=node[1-2] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7002] CPUs=2
PartitionName=all Nodes=ALL Default=YES
END
slurmctld -D >controller.log 2>&1 &
for node in node1 node2; do slurmd -D -N "$node" >"$node.log" 2>&1 & done
for _ in {1..30}; do [[ $(sinfo --noheader --states=idle --format=%D) == 2 ]] || sleep 1; done
sinfo --noheader --states=idle --format=%D | grep --line-regexp 2

trainer=("$repo/bazel-bin/trainer/trainer" --config="$repo/configs/tp.textproto")
losses() { cut -d, -f2 "$1/metrics.jsonl"; }

"${trainer[@]}" --set='steps: 3' --ranks=2 --out=ours
srun --nodes=1 --ntasks=2 "${trainer[@]}" --set='steps: 3' --out=one
diff <(losses ours) <(losses one)
# From an interactive shell, srun starts one job, and the trainer alone is no rank of the shell's step.
printf '%q ' "${trainer[@]}" --set='steps: 3' >typed.txt
script --quiet --return --command "srun --nodes=1 --ntasks=2 --pty bash -c '((SLURM_PROCID == 0)) || exit 0
  eval srun --overlap --ntasks=2 \$(<typed.txt) --out=shell && eval \$(<typed.txt) --ranks=2 --out=typed'" /dev/null </dev/null
diff <(losses ours) <(losses shell)
grep 'Layout: *2 ranks' shell/rank-0.log
diff <(losses ours) <(losses typed)
# These nodes' names are in no resolver.
export MASTER_ADDR=127.0.0.1
srun --nodes=2 --ntasks=2 "${trainer[@]}" --set='steps: 3' --out=two
diff <(losses ours) <(losses two)

# The limit is the shortest that leaves time to train before the signal.
sed '/--gpus-per-node/d' "$repo/configs/train.sbatch" >train.sbatch
job=$(sbatch --parsable --ntasks-per-node=1 --cpus-per-task=2 --time=3 train.sbatch "${trainer[@]}" --set='steps: 100000' --out=long)
until grep --quiet 'resumed from' "slurm-$job.out"; do
  # Slurm would hold a requeued job for two minutes.
  if [[ $(squeue --noheader --jobs="$job" --format=%r) == BeginTime ]]; then scontrol update "job=$job" StartTime=now; fi
  sleep 2
done 2>/dev/null
grep 'Stopped by a signal' "slurm-$job.out"
scancel "$job"
