"""Sets up the process, and checks that its Python has the packages that the helpers import."""

import importlib.metadata
import importlib.util
import os
import signal
import sys

from errors import BadInput

PACKAGES = ("huggingface_hub", "jinja2", "numpy", "pyarrow", "tokenizers", "tqdm", "transformers")
MIN_PYTHON = (3, 10)


def set_up() -> None:
    """Call it before any of `PACKAGES` is imported."""
    # Or transformers would say at every start that it finds no PyTorch.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # The worker processes already use every core.
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that partial files are deleted.


def require(*packages: str) -> None:
    if sys.version_info < MIN_PYTHON:
        raise BadInput(
            f"{sys.executable} is older than Python {'.'.join(map(str, MIN_PYTHON))}. Name a newer "
            "one in TESSERA_PYTHON, or unset that to use the pinned one."
        )
    if missing := [name for name in packages if importlib.util.find_spec(name) is None]:
        absent = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
        raise BadInput(
            f"{sys.executable} lacks {', '.join(missing)}. Run `{sys.executable} -m pip install "
            f"{' '.join(absent)}`, in a virtual environment rather than with --user, or unset "
            "TESSERA_PYTHON to use the pinned packages."
        )


def require_tokenizing() -> None:
    """pyarrow is left to the formats that need it."""
    require(*(name for name in PACKAGES if name != "pyarrow"))


def versions() -> dict[str, str]:
    """Of all that decides the tokens."""
    found = {"python": "{}.{}".format(*sys.version_info)}
    for name in ("jinja2", "pyarrow", "tokenizers", "transformers"):
        try:
            found[name] = importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return found
