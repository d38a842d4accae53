# shellcheck shell=bash
# Runs checks and counts them, for .ci/run and .ci/full.

passed=0
failed=0
skipped=0

check() {
  echo "== $*"
  if "$@"; then
    passed=$((passed + 1))
  else
    failed=$((failed + 1))
    echo "== FAILED: $*"
  fi
}

# Runs `bazel test`, and counts the cases in the reports of this very run.
check_tests() {
  local events report cases failures skips status=0 before=$failed
  events=$(mktemp)
  echo "== tools/bazel test $*"
  tools/bazel test --keep_going --build_event_json_file="$events" "$@" || status=$?
  while read -r report; do
    cases=$(grep -c '<testcase ' "$report")
    failures=$(awk '/<testcase /{seen=0} /<(failure|error) /{if (!seen++) n++} END{print n+0}' "$report")
    skips=$(grep -c 'result="skipped"' "$report")
    passed=$((passed + cases - failures - skips))
    failed=$((failed + failures))
    skipped=$((skipped + skips))
  done < <(grep -o '"file://[^"]*/test\.xml"' "$events" | sed 's|^"file://||; s|"$||' | sort -u)
  rm "$events"
  # A test that does not build leaves no report.
  if ((status != 0 && failed == before)); then failed=$((failed + 1)); fi
}

summarize() {
  ((skipped == 0)) || echo "$skipped skipped"
  echo "$passed passed, $failed failed"
  ((failed == 0))
}
