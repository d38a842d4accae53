"""Counts this machine's GPUs, so that Bazel can skip the tests that need more."""

def _count_gpus(ctx):
    found = 0
    if ctx.which("nvidia-smi"):
        listing = ctx.execute(["nvidia-smi", "--list-gpus"]).stdout
        found = len([line for line in listing.splitlines() if line.startswith("GPU ")])
    visible = ctx.getenv("CUDA_VISIBLE_DEVICES")
    if visible != None:
        found = min(found, len([name for name in visible.split(",") if name not in ("", "-1")]))
    required = ctx.getenv("TESSERA_REQUIRE_GPUS") or "0"
    if not required.isdigit():
        fail("TESSERA_REQUIRE_GPUS is \"{}\", but must be a number of GPUs.".format(required))
    ctx.file("BUILD.bazel")
    ctx.file("count.bzl", "FOUND = {}\nREQUIRED = {}\n".format(found, int(required)))

count_gpus = repository_rule(implementation = _count_gpus, local = True)
