#!/usr/bin/env bash
# Runs clang-tidy, which takes seconds a file, on the targets that hold new C++: what is not
# committed, not on origin/main, or in the last 10 commits. With --all, it runs on every target.
set -euo pipefail

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."
if [[ $* == --all ]]; then exec tools/bazel build --config=clang_tidy //...; fi

readonly cpp=('*.cc' '*.h' ':!examples' ':!tools/build' ':!*/cuda/*')
files=()
while read -r file; do
  [[ ! -f $file ]] || files+=("$file")
done < <(
  {
    git ls-files --others --exclude-standard -- "${cpp[@]}"
    git diff --name-only HEAD -- "${cpp[@]}"
    git log --format= --name-only origin/main..HEAD -- "${cpp[@]}" 2>/dev/null || true
    git rev-list --max-count=10 HEAD | git diff-tree --stdin --root --no-commit-id -r --name-only -- "${cpp[@]}"
  } | sort -u
)
targets=$(tools/bazel query "kind(cc_library, same_pkg_direct_rdeps(set(${files[*]})))")
# Which files these two packages have depends on the build.
xargs tools/bazel build --config=clang_tidy //kernels/cuda:launch //parallel/cuda <<<"$targets"
