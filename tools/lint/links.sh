#!/usr/bin/env bash
# Fails if one of these Markdown files links to a file that is not there.
set -uo pipefail

readonly fence='```'
status=0
for page in "$@"; do
  while read -r target; do
    if [[ ! -e $(dirname "$page")/$target ]]; then
      echo "$page links to $target, which does not exist." >&2
      status=1
    fi
  done < <(sed "/^$fence/,/^$fence/d" "$page" | grep -oP '\]\((?!https?:)\K[^)#]+')
done
exit "$status"
