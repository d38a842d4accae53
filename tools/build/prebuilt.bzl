"""Wraps a library of the conda-forge environment so that any C++ toolchain can use it."""

load("@rules_cc//cc:defs.bzl", "cc_library")
load("@tessera_deps//:variant.bzl", "LIBTORCH_LIB", "PREFIX")

def prebuilt_library(name, libraries, include_subfolders = [], linkopts = [], **kwargs):
    """A cc_library for the headers in include/NAME and shared libraries in PREFIX/lib.

    Args:
      name: The target, and its folder of headers.
      libraries: Names for -l. A program keeps only those that it uses.
      include_subfolders: More include paths, below the headers' folder.
      linkopts: Added to those for `libraries`.
      **kwargs: Passed to cc_library.
    """
    root = "include/" + name

    # Our clang has the environment on its search path. That spares every sandbox some ten thousand
    # links, and gives the precompiled header the fixed paths that it needs.
    def for_other_toolchains(values):
        return select({Label(":our_toolchain"): [], "//conditions:default": values})

    cc_library(
        name = name,
        textual_hdrs = for_other_toolchains(native.glob([root + "/**"], allow_empty = True)),
        includes = for_other_toolchains([root] + [root + "/" + sub for sub in include_subfolders]),
        linkopts = [
            "-L{}/lib".format(PREFIX),
            # A libtorch of the user's own must be found before the environment's.
            "-Wl,-rpath,{}:{}/lib".format(LIBTORCH_LIB, PREFIX),
            "-Wl,--push-state,--as-needed",
        ] + ["-l" + library for library in libraries] + ["-Wl,--pop-state"] + linkopts,
        **kwargs
    )
