"""Bazel's globals, which defs.bzl cannot read because it defines the same names."""

BUILT_IN = struct(CcInfo = CcInfo, cc_common = cc_common)
