# The template of @tessera_deps: one target for each library, with its headers and link flags.

load("@rules_cc//cc:defs.bzl", "cc_library")
load("%{tessera}//tools/build:prebuilt.bzl", "prebuilt_library")
load(":variant.bzl", "ABSL_LIBRARIES", "CUDA", "LIBTORCH_LIB")

package(default_visibility = ["//visibility:public"])

exports_files(["bin/protoc"])

prebuilt_library(
    name = "absl",
    libraries = ABSL_LIBRARIES,
)

prebuilt_library(
    name = "gflags",
    libraries = ["gflags"],
)

prebuilt_library(
    name = "glog",
    defines = [
        "GLOG_USE_GFLAGS",
        "GLOG_USE_GLOG_EXPORT",
    ],
    libraries = ["glog"],
    deps = [":gflags"],
)

prebuilt_library(
    name = "gtest",
    libraries = [
        "gmock",
        "gtest",
    ],
)

cc_library(
    name = "gtest_main",
    linkopts = ["-lgtest_main"],
    deps = [":gtest"],
)

prebuilt_library(
    name = "highway",
    defines = ["HWY_SHARED_DEFINE"],
    libraries = ["hwy"],
)

prebuilt_library(
    name = "json",
    libraries = [],
)

prebuilt_library(
    name = "libtorch",
    include_subfolders = ["torch/csrc/api/include"],
    libraries = [],
    # Nothing names a symbol of torch_cuda: it registers its kernels as it loads.
    linkopts = ["-Wl,--push-state,--no-as-needed"] + [
        "{}/lib{}.so".format(LIBTORCH_LIB, library)
        for library in [
            "torch_cpu",
            "c10",
        ] + ([
            "torch_cuda",
            "c10_cuda",
        ] if CUDA else [])
    ] + ["-Wl,--pop-state"],
)

# Empty in a build without CUDA.
prebuilt_library(
    name = "cuda",
    libraries = ["cudart"] if CUDA else [],
    linkopts = ["-ldl"] if CUDA else [],  # For NVTX.
    deps = [":nccl"],
)

prebuilt_library(
    name = "nccl",
    libraries = [],
)

prebuilt_library(
    name = "protobuf",
    defines = ["PROTOBUF_USE_DLLS"],
    libraries = ["protobuf"],
    deps = [":absl"],
)
