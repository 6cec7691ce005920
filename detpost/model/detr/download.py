"""The default model: downloaded once, built into an ONNX graph and kept in the cache folder."""

import errno
import shutil
from pathlib import Path

from detpost.core import cache
from detpost.core.files import cache_folder, sha256_of
from detpost.errors import ModelError, Notice, warn
from detpost.model.hub import without_telemetry

REPOSITORY = "facebook/detr-resnet-50"
REVISION = "1d5f47bd3bdd2c4bbfa585418ffe6da5028b4c0b"
WEIGHTS_FILE = "model.safetensors"
WEIGHTS_BYTES = 166_587_896
WEIGHTS_SHA256 = "830f5e2eeaada8c8c8281779dcc8ab12833972eb8514ed0a35be6c1d4420ad81"
GRAPH_VERSION = 1
# This verifies a graph without a recorded checksum: one that an earlier release built, or that was copied here.
GRAPH_SHA256 = "de0227a58c5073d5f1f3470ca6ace191ec40907a1d069c87866f63b403e58ef8"

_OWN_MODEL = "pass a model of your own with -m MODEL.onnx"
_SMALLER_MODEL = (
    "the default model is ready. It is accurate but slow on a CPU; a small one such as YOLOv8n is over ten times as "
    'fast. The guide "Get a model" (docs/guides/get-a-model.md) shows how to export one for -m'
)
_DISK_ERRORS = {errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS}


def default_model_path() -> Path:
    """Return the cached graph. Only the first call on a machine downloads and builds it."""
    path = cache_folder() / f"detr-resnet-50-v{GRAPH_VERSION}.onnx"
    try:
        if not _is_usable(path):
            _build_once(path)
    except OSError as error:
        raise ModelError(
            f"cannot keep the default model in {path.parent}: {error.strerror or error}. Set DETPOST_CACHE to a "
            f"writable folder with {_megabytes(2 * WEIGHTS_BYTES)} free, or {_OWN_MODEL}"
        ) from error
    return path


def _build_once(path: Path) -> None:
    from filelock import FileLock, Timeout

    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        warn(Notice("waiting", "waiting for another run that is fetching the default model"))
        lock.acquire()
    try:
        if not _is_usable(path):
            _rebuild(path)
    finally:
        lock.release()


def _is_usable(path: Path) -> bool:
    return path.is_file() and (cache.file_digest(path) == GRAPH_SHA256 or cache.is_intact(path))


def _rebuild(path: Path) -> None:
    unverified = path.is_file() and not cache.has_checksum(path)
    if path.is_file() and not unverified:
        warn(Notice("damaged-cache", f"{path} is damaged, and is built again"))
    try:
        _build(path)
    except ModelError:
        if not unverified:
            raise
        # Another platform's arithmetic may round a weight differently.
        message = f"{path} is not the usual graph and may be damaged; using it, as the weights cannot be fetched"
        warn(Notice("unverified-model", message))


def _build(path: Path) -> None:
    from safetensors.numpy import load_file

    from detpost.model.detr.build import build_detr

    # The name is fixed, and safe under the lock, so that the next run clears what a killed one left.
    workspace = path.with_suffix(".building")
    shutil.rmtree(workspace, ignore_errors=True)
    workspace.mkdir(exist_ok=True)
    try:
        with without_telemetry():
            weights = _weights_in_hub_cache() or _download_weights(workspace)
        warn(Notice("building", "converting the weights to ONNX, which takes a few seconds"))
        built = workspace / path.name
        built.write_bytes(build_detr(load_file(weights)).SerializeToString(deterministic=True))
        built.replace(path)
        cache.record_checksum(path)
        warn(Notice("default-model", _SMALLER_MODEL))
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _weights_in_hub_cache() -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = try_to_load_from_cache(REPOSITORY, WEIGHTS_FILE, revision=REVISION)
    if not isinstance(found, str):
        return None
    if sha256_of(Path(found)) != WEIGHTS_SHA256:
        warn(Notice("damaged-cache", f"ignoring {found}: its SHA-256 is not that of the published weights"))
        return None
    message = f"first use: building the default model, {REPOSITORY}, from the weights in your Hugging Face cache"
    warn(Notice("building", message))
    return Path(found)


def _download_weights(workspace: Path) -> Path:
    from huggingface_hub import constants, get_hf_file_metadata, hf_hub_download, hf_hub_url

    free = shutil.disk_usage(workspace).free
    if free < 2 * WEIGHTS_BYTES:  # The weights and the graph lie side by side for a moment.
        raise OSError(errno.ENOSPC, f"only {_megabytes(free)} are free")
    source = constants.ENDPOINT
    try:
        # One request without retries: offline, the download itself would back off for a long time.
        url = hf_hub_url(REPOSITORY, WEIGHTS_FILE, revision=REVISION)
        get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        model = f"the default model, {REPOSITORY} ({_megabytes(WEIGHTS_BYTES)}, Apache-2.0)"
        warn(Notice("downloading", f"first use: downloading {model}, from {source} into {workspace.parent}"))
        # Unless forced, the client would copy a damaged file from its own cache.
        weights = hf_hub_download(REPOSITORY, WEIGHTS_FILE, revision=REVISION, local_dir=workspace, force_download=True)
    except Exception as error:  # The client's HTTP library, and so its errors, change from version to version.
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(
            f"the default model is not cached yet and cannot be downloaded from {source} ({reason}). If you are "
            f"offline, connect once to fetch its {_megabytes(WEIGHTS_BYTES)}, or {_OWN_MODEL}"
        ) from error
    digest = sha256_of(Path(weights))
    if digest != WEIGHTS_SHA256:
        raise ModelError(
            f"the default model's weights from {source} have SHA-256 {digest}, not {WEIGHTS_SHA256}, and were "
            f"discarded. Try again, or {_OWN_MODEL}"
        )
    return Path(weights)


def _megabytes(size: int) -> str:
    return f"{size / 1e6:.0f} MB"
