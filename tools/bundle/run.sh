#!/usr/bin/env bash
# Runs the GPU tests, and the benchmark beside PyTorch, in under 8 minutes. Each part has a time limit,
# and its whole output goes to a log. With no GPU the tests are skipped, and the same steps are
# rehearsed on the CPU. TESSERA_REQUIRE_GPUS=N makes fewer than N a failure.
#
#   ./run.sh [LOG_FOLDER]
set -uo pipefail

bundle=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
logs=${1:-tessera-logs}
python=${PYTHON:-python3}
export PYTHONDONTWRITEBYTECODE=1

"$bundle/bin/trainer" --help >/dev/null || exit
mkdir -p "$logs" || exit
gpus=$("$python" -c 'import torch; print(torch.cuda.device_count())') || exit
echo "PyTorch $(<"$bundle/WHEEL"), $gpus GPUs. The logs go to $logs."

failed=0

# Usage: part NAME SECONDS COMMAND...
part() {
  local log=$logs/$1.log start=$SECONDS status=0 verdict=passed
  timeout --kill-after=3 "$2" "${@:3}" >"$log" 2>&1 || status=$?
  case $status in
    0) ;;
    77) verdict=skipped ;;
    124 | 137) verdict="FAILED, out of time" ;;
    *) verdict="FAILED with status $status" ;;
  esac
  echo "$1: $verdict, in $((SECONDS - start)) s"
  if [[ $verdict == FAILED* ]]; then
    failed=1
    tail -n 25 "$log"
  fi
}

# The most that a test is written for.
most=1
while ((most < 8 && 2 * most <= gpus)); do most=$((2 * most)); done
short=--gtest_filter='-*LongSweep*:*NotFinite*Shared*'
# Resuming and the Evoformer get a few layouts each.
short+=':*Resumes*DDP*:*Resumes*HSDP*:*Resumes*TP4*:*Resumes*Axial*:*FastPath*Axial*'
short+=':*DDP*Axial*:*HSDP*Axial*:*Axial3:*Axial4'
# A communicator takes seconds to make, so several GPUs get only a few of their layouts.
few=--gtest_filter='*Conformance*:*HSDP*_TP2_SP:*FSDP*_TP1:*FSDP1x1_*_SP-*LongSweep*:*NotFinite*:*FastPath*'
bench=("$python" "$bundle/bench/bench.py" "$bundle/bin/trainer" --report=throughput --layouts=fsdp --rounds=1)
# torch.compile needs a compiler.
command -v "${CXX:-g++}" >/dev/null || bench+=(--peers=eager)

if ((gpus < ${TESSERA_REQUIRE_GPUS:-0})); then
  echo "FAILED: TESSERA_REQUIRE_GPUS is $TESSERA_REQUIRE_GPUS."
  failed=1
fi
if ((gpus > 0)); then
  part tests-1-gpu $((most == 1 ? 180 : 120)) "$bundle/bin/gpu_tests" --gpus=1 "$short"
  ((most == 1)) || part "tests-$most-gpus" 170 "$bundle/bin/gpu_tests" --gpus="$most" "$few"
  part benchmark $((most == 1 ? 270 : 160)) "${bench[@]}" --device=cuda --ranks="$most" --workloads=large
else
  part tests-1-gpu 20 "$bundle/bin/gpu_tests" --gpus=1
  part rehearsal-threads 140 "$bundle/bin/gpu_tests" --gpus=1 --rehearse "$short"
  part rehearsal-processes 60 "$bundle/bin/gpu_tests" --gpus=2 --rehearse "$few"
  # PyTorch's bfloat16 is over ten times as slow on some processors.
  part benchmark 230 "${bench[@]}" --workloads=small --dtype=float32
fi
grep '^|' "$logs/benchmark.log"
exit "$failed"
