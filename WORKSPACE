workspace(name = "tessera")

# Bazel 7 would download these three. The stand-ins forward to the rules built into Bazel.
local_repository(
    name = "bazel_skylib",
    path = "tools/build/stand_ins/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "tools/build/stand_ins/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "tools/build/stand_ins/rules_python",
)

load("//tools/build:gpus.bzl", "count_gpus")
load("//tools/build:repositories.bzl", "lint_tools", "tessera_dependencies")

tessera_dependencies()

lint_tools(name = "tessera_lint")

count_gpus(name = "tessera_gpus")

register_toolchains("@tessera_deps//toolchain")
