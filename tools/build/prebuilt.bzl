"""Wraps a library of the conda-forge environment so that any C++ toolchain can use it."""

load("@rules_cc//cc:defs.bzl", "cc_library")

def prebuilt_library(name, prefix, libraries, include_subfolders = [], **kwargs):
    """A cc_library for the headers in include/NAME and shared libraries in PREFIX/lib.

    Args:
      name: The target, and its folder of headers.
      prefix: The environment's absolute path.
      libraries: Names for -l. A program keeps only those that it uses.
      include_subfolders: More include paths, below the headers' folder.
      **kwargs: Passed to cc_library.
    """
    root = "include/" + name

    # Our clang has the environment on its search path. That spares every sandbox some ten thousand
    # links, and gives the precompiled header the fixed paths that it needs.
    def for_other_toolchains(values):
        return select({"//toolchain:in_use": [], "//conditions:default": values})

    cc_library(
        name = name,
        textual_hdrs = for_other_toolchains(native.glob([root + "/**"])),
        includes = for_other_toolchains([root] + [root + "/" + sub for sub in include_subfolders]),
        linkopts = [
            "-L{}/lib".format(prefix),
            "-Wl,-rpath,{}/lib".format(prefix),
            "-Wl,--push-state,--as-needed",
        ] + ["-l" + library for library in libraries] + ["-Wl,--pop-state"],
        **kwargs
    )
