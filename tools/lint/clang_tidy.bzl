"""Runs clang-tidy on C++ targets, with the flags that compile them. Bazel caches the clean files."""

load("@bazel_tools//tools/build_defs/cc:action_names.bzl", "ACTION_NAMES")
load("@bazel_tools//tools/cpp:toolchain_utils.bzl", "find_cpp_toolchain", "use_cpp_toolchain")
load("@rules_cc//cc:defs.bzl", "CcInfo", "cc_common")

def _compile_flags(target, ctx):
    toolchain = find_cpp_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    headers = target[CcInfo].compilation_context
    own = [
        ctx.expand_location(flag, ctx.rule.attr.additional_compiler_inputs)
        for flag in ctx.rule.attr.copts
    ]

    # clang-tidy is installed apart from the compiler, and must be told where that finds its headers.
    folder = toolchain.compiler_executable.rpartition("/")[0]
    own += [
        "-ccc-install-dir",
        folder,
        "-resource-dir={}/../lib/clang/22".format(folder),
    ]
    return cc_common.get_memory_inefficient_command_line(
        feature_configuration = features,
        action_name = ACTION_NAMES.cpp_compile,
        variables = cc_common.create_compile_variables(
            feature_configuration = features,
            cc_toolchain = toolchain,
            use_pic = True,
            user_compile_flags = ctx.fragments.cpp.copts + ctx.fragments.cpp.cxxopts + own,
            include_directories = headers.includes,
            quote_include_directories = headers.quote_includes,
            system_include_directories = depset(transitive = [headers.system_includes, headers.external_includes]),
            preprocessor_defines = depset(ctx.rule.attr.local_defines, transitive = [headers.defines]),
        ),
    )

def _clang_tidy(target, ctx):
    if ctx.rule.kind != "cc_library":
        return []
    flags = _compile_flags(target, ctx)
    inputs = depset(
        ctx.rule.files.additional_compiler_inputs + ctx.files._configs,
        transitive = [target[CcInfo].compilation_context.headers],
    )
    stamps = []
    for source in ctx.rule.files.srcs:
        if source.extension != "cc" or not (source.is_source or source.basename.endswith(".unity.cc")):
            continue
        stamp = ctx.actions.declare_file("{}.{}.tidy".format(ctx.label.name, source.basename))
        ctx.actions.run_shell(
            command = '"${@:2}" >"$1" 2>&1 || { cat "$1"; exit 1; }',
            arguments = [stamp.path, ctx.file._clang_tidy.path, "--quiet", source.path, "--"] + flags,
            inputs = depset([source, ctx.file._clang_tidy], transitive = [inputs]),
            outputs = [stamp],
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.short_path,
        )
        stamps.append(stamp)
    return [OutputGroupInfo(clang_tidy = depset(stamps))]

clang_tidy = aspect(
    implementation = _clang_tidy,
    attrs = {
        "_cc_toolchain": attr.label(default = "@bazel_tools//tools/cpp:current_cc_toolchain"),
        "_clang_tidy": attr.label(default = "@tessera_lint//:clang-tidy", allow_single_file = True),
        "_configs": attr.label_list(
            default = ["//:.clang-tidy", "//tests/support/fake_gpu:.clang-tidy"],
            allow_files = True,
        ),
    },
    fragments = ["cpp"],
    toolchains = use_cpp_toolchain(),
)
