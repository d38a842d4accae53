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
load("//tools/build:repositories.bzl", "conda_programs", "tessera_dependencies")

tessera_dependencies()

conda_programs(
    name = "tessera_lint",
    lock = "//tools/build:locks/lint.lock",
    programs = ["clang-tidy"],
)

conda_programs(
    name = "tessera_utilities",
    lock = "//tools/build:locks/utilities.lock",
    programs = [
        "jq",
        "patchelf",
        "pigz",
    ],
)

count_gpus(name = "tessera_gpus")

register_toolchains("@tessera_deps//toolchain")
