"""Precompiles headers with the flags that the C++ rules use."""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@rules_cc//cc:defs.bzl", "cc_common")

def _precompiled_header(ctx):
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    flags = cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = ACTION_NAMES.cpp_compile,
        variables = cc_common.create_compile_variables(
            feature_configuration = features,
            cc_toolchain = toolchain,
            use_pic = True,
            user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + ctx.attr.copts,
        ),
    )
    out = ctx.actions.declare_file(ctx.label.name + ".pch")
    args = ctx.actions.args()
    args.add_all(flags)

    # Without timestamps, a cached result stays valid when the environment is installed again.
    args.add_all(["-Xclang", "-fno-pch-timestamp", "-fpch-instantiate-templates"])
    args.add_all(ctx.attr.headers[:-1], before_each = "-include")
    args.add_all(["-c", "-xc++-header", ctx.attr.headers[-1], "-w", "-o", out])
    ctx.actions.run(
        executable = toolchain.compiler_executable,
        arguments = [args],
        outputs = [out],
        mnemonic = "PrecompileHeader",
    )
    return DefaultInfo(files = depset([out]))

precompiled_header = rule(
    implementation = _precompiled_header,
    attrs = {
        "copts": attr.string_list(),
        "headers": attr.string_list(
            doc = "Absolute paths: the result records them, so they must outlive the sandbox.",
        ),
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
