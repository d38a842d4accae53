name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # clang-tidy looks at the recent commits.
      - name: Make room for the CUDA Toolkit
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /opt/ghc
      - uses: actions/cache@v4
        with:
          path: ~/.cache/tessera/bazel-disk
          key: bazel-${{ hashFiles('tools/build/locks/*') }}-${{ github.sha }}
          restore-keys: bazel-${{ hashFiles('tools/build/locks/*') }}-
      - run: .ci/run

  # Runs where the repository variable GPU_COUNT says how many GPUs its runner has. Pull requests are
  # kept off that machine, as they may come from anyone.
  gpu:
    if: vars.GPU_COUNT != '' && github.event_name != 'pull_request'
    runs-on: [self-hosted, linux, x64, gpu]
    timeout-minutes: 90
    env:
      TESSERA_REQUIRE_GPUS: ${{ vars.GPU_COUNT }}
    steps:
      - uses: actions/checkout@v4
      - run: tools/bazel test --config=cuda //tests/gpu:all //parallel/cuda:all
