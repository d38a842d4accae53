# For tools/ci/check_examples: an Abseil and a libtorch as another repo might declare them.

load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

cc_library(
    name = "absl",
    includes = ["include"],
    linkopts = ["-Wl,-rpath,%{prefix}/lib"] + ["%{prefix}/" + library for library in glob(
        ["lib/libabsl_*.so"],
        exclude = ["lib/libabsl_*flags*"],
    )],
    textual_hdrs = glob(["include/absl/**"]),
)

cc_library(
    name = "libtorch",
    includes = [
        "include",
        "include/torch/csrc/api/include",
    ],
    linkopts = [
        "-Wl,-rpath,%{prefix}/lib",
        "%{prefix}/lib/libtorch_cpu.so",
        "%{prefix}/lib/libc10.so",
    ],
    textual_hdrs = glob(["include/{}/**".format(folder) for folder in ("ATen", "c10", "caffe2", "fmt", "torch")]),
)
