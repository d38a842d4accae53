# The template of @tessera_gemmi. Only the trainer needs it, so it is apart from @tessera_deps.

load("@rules_cc//cc:defs.bzl", "cc_library")

package(default_visibility = ["//visibility:public"])

[cc_library(
    name = name,
    defines = ["WITH_GZFILEOP"],
    includes = ["include"],
    linkopts = [
        "%{prefix}/lib/" + library,
        "-Wl,-rpath,%{prefix}/lib",
    ],
    textual_hdrs = glob([headers]),
) for name, library, headers in [
    ("gemmi", "libgemmi_cpp.so", "include/gemmi/**"),
    ("png", "libpng16.so", "include/png*.h"),
    ("zlib", "libz-ng.so", "include/z*.h"),
]]
