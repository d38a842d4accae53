"""Downloads from the Hugging Face Hub just the files that the trainer reads."""

import re
import shlex
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import huggingface_hub
from errors import BadInput, brief
from huggingface_hub import constants, errors, utils
from progress import Progress
from tokenizer_files import TEMPLATE_PATTERNS, TOKENIZER_PATTERNS, matches, read_object
from tqdm import tqdm

CONFIGS = ("config.json", "adapter_config.json")
SIDE_PATTERNS = (
    *CONFIGS,
    "generation_config.json",
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    *TOKENIZER_PATTERNS,
    *TEMPLATE_PATTERNS,
)
INDEX = "model.safetensors.index.json"
WEIGHTS = ("model.safetensors", INDEX)  # By transformers' preference.
ADAPTER = "adapter_model.safetensors"
COMMIT = re.compile("[0-9a-f]{40}")


def wanted_files(names: list[str], weights: bool) -> list[str]:
    """All but the shards, which the index names."""
    wanted = [name for name in names if matches(name, SIDE_PATTERNS)]
    if weights:
        wanted += [name for name in WEIGHTS if name in names][:1]
        if "adapter_config.json" in names and ADAPTER in names:
            wanted.append(ADAPTER)
    return wanted


def has_weights(names: list[str]) -> bool:
    return any(name in names for name in (*WEIGHTS, ADAPTER))


def shards_of(folder: Path, wanted: list[str]) -> list[str]:
    shards = read_object(folder / INDEX).get("weight_map", {}) if INDEX in wanted else {}
    return sorted(set(shards.values()))


def storage_of(repo: str) -> Path:
    """Its folder in the Hub's cache."""
    return Path(constants.HF_HUB_CACHE).expanduser().absolute() / f"models/{repo}".replace(
        "/", "--"
    )


def cached_snapshot(repo: str, revision: str, weights: bool, needs_listing: bool) -> Path | None:
    """The revision's folder, if the cache has all that is wanted of it.

    The Hub's client keeps a listing of each commit that it downloads. Without one, as when
    transformers filled the cache, a snapshot counts as whole if it has each kind of file.
    """
    commit, reference = revision, storage_of(repo) / "refs" / revision
    if not COMMIT.fullmatch(revision):
        commit = reference.read_text().strip() if reference.is_file() else ""
    folder = storage_of(repo) / "snapshots" / commit
    if not commit or not folder.is_dir():
        return None
    try:
        names = [file.path for file in huggingface_hub.get_cached_repo_tree(repo, revision=commit)]
    except Exception:  # Older clients have neither the function nor its exception.
        names = [str(path.relative_to(folder)) for path in folder.rglob("*")]
        kinds = (CONFIGS, ("tokenizer.json", "vocab.json", "*.model", "adapter_config.json"))
        if needs_listing or not all(any(matches(name, kind) for name in names) for kind in kinds):
            return None
    wanted = wanted_files(names, weights)
    is_whole = all((folder / name).exists() for name in wanted + shards_of(folder, wanted))
    return folder if wanted and is_whole and (has_weights(wanted) or not weights) else None


def fetch_files(repo: str, folder: Path, names: list[str], sizes: dict[str, int]) -> None:
    missing = [name for name in names if not (folder / name).exists()]
    if not missing:
        return
    total = sum(sizes.get(name, 0) for name in missing)
    with closing(Progress(f"Downloading {repo}", total)) as progress:

        class FileProgress(tqdm):
            """Adds a file's progress to the one bar."""

            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(total=options.get("total"), disable=True)

            def update(self, n: float | None = 1) -> None:
                progress.advance(int(n or 0))

            def update_transfer(self, *arguments: Any, **options: Any) -> None:
                """Without this method, a Xet download would count its bytes on a second bar."""

            set_transfer_postfix_str = update_transfer

        for name in missing:
            huggingface_hub.hf_hub_download(
                repo, name, revision=folder.name, tqdm_class=FileProgress
            )


