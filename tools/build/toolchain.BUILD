# The template of @tessera_deps//toolchain: conda-forge's clang, lld, libstdc++ and sysroot.

load("@bazel_tools//tools/cpp:unix_cc_toolchain_config.bzl", "cc_toolchain_config")
load("@rules_cc//cc:defs.bzl", "cc_toolchain")
load("//:variant.bzl", "INCLUDES", "LIBTORCH_INCLUDE", "PREFIX")
load("%{tessera}//tools/build:pch.bzl", "precompiled_header")

package(default_visibility = ["//visibility:public"])

COMPILER = "tessera-clang"

BINUTILS = [
    "ar",
    "cpp",
    "dwp",
    "gcov",
    "ld",
    "llvm-cov",
    "nm",
    "objcopy",
    "objdump",
    "strip",
]

config_setting(
    name = "force_pic",
    values = {"force_pic": "true"},
)

# The precompiled header is position-independent, and clang refuses it for code that is not. That is
# how Bazel compiles with `-c opt`, unless it is given --force_pic.
ALWAYS_PIC = select({
    ":force_pic": [],
    "//conditions:default": ["-fPIC"],
})

cc_toolchain_config(
    name = "config",
    abi_libc_version = "2.28",
    abi_version = "gcc",
    compile_flags = [
        # conda's own flags would put its headers before those of a user's libtorch.
        "--no-default-config",
        "--sysroot={}/x86_64-conda-linux-gnu/sysroot".format(PREFIX),
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        "-Wno-unused-command-line-argument",
    ] + ["-isystem" + folder for folder in INCLUDES] + ALWAYS_PIC,
    compiler = COMPILER,
    cpu = "k8",
    cxx_builtin_include_directories = [
        PREFIX,
        LIBTORCH_INCLUDE,
    ],
    cxx_flags = ["-std=c++20"],
    dbg_compile_flags = ["-g"],
    host_system_name = "local",
    link_flags = ["-fuse-ld=lld"],
    link_libs = [
        "-lstdc++",
        "-lm",
        "-pthread",
    ],
    opt_compile_flags = [
        "-O2",
        "-DNDEBUG",
    ],
    target_libc = "glibc",
    target_system_name = "local",
    tool_paths = {tool: PREFIX + "/bin/x86_64-conda-linux-gnu-" + tool for tool in BINUTILS} |
                 {"gcc": PREFIX + "/bin/clang"},
    toolchain_identifier = COMPILER,
)

filegroup(name = "none")

cc_toolchain(
    name = "clang",
    all_files = ":none",
    compiler_files = ":none",
    dwp_files = ":none",
    linker_files = ":none",
    objcopy_files = ":none",
    strip_files = ":none",
    toolchain_config = ":config",
)

toolchain(
    name = "toolchain",
    toolchain = ":clang",
    toolchain_type = "@bazel_tools//tools/cpp:toolchain_type",
)

# Not torch/torch.h: clang would read most of that back for every file, which takes 3 s each time.
HEADERS = [PREFIX + "/include/" + header for header in [
    "absl/status/statusor.h",
    "absl/strings/str_cat.h",
    "absl/strings/str_format.h",
    "absl/strings/str_join.h",
    "absl/strings/str_split.h",
    "gmock/gmock.h",
    "google/protobuf/any.pb.h",
    "nlohmann/json.hpp",
]] + [LIBTORCH_INCLUDE + "/" + header for header in [
    "ATen/ATen.h",
    "torch/csrc/api/include/torch/nn/module.h",
    "torch/csrc/autograd/custom_function.h",
    "torch/csrc/distributed/c10d/Store.hpp",
]]

[precompiled_header(
    name = name,
    copts = ["-DPROTOBUF_USE_DLLS"] + copts,
    headers = HEADERS,
) for name, copts in [
    ("pch", []),
    (
        "unoptimized_pch",
        ["-O0"],
    ),
]]
