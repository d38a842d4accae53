"""Bazel's globals, which defs.bzl cannot read because it defines the same names."""

# buildifier: disable=native-cc-common
# buildifier: disable=native-cc-info
BUILT_IN = struct(CcInfo = CcInfo, cc_common = cc_common)
