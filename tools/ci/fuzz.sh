#!/usr/bin/env bash
# Runs libFuzzer on each of our parsers, under AddressSanitizer and UBSan.
#
#   tools/ci/fuzz.sh [SECONDS_EACH [PARSER...]]
#
# It keeps the folder of a parser that fails, with the input to blame.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
readonly seconds=${1:-300}
parsers=("${@:2}")
((${#parsers[@]} > 0)) || parsers=(tokens safetensors manifest alignment structure model_config adapter host_list)

tools/bazel build --config=fuzz //tests/fuzz:fuzzer
fuzzer=$(readlink -f bazel-bin/tests/fuzz/fuzzer)

fuzz() {
  local folder
  folder=$(mktemp -d)
  cd "$folder" && mkdir corpus || return
  if TESSERA_PARSER=$1 ASAN_OPTIONS=detect_container_overflow=0 "$fuzzer" corpus -max_total_time="$seconds" \
    -max_len=4096 -timeout=20 -use_value_profile=1 2>log; then
    echo "$1: $(tail -n 1 log)"
    rm -r "$folder"
  else
    echo "$1 failed. See $folder." "$(tail -n 40 log)"
    return 1
  fi
}
export -f fuzz
export fuzzer seconds
printf '%s\n' "${parsers[@]}" | xargs -P "$(nproc)" -I {} bash -c 'fuzz {}'
