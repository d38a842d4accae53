#!/usr/bin/env bash
# Fails if docs/config.md is not what config.proto says.
set -euo pipefail

if ! tools/config_reference | diff docs/config.md -; then
  echo "To renew it: tools/bazel run //tools:config_reference >docs/config.md"
  exit 1
fi
