"""External repositories: the compiler, the libraries and the linters, all from conda-forge."""

# Target -> the folders of the environment's include/ that it carries.
_HEADERS = {
    "absl": ["absl"],
    "gflags": ["gflags"],
    "glog": ["glog"],
    "gtest": ["gmock", "gtest"],
    "highway": ["hwy"],
    "json": ["nlohmann"],
    "libtorch": ["ATen", "c10", "caffe2", "fmt", "torch"],
    "protobuf": ["google"],
}

def _install(ctx):
    """Installs the rule's lock file and returns the environment's absolute path."""
    ctx.watch(ctx.attr._lock)
    ctx.getenv("TESSERA_CACHE")
    ctx.report_progress("Installing " + ctx.attr._lock.name)
    result = ctx.execute(["bash", "-c", '"$0" "$1" >prefix.txt', ctx.attr._installer, ctx.attr._lock], timeout = 7200, quiet = False)
    if result.return_code:
        fail(result.stderr)
    prefix = ctx.read("prefix.txt", watch = "no").strip()

    # Installs again after the user has cleared the cache.
    ctx.watch(prefix + "/.complete")
    return prefix

def _dependencies(ctx):
    prefix = _install(ctx)
    for target, folders in _HEADERS.items():
        for folder in folders:
            ctx.symlink(prefix + "/include/" + folder, "include/{}/{}".format(target, folder))
    ctx.symlink(prefix + "/bin/protoc", "bin/protoc")
    absl = [
        file.basename.removeprefix("lib").removesuffix(".so")
        for file in ctx.path(prefix + "/lib").readdir()
        if file.basename.startswith("libabsl_") and file.basename.endswith(".so")
    ]
    values = {
        "%{absl}": " ".join(sorted(absl)),
        "%{prefix}": prefix,
        "%{tessera}": str(ctx.attr._lock).partition("//")[0],
    }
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

# buildifier: disable=unnamed-macro
def tessera_dependencies():
    """Declares @tessera_deps. Its clang is used only by those who register its toolchain."""
    _dependencies_repository(name = "tessera_deps")

def _lint_tools(ctx):
    ctx.symlink(_install(ctx) + "/bin/clang-tidy", "clang-tidy")
    ctx.file("BUILD.bazel", 'exports_files(["clang-tidy"])\n')

lint_tools = repository_rule(
    implementation = _lint_tools,
    attrs = {
        "_installer": attr.label(default = ":install_env.sh"),
        "_lock": attr.label(default = ":locks/lint.lock"),
    },
)
