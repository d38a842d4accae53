"""Compiles a config message with the protobuf that the trainer links. Other repos may load it."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def tessera_proto_library(name, src, **kwargs):
    """The C++ code of a .proto file.

    Args:
      name: Of the cc_library.
      src: One file, which imports only protobuf's own.
      **kwargs: Passed on to the cc_library.
    """
    stem = src.removesuffix(".proto")
    protoc = Label("@tessera_deps//:bin/protoc")
    root = native.package_relative_label(src).workspace_root or "."
    native.genrule(
        name = name + "_sources",
        srcs = [src],
        outs = [stem + ".pb.cc", stem + ".pb.h"],
        cmd = "$(location {0}) -I{1} --cpp_out=$(BINDIR)/{1} $<".format(protoc, root),
        tools = [protoc],
        visibility = ["//visibility:private"],
    )
    cc_library(
        name = name,
        srcs = [stem + ".pb.cc"],
        hdrs = [stem + ".pb.h"],
        copts = ["-std=c++20", "-w"],
        deps = [Label("@tessera_deps//:protobuf")],
        **kwargs
    )
