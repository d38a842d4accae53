#!/usr/bin/env bash
# Runs the formatters and linters that need no build on every file that git tracks or could, and
# installs them first if need be. With --fix they repair what they can.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
PATH=$(tools/build/install_env.sh tools/build/locks/lint.lock)/bin:$PATH

status=0

# Usage: on 'PATTERN...' COMMAND...
on() {
  local patterns file files=()
  read -ra patterns <<<"$1"
  while IFS= read -rd '' file; do
    [[ ! -f $file ]] || files+=("$file")
  done < <(git ls-files -z --cached --others --exclude-standard -- "${patterns[@]}")
  "${@:2}" "${files[@]}" || status=1
}

# Where buildifier asks for a load, use @rules_cc//cc:defs.bzl or //tools/build:shell.bzl. Under
# WORKSPACE, Bazel 7 does not have the files that it suggests.
readonly cpp='*.cc *.cu *.h *.proto' starlark='*.bazel *.bzl *.BUILD *WORKSPACE'

case "$*" in
  --fix)
    on "$cpp" clang-format -i
    on "$starlark" buildifier -lint=fix
    on '*.py' ruff format --quiet
    on '*.py' ruff check --quiet --fix
    ;;
  "")
    on "$cpp" clang-format --dry-run --Werror
    on "$starlark" buildifier -mode=check -lint=warn
    on '*.py' ruff format --quiet --check
    on '*.py' ruff check --quiet
    ;;
  *)
    echo "usage: lint.sh [--fix]" >&2
    exit 2
    ;;
esac
on '*.sh *.sbatch .ci/* tools/bazel tools/ci/check_examples' shellcheck --external-sources
on '.github/workflows/*' actionlint
on '*.md' tools/lint/links.sh
on '*.py :!tests/' mypy --no-error-summary
exit "$status"
