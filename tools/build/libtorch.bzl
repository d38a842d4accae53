"""Finds libtorch: the environment's, or the user's own at LIBTORCH_ROOT."""

# A wheel or zip carries other headers too, such as protobuf's, which must not shadow ours.
_HEADER_FOLDERS = ["ATen", "c10", "caffe2", "fmt", "torch"]

def _value_after(text, marker):
    return text.partition(marker)[2].partition("\n")[0].strip(" '\"")

def _check(ctx, root, cuda):
    """Fails unless `root` will do, and returns its version."""
    header = ctx.path(root + "/include/torch/headeronly/version.h")
    if not ctx.path(root + "/lib/libtorch_cpu.so").exists:
        fail("LIBTORCH_ROOT is {}, which has no lib/libtorch_cpu.so. Give the absolute path of an unpacked libtorch zip, or of a wheel's torch folder.".format(root))
    text = ctx.read(header, watch = "yes") if header.exists else ""
    version = [int(_value_after(text, "#define TORCH_VERSION_" + part) or 0) for part in ("MAJOR", "MINOR", "PATCH")]
    if version < [2, 10]:
        fail("The libtorch at {} is older than 2.10.".format(root))
    has_cuda = ctx.path(root + "/lib/libtorch_cuda.so").exists
    if cuda and (not has_cuda or ctx.execute(["grep", "-q", "libcudart[-0-9a-f]*.so." + cuda, root + "/lib/libc10_cuda.so"]).return_code):
        fail("The libtorch at {} is not for CUDA {}. Use --config=cuda for 13, --config=cuda12 for 12, and neither for the CPU.".format(root, cuda))
    return ".".join([str(part) for part in version])

def _nccl_header(ctx, root, prefix):
    given = ctx.getenv("NCCL_INCLUDE")
    for folder in [given] if given else [root + "/include", root + "/../nvidia/nccl/include", prefix + "/include"]:
        if ctx.path(folder + "/nccl.h").exists:
            return folder + "/nccl.h"
    fail("NCCL_INCLUDE is {}, which has no nccl.h.".format(given))

def find_libtorch(ctx, prefix, cuda):
    """Describes the libtorch to build with.

    Args:
      ctx: The repository rule's.
      prefix: The conda-forge environment.
      cuda: "12", "13", or "" for none.

    Returns:
      A struct of absolute paths, and `wheel`, which is a version such as "2.11.0+cu130" or empty.
    """
    root = (ctx.getenv("LIBTORCH_ROOT") or "").rstrip("/")
    if not root:
        return struct(include = prefix + "/include", header_folders = _HEADER_FOLDERS, lib = prefix + "/lib", nccl_header = prefix + "/include/nccl.h", wheel = "")
    version = _check(ctx, root, cuda)
    nccl_header = _nccl_header(ctx, root, prefix) if cuda else None

    # Bazel does not track these headers, so their path names their source.
    include = str(ctx.path("libtorch-{}-{}".format(version, abs(hash(root + (nccl_header or ""))))))
    folders = [folder for folder in _HEADER_FOLDERS if ctx.path(root + "/include/" + folder).exists]
    for folder in folders:
        ctx.symlink(root + "/include/" + folder, include + "/" + folder)
    if cuda:
        ctx.symlink(nccl_header, include + "/nccl.h")
    facts = ctx.path(root + "/version.py")
    wheel = _value_after(ctx.read(facts, watch = "yes"), "\n__version__ =") if facts.exists else ""
    return struct(include = include, header_folders = folders, lib = root + "/lib", nccl_header = nccl_header, wheel = wheel)
