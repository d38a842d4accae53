"""External repositories: the compiler, the libraries and the linters, all from conda-forge."""

load(":libtorch.bzl", "find_libtorch")

# Target -> the folders and files of the environment's include/ that it carries.
_HEADERS = {
    "absl": ["absl"],
    "gflags": ["gflags"],
    "glog": ["glog"],
    "gtest": ["gmock", "gtest"],
    "highway": ["hwy"],
    "json": ["nlohmann"],
    "protobuf": ["google", "utf8_range.h", "utf8_validity.h"],
}

def _install(ctx, lock):
    """Installs a lock file and returns the environment's absolute path."""
    ctx.watch(lock)
    ctx.getenv("TESSERA_CACHE")
    ctx.report_progress("Installing " + lock.name)
    result = ctx.execute(["bash", "-c", '"$0" "$1" >prefix.txt', ctx.attr._installer, lock], timeout = 7200, quiet = False)
    if result.return_code:
        fail(result.stderr)
    prefix = ctx.read("prefix.txt", watch = "no").strip()

    # Installs again after the user has cleared the cache.
    ctx.watch(prefix + "/.complete")
    return prefix

def _cuda_version(ctx):
    cuda = ctx.getenv("TESSERA_CUDA") or ""
    if cuda not in ("", "12", "13"):
        fail("TESSERA_CUDA is \"{}\", but must be 12, 13 or empty.".format(cuda))
    return cuda

def _dependencies(ctx):
    cuda = _cuda_version(ctx)
    prefix = _install(ctx, ctx.attr._lock.same_package_label("locks/cuda{}.lock".format(cuda)) if cuda else ctx.attr._lock)
    libtorch = find_libtorch(ctx, prefix, cuda)
    for folder in libtorch.header_folders:
        ctx.symlink(libtorch.include + "/" + folder, "include/libtorch/" + folder)
    toolkit = prefix + "/targets/x86_64-linux/include"
    if cuda:
        ctx.symlink(toolkit, "include/cuda")
        ctx.symlink(libtorch.nccl_header, "include/nccl/nccl.h")
    for target, folders in _HEADERS.items():
        for folder in folders:
            ctx.symlink(prefix + "/include/" + folder, "include/{}/{}".format(target, folder))
    ctx.symlink(prefix + "/bin/protoc", "bin/protoc")
    absl = [
        file.basename.removeprefix("lib").removesuffix(".so")
        for file in ctx.path(prefix + "/lib").readdir()
        if file.basename.startswith("libabsl_") and file.basename.endswith(".so")
    ]
    variant = {
        "ABSL_LIBRARIES": sorted(absl),
        "CUDA": bool(cuda),
        "INCLUDES": [libtorch.include, libtorch.include + "/torch/csrc/api/include", prefix + "/include"] + ([toolkit] if cuda else []),
        "LIBTORCH_INCLUDE": libtorch.include,
        "LIBTORCH_LIB": libtorch.lib,
        "PREFIX": prefix,
        "WHEEL": libtorch.wheel,
    }
    ctx.file("variant.bzl", "".join(["{} = {}\n".format(name, repr(value)) for name, value in variant.items()]))
    values = {"%{tessera}": str(ctx.attr._lock).partition("//")[0]}
    ctx.template("BUILD.bazel", ctx.attr._libraries, values, executable = False)
    ctx.template("toolchain/BUILD.bazel", ctx.attr._toolchain, values, executable = False)

_dependencies_repository = repository_rule(
    implementation = _dependencies,
    attrs = {
        "_installer": attr.label(default = ":install_env.sh"),
        "_libraries": attr.label(default = ":libraries.BUILD"),
        "_lock": attr.label(default = ":locks/cpu.lock"),
        "_toolchain": attr.label(default = ":toolchain.BUILD"),
    },
)

def _gemmi(ctx):
    prefix = _install(ctx, ctx.attr._lock)
    for name in ("gemmi", "png.h", "pngconf.h", "pnglibconf.h", "zconf-ng.h", "zlib-ng.h", "zlib_name_mangling-ng.h"):
        ctx.symlink(prefix + "/include/" + name, "include/" + name)
    ctx.template("BUILD.bazel", ctx.attr._template, {"%{prefix}": prefix}, executable = False)

_gemmi_repository = repository_rule(
    implementation = _gemmi,
    attrs = {
        "_installer": attr.label(default = ":install_env.sh"),
        "_lock": attr.label(default = ":locks/gemmi.lock"),
        "_template": attr.label(default = ":gemmi.BUILD"),
    },
)

# Bazel 7 has the shell rules built in, and under WORKSPACE no @rules_shell to load them from.
_BUILT_IN_SHELL_RULES = """\
def sh_binary(**kwargs):
    native.sh_binary(**kwargs)

def sh_test(**kwargs):
    native.sh_test(**kwargs)
"""

_RULES_SHELL = """\
load("@rules_shell//shell:sh_binary.bzl", _sh_binary = "sh_binary")
load("@rules_shell//shell:sh_test.bzl", _sh_test = "sh_test")

sh_binary = _sh_binary
sh_test = _sh_test
"""

def _choices(ctx):
    ctx.file("shell.bzl", _BUILT_IN_SHELL_RULES if native.bazel_version.startswith("7.") else _RULES_SHELL)
    ctx.file("variant.bzl", "CUDA = {}\n".format(bool(_cuda_version(ctx))))
    ctx.file("BUILD.bazel", "".join([
        'alias(name = "{}", actual = "{}", visibility = ["//visibility:public"])\n'.format(name, given or "@tessera_deps//:" + name)
        for name, given in [("absl", ctx.attr.absl), ("libtorch", ctx.attr.libtorch)]
    ]))

_choices_repository = repository_rule(
    implementation = _choices,
    attrs = {"absl": attr.label(), "libtorch": attr.label()},
)

# buildifier: disable=unnamed-macro
def tessera_dependencies(absl = None, libtorch = None):
    """Declares what Tessera builds with. Each part is installed only when a target needs it.

    The clang of @tessera_deps is used only by those who register its toolchain. The environment
    variables TESSERA_CUDA (12 or 13) and LIBTORCH_ROOT choose its libtorch.

    Args:
      absl: The label of your own cc_library that brings Abseil, in place of ours.
      libtorch: The same for libtorch. It needs a toolchain of your own.
    """
    _choices_repository(name = "tessera_choices", absl = absl, libtorch = libtorch)
    _dependencies_repository(name = "tessera_deps")
    _gemmi_repository(name = "tessera_gemmi")

def _programs(ctx):
    prefix = _install(ctx, ctx.attr.lock)
    for name in ctx.attr.programs:
        ctx.symlink(prefix + "/bin/" + name, name)
    ctx.file("BUILD.bazel", "exports_files({})\n".format(ctx.attr.programs))

conda_programs = repository_rule(
    implementation = _programs,
    attrs = {
        "lock": attr.label(mandatory = True),
        "programs": attr.string_list(mandatory = True),
        "_installer": attr.label(default = ":install_env.sh"),
    },
)
