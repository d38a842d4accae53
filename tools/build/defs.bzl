"""The rules for Tessera's own C++ code.

They add the precompiled header to targets that list LIBTORCH in `deps`, under our toolchain only.
"""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("@tessera_deps//:variant.bzl", "CUDA")

ABSL = "@tessera_deps//:absl"
LIBTORCH = "@tessera_deps//:libtorch"

_PCH = "@tessera_deps//toolchain:pch"

def only_if(condition):
    """A `target_compatible_with` by which Bazel skips the target unless `condition` holds."""
    return [] if condition else [Label("//tools/build:never")]

CUDA_ONLY = only_if(CUDA)

def _if_pch(values):
    return select({
        "@tessera_deps//toolchain:in_use": values,
        "@tessera_deps//toolchain:in_use_without_pch": [],
        "//conditions:default": [],
    })

def tessera_library(name, deps = [], copts = [], **kwargs):
    """A cc_library.

    Args:
      name: Gives the defaults of `srcs` and `hdrs`, NAME.cc and NAME.h.
      deps: With LIBTORCH among them, the precompiled header is used.
      copts: Added to our own.
      **kwargs: Passed on.
    """
    kwargs.setdefault("srcs", [name + ".cc"])
    kwargs.setdefault("hdrs", [name + ".h"])
    copts = ["-std=c++20"] + copts
    if LIBTORCH in deps:
        copts += _if_pch(["-include-pch", "$(location {})".format(_PCH)])
        kwargs["additional_compiler_inputs"] = _if_pch([_PCH])
    cc_library(name = name, copts = copts, deps = deps, **kwargs)

def _program_code(name, srcs, deps, testonly, options):
    # In Bazel 7 only a cc_library can be given the precompiled header as an input.
    tessera_library(
        name = name + "_code",
        testonly = testonly,
        srcs = [name + ".cc"] if srcs == None else srcs,
        hdrs = [],
        deps = deps,
        alwayslink = True,
        target_compatible_with = options.get("target_compatible_with"),
        visibility = ["//visibility:private"],
    )
    return name + "_code"

def tessera_binary(name, deps, srcs = None, testonly = False, **kwargs):
    """A cc_binary. `srcs` defaults to NAME.cc."""
    code = _program_code(name, srcs, deps, testonly, kwargs)
    cc_binary(name = name, testonly = testonly, deps = [code], **kwargs)

def tessera_test(name, deps, srcs = None, size = "medium", **kwargs):
    """A GoogleTest program. `srcs` defaults to NAME.cc."""
    code = _program_code(name, srcs, deps + ["@tessera_deps//:gtest_main"], testonly = True, options = kwargs)
    cc_test(name = name, size = size, deps = [code], **kwargs)

def tessera_proto_library(name, src, **kwargs):
    """The C++ code of a .proto file.

    Args:
      name: Of the cc_library.
      src: One file, which imports only protobuf's own.
      **kwargs: Passed on to the cc_library.
    """
    stem = src.removesuffix(".proto")
    protoc = "@tessera_deps//:bin/protoc"
    root = Label(":defs.bzl").workspace_root or "."
    native.genrule(
        name = name + "_sources",
        srcs = [src],
        outs = [stem + ".pb.cc", stem + ".pb.h"],
        cmd = "$(location {0}) -I{1} --cpp_out=$(BINDIR)/{1} $<".format(protoc, root),
        tools = [protoc],
    )
    cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = ["-std=c++20", "-w"],
        deps = ["@tessera_deps//:protobuf"],
        **kwargs
    )
