# shellcheck shell=bash
# Finds the real data, runs checks and counts them, for .ci/run and .ci/full.

if [[ -z ${TESSERA_TEST_DATA:-} && -d ../shared/data ]]; then
  TESSERA_TEST_DATA=$(readlink -f ../shared/data)
  export TESSERA_TEST_DATA
fi

passed=0
failed=0
skipped=0
failed_commands=()

# fail COUNT COMMAND... notes a command that failed, and adds COUNT to the failures.
fail() {
  failed=$((failed + $1))
  failed_commands+=("${*:2}")
}

check() {
  echo "== $*"
  if "$@"; then passed=$((passed + 1)); else fail 1 "$@"; fi
}

# Counts the cases in a JUnit report.
count_cases() {
  local cases failures skips
  read -r cases failures skips < <(awk 'BEGIN {RS = "<testcase "}
    NR > 1 {n++; if (/<(failure|error) /) f++; else if (/result="skipped"|<skipped/) s++}
    END {print n + 0, f + 0, s + 0}' "$1")
  passed=$((passed + cases - failures - skips))
  failed=$((failed + failures))
  skipped=$((skipped + skips))
}

# Runs `bazel test`, and counts the cases in the reports of this very run.
check_tests() {
  local events report status=0 before=$failed
  events=$(mktemp)
  echo "== tools/bazel test $*"
  tools/bazel test --keep_going --build_event_json_file="$events" "$@" || status=$?
  while read -r report; do
    count_cases "$report"
  done < <(grep -o '"file://[^"]*/test\.xml"' "$events" | sed 's|^"file://||; s|"$||' | sort -u)
  rm "$events"
  # A test that does not build leaves no report.
  ((status == 0)) || fail $((failed == before)) tools/bazel test "$@"
}

# Runs a target that hands its arguments to pytest, and counts its cases.
check_pytest() {
  local report status=0 before=$failed
  report=$(mktemp)
  echo "== tools/bazel run $*"
  tools/bazel run "$1" -- --junitxml="$report" "${@:2}" || status=$?
  count_cases "$report"
  rm "$report"
  ((status == 0)) || fail $((failed == before)) tools/bazel run "$1" -- "${@:2}"
}

summarize() {
  ((${#failed_commands[@]} == 0)) || printf 'FAILED: %s\n' "${failed_commands[@]}"
  ((skipped == 0)) || echo "$skipped skipped"
  echo "$passed passed, $failed failed"
  ((failed == 0))
}
