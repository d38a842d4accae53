#!/usr/bin/env bash
# Checks this machine's GPUs and then races PyTorch on one, in under 12 minutes. Each part has a time
# limit, and its whole output goes to a log. With no GPU the tests are rehearsed on the CPU.
# TESSERA_REQUIRE_GPUS=N makes fewer than N a failure.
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
  echo "$1: $verdict, in $((SECONDS - start)) s" | tee -a "$logs/verdicts"
  [[ $verdict != FAILED* ]] || tail -n 25 "$log"
}

: >"$logs/verdicts"
if ((gpus < ${TESSERA_REQUIRE_GPUS:-0})); then
  echo "FAILED: TESSERA_REQUIRE_GPUS is $TESSERA_REQUIRE_GPUS." | tee -a "$logs/verdicts"
fi

tests=$bundle/bin/gpu_tests
# Each filter picks a few layouts. A communicator takes seconds to make.
alone=--gtest_filter='GpuOps.*:*Lone*:*Conformance*SharedGloo*:*SharedGloo_FSDP1x2_TP2_SP-*LongSweep*'
several=--gtest_filter='Gpu/*:*Conformance*:*Float64/*FSDP1x2_TP1:*Float64/*FSDP1x2_TP2_SP:*Float64/*HSDP*_TP2_SP'

check_correctness() {
  part tests-1-rank 150 "$tests" --gpus=1 "$alone" &
  # The most that a test is written for.
  local most=1
  while ((most < 8 && 2 * most <= gpus)); do most=$((2 * most)); done
  part tests-2-ranks 150 "$tests" --gpus=$((most > 1 ? 2 : 1)) --ranks=2 "$several" &
  part tests-4-ranks 150 "$tests" --gpus="$most" --ranks=$((most > 4 ? most : 4)) "$several" &
  wait
  part check 30 "$bundle/bin/trainer" check --ranks="$gpus"
}

if ((gpus > 0)); then
  race=("$python" "$bundle/bench/gpu/race.py" "$bundle/bin/trainer")
  # torch.compile and the profiler need a compiler.
  if command -v g++ >/dev/null; then peer=compiled; else peer=eager; fi
  # The peers compile during the tests. The race starts when those close its input.
  exec 3>&1
  check_correctness 4>&1 >&3 | part race 500 "${race[@]}" --peer=$peer --wait
  grep '^|' "$logs/race.log"
  [[ $peer == eager ]] || part profile 140 "${race[@]}" --peer=none --profile
  part probes 35 "$python" "$bundle/bench/gpu/probes.py"
else
  part tests-1-rank 20 "$tests" --gpus=1
  part rehearsal-threads 200 "$tests" --gpus=1 --rehearse "$alone"
  part rehearsal-processes 100 "$tests" --gpus=2 --rehearse "$several"
  part check 100 "$bundle/bin/trainer" check --ranks=2
fi
! grep --quiet FAILED "$logs/verdicts"
