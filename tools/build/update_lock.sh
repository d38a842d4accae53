#!/usr/bin/env bash
# Solves the "# Wants:" lines of a lock file again and rewrites the pins below them.
#
#   tools/build/update_lock.sh tools/build/locks/cpu.lock
#
# A "# Unsolved:" line gives a package to install without solving for its dependencies: the URL of
# a conda package, or NAME==VERSION for a wheel.
# Needs micromamba and python3 on PATH.
set -euo pipefail

lock=${1:?usage: update_lock.sh LOCK_FILE}
read -ra wants <<<"$(sed -n 's/^# Wants: //p' "$lock" | tr '\n' ' ')"
header=$(grep '^#' "$lock")
# The machine that solves need not have a driver.
CONDA_OVERRIDE_CUDA=$(sed -n 's/^# Wants:.* cuda-version=\([0-9.]*\).*/\1/p' "$lock")
export CONDA_OVERRIDE_CUDA
pins=$(micromamba create --yes --quiet --dry-run --json --prefix "$(mktemp -u)" \
  --override-channels --channel conda-forge "${wants[@]}" |
  python3 -c 'import json, sys
for p in json.load(sys.stdin)["actions"]["LINK"]: print(p["name"], p["version"], p["build"], sep="=")')
pins=$({ echo "$pins" && sed -n 's/^# Unsolved: //p' "$lock"; } | LC_ALL=C sort)
printf '%s\n%s\n' "$header" "$pins" >"$lock"
