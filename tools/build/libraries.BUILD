# The template of @tessera_deps: one target for each library, with its headers and link flags.

load("@rules_cc//cc:defs.bzl", "cc_library")
load("%{tessera}//tools/build:prebuilt.bzl", "prebuilt_library")

package(default_visibility = ["//visibility:public"])

PREFIX = "%{prefix}"

exports_files(["bin/protoc"])

prebuilt_library(
    name = "absl",
    libraries = "%{absl}".split(" "),
    prefix = PREFIX,
)

prebuilt_library(
    name = "gflags",
    libraries = ["gflags"],
    prefix = PREFIX,
)

prebuilt_library(
    name = "glog",
    defines = [
        "GLOG_USE_GFLAGS",
        "GLOG_USE_GLOG_EXPORT",
    ],
    libraries = ["glog"],
    prefix = PREFIX,
    deps = [":gflags"],
)

prebuilt_library(
    name = "gtest",
    libraries = [
        "gmock",
        "gtest",
    ],
    prefix = PREFIX,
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
    prefix = PREFIX,
)

prebuilt_library(
    name = "json",
    libraries = [],
    prefix = PREFIX,
)

prebuilt_library(
    name = "libtorch",
    include_subfolders = ["torch/csrc/api/include"],
    libraries = [
        "torch_cpu",
        "c10",
    ],
    prefix = PREFIX,
)

prebuilt_library(
    name = "protobuf",
    defines = ["PROTOBUF_USE_DLLS"],
    libraries = ["protobuf"],
    prefix = PREFIX,
    deps = [":absl"],
)
