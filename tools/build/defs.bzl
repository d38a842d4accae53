"""The rules for Tessera's own C++ code.

Under our toolchain they add a precompiled header to tests, and to targets with LIBTORCH in `deps`.
"""

load("@rules_cc//cc:defs.bzl", "cc_binary", "cc_library", "cc_test")
load("@tessera_choices//:variant.bzl", "CUDA")

ABSL = "@tessera_choices//:absl"
LIBTORCH = "@tessera_choices//:libtorch"

def only_if(condition):
    """A `target_compatible_with` by which Bazel skips the target unless `condition` holds."""
    return [] if condition else [Label("//tools/build:never")]

CUDA_ONLY = only_if(CUDA)

def _if_pch(values):
    return select({
        "//conditions:default": [],
        "//tools/build:our_toolchain": values,
        "//tools/build:our_toolchain_without_pch": [],
    })

def _compile_as_one(name, kwargs):
    """Has a library's sources compiled as one file that includes them all, a unity build."""
    sources = [source for source in kwargs["srcs"] if source.endswith(".cc")]
    if len(sources) < 2:
        return
    lines = ['#include "{}/{}"  // NOLINT'.format(native.package_name(), source) for source in sources]
    native.genrule(
        name = name + "_unity",
        outs = [name + ".unity.cc"],
        cmd = "printf '%s\\n' '{}' >$@".format("' '".join(lines)),
        visibility = ["//visibility:private"],
    )
    others = [source for source in kwargs["srcs"] if source not in sources]
    kwargs["srcs"] = others + select({
        "//conditions:default": [name + ".unity.cc"],
        "//tools/build:our_toolchain_without_pch": sources,
    })
    kwargs["textual_hdrs"] = kwargs.get("textual_hdrs", []) + sources

def tessera_library(name, deps = [], copts = [], optimize = True, unity = True, **kwargs):
    """A cc_library.

    Args:
      name: Gives the defaults of `srcs` and `hdrs`, NAME.cc and NAME.h.
      deps: With LIBTORCH among them, the precompiled header is used.
      copts: Added to our own.
      optimize: Test cases compile in half the time without.
      unity: Compiles the sources as one file, which instantiates libtorch's templates once. Their
        private names must then differ.
      **kwargs: Passed on.
    """
    kwargs.setdefault("srcs", [name + ".cc"])
    kwargs.setdefault("hdrs", [name + ".h"])
    if unity:
        _compile_as_one(name, kwargs)
    copts = ["-std=c++20"] + ([] if optimize else ["-O0"]) + copts
    if LIBTORCH in deps or not optimize:
        pch = "@tessera_deps//toolchain:" + ("pch" if optimize else "unoptimized_pch")
        copts += _if_pch(["-include-pch", "$(location {})".format(pch)])
        kwargs["additional_compiler_inputs"] = _if_pch([pch])

    # Before glibc 2.34 threads are a library of their own, which not every toolchain links.
    cc_library(name = name, copts = copts, linkopts = ["-pthread"], deps = deps, **kwargs)

def _program_code(name, srcs, deps, options, **kwargs):
    # In Bazel 7 only a cc_library can be given the precompiled header as an input.
    tessera_library(
        name = name + "_code",
        srcs = [name + ".cc"] if srcs == None else srcs,
        hdrs = [],
        deps = deps,
        alwayslink = True,
        unity = False,
        target_compatible_with = options.get("target_compatible_with"),
        visibility = ["//visibility:private"],
        **kwargs
    )
    return name + "_code"

def tessera_binary(name, deps, srcs = None, testonly = False, **kwargs):
    """A cc_binary. `srcs` defaults to NAME.cc."""
    code = _program_code(name, srcs, deps, kwargs, testonly = testonly)
    cc_binary(name = name, testonly = testonly, deps = [code], **kwargs)

def tessera_test(name, deps, srcs = None, size = "medium", **kwargs):
    """A GoogleTest program. `srcs` defaults to NAME.cc."""
    code = _program_code(name, srcs, deps + ["@tessera_deps//:gtest_main"], kwargs, testonly = True, optimize = False)
    cc_test(name = name, size = size, deps = [code], **kwargs)
