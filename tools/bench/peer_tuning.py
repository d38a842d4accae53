"""The settings with which PyTorch is fastest on a CPU."""

import os
import timeit

# The environment of a tuned peer. Without the first two, glibc returns large blocks to the kernel,
# and the peer faults them in again in every step.
TUNED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34), "PEER_IS_TUNED": "1"}


def choose_float32_matmul() -> None:
    """In a tuned peer, takes oneDNN's float32 matmul over MKL's if it is faster and as exact.

    MKL does not use AVX-512 on AMD processors. The only switch to oneDNN also allows it to round
    to bfloat16, which it does where there is AMX.
    """
    import torch

    if "PEER_IS_TUNED" not in os.environ:
        return
    a, b = torch.randn(2, 512, 512)
    exact = a.double() @ b.double()
    seconds = {}
    for precision in ("ieee", "bf16"):
        torch.backends.mkldnn.matmul.fp32_precision = precision
        if (a @ b - exact).norm() < 1e-5 * exact.norm():
            seconds[precision] = min(timeit.repeat(lambda: a @ b, number=1, repeat=20))
    torch.backends.mkldnn.matmul.fp32_precision = min(seconds, key=seconds.__getitem__)
