"""Compiles CUDA kernels with the pinned nvcc."""

load("@tessera_deps//:variant.bzl", "LIBTORCH_INCLUDE", "PREFIX")
load(":defs.bzl", "CUDA_ONLY")

def cuda_object(name, src, hdrs, flags = []):
    """An object file for a cc_library's `srcs`, with code for each major architecture from sm_80 on.

    Args:
      name: The target.
      src: A .cu file.
      hdrs: All that it includes of ours.
      flags: For nvcc.
    """
    command = [
        # nvcc names its temporary files by its process id, which two sandboxes may share.
        "export TMPDIR=$$(mktemp -d) && trap 'rm -r \"$$TMPDIR\"' EXIT &&",
        PREFIX + "/bin/nvcc",
        "--compiler-bindir={}/bin/x86_64-conda-linux-gnu-g++".format(PREFIX),
        "--std=c++20 --optimize=2 --compiler-options=-fPIC",
        " ".join(["--generate-code=arch=compute_{0},code=sm_{0}".format(arch) for arch in (80, 90, 100)]),
        # The driver compiles the second for later cards.
        "'--generate-code=arch=compute_120,code=[sm_120,compute_120]'",
        "--expt-relaxed-constexpr --Werror=all-warnings",
        "--include-path=" + (Label(":nvcc.bzl").workspace_root or "."),
        "--system-include=" + LIBTORCH_INCLUDE,
    ] + flags + ["--compile $(location {}) --output-file $@".format(src)]
    native.genrule(
        name = name,
        srcs = [src] + hdrs,
        outs = [name + ".pic.o"],
        cmd = " ".join(command),
        target_compatible_with = CUDA_ONLY,
    )
