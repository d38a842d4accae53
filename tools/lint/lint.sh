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

readonly cpp='*.cc *.cu *.h *.proto' starlark='*.bazel *.bzl *.BUILD *WORKSPACE'
# These warnings ask for rules_cc's newer files and for rules_shell, which Bazel 7 does not supply.
native=(cc-{binary,common,info,library,test,toolchain} py sh-{binary,test})
warnings=$(printf -- '-native-%s,' "${native[@]}")
readonly buildifier=(buildifier "-warnings=${warnings%,}")

case "$*" in
  --fix)
    on "$cpp" clang-format -i
    on "$starlark" "${buildifier[@]}" -lint=fix
    on '*.py' ruff format --quiet
    on '*.py' ruff check --quiet --fix
    ;;
  "")
    on "$cpp" clang-format --dry-run --Werror
    on "$starlark" "${buildifier[@]}" -mode=check -lint=warn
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
