"""sh_binary and sh_test: those built into Bazel 7, and rules_shell's in later versions.

A `load` cannot depend on Bazel's version, so repositories.bzl writes the file that chooses.
"""

load("@tessera_choices//:shell.bzl", _sh_binary = "sh_binary", _sh_test = "sh_test")

sh_binary = _sh_binary
sh_test = _sh_test