def fetch(repo: str, revision: str, weights: bool) -> Path:
    info = huggingface_hub.model_info(
        repo, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
    )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
    wanted = wanted_files(list(sizes), weights)
    if weights and not has_weights(wanted):
        raise BadInput(
            f"{repo} has no model.safetensors, and the trainer reads weights in no other format.",
            "Load the model with transformers, save it with save_pretrained, and name that folder.",
        )
    if not wanted:
        raise BadInput(f"{repo} has neither a config.json nor a tokenizer.")
    folder = storage_of(repo) / "snapshots" / str(info.sha)
    if not cached_snapshot(repo, info.sha, weights, needs_listing=True):
        # This only stores the commit's listing, by which a later run tells that it has everything.
        with utils.disable_progress_bars():
            huggingface_hub.snapshot_download(repo, revision=info.sha, ignore_patterns="*")
        fetch_files(repo, folder, wanted, sizes)
        fetch_files(repo, folder, shards_of(folder, wanted), sizes)
    if revision != info.sha:  # The branch moves only now, so offline it never names half a model.
        reference = storage_of(repo) / "refs" / revision
        with suppress(OSError):  # A cache that is read-only still serves.
            if not reference.is_file() or reference.read_text() != info.sha:
                reference.parent.mkdir(parents=True, exist_ok=True)
                reference.write_text(info.sha)
    return folder


def unreachable(repo: str, revision: str, weights: bool, cause: str) -> BadInput:
    patterns = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
    patterns += ["model*.safetensors", ADAPTER] if weights else []
    command = ["hf", "download", repo, "--revision", revision]
    command += [word for pattern in patterns for word in ("--include", pattern)]
    storage = storage_of(repo)
    return BadInput(
        f"Cannot download {repo}: {cause}, and the cache does not have all of it. On a machine "
        f"with a network, run `{shlex.join(command)}`. Then copy the folder {storage.name} from "
        f"its ~/.cache/huggingface/hub into {storage.parent} here, following links (`cp -rL`). Or "
        "add `--local-dir FOLDER`, copy that folder, and name it in place of the id."
    )


def refusal(repo: str, revision: str, error: Exception) -> BadInput | None:
    """The message for an answer of the Hub that trying again would not change."""
    log_in = "set HF_TOKEN to a token of an account that has access"
    if isinstance(error, errors.GatedRepoError):
        return BadInput(f"{repo} is gated. Accept its terms on its page of the Hub, and {log_in}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return BadInput(f"{repo} has no revision {revision}. Name a branch, a tag or a commit.")
    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.RepositoryNotFoundError) or status in (401, 403, 404):
        return BadInput(
            f"{repo} is neither a local path nor a model that the Hub gives out (HTTP {status}). "
            f"Check the spelling of the path or the id. If the model is private, {log_in}."
        )
    return None


def is_network_error(error: BaseException) -> bool:
    """Versions of the Hub's client differ in their HTTP library."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(error).__mro__}
    return isinstance(error, ConnectionError | TimeoutError) or any(
        name.startswith(("httpx", "httpcore", "requests", "huggingface_hub")) for name in libraries
    )


def download(repo: str, revision: str, weights: bool) -> Path:
    """The snapshot's folder, whose name is the commit."""
    try:
        utils.validate_repo_id(repo)
    except ValueError as error:
        raise BadInput(
            f"There is no file or folder {brief(repo, 200)}, and that is no id of the Hub, such as "
            "owner/model."
        ) from error
    revision = revision or "main"
    if COMMIT.fullmatch(revision) and (folder := cached_snapshot(repo, revision, weights, True)):
        return folder
    try:
        return fetch(repo, revision, weights)
    except Exception as error:
        if not is_network_error(error):
            raise
        if folder := cached_snapshot(repo, revision, weights, needs_listing=False):
            return folder
        # The error's own text may quote the request's headers, and with them the token.
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = (
            f"the Hub cannot be reached ({f'HTTP {status}' if status else type(error).__name__})"
        )
        if constants.HF_HUB_OFFLINE:
            cause = "HF_HUB_OFFLINE is set"
        raise (
            refusal(repo, revision, error) or unreachable(repo, revision, weights, cause)
        ) from None
