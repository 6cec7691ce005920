"""Fetch `hf:OWNER/REPO[@REVISION][/FILE]`: one ONNX file, its external data and its configs, once."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import product
from pathlib import Path, PurePosixPath

from detpost.core import cache
from detpost.core.files import cache_folder
from detpost.core.text import first_few
from detpost.errors import ModelError, Notice, suggestion, warn
from detpost.graph.scan import weight_files
from detpost.model.configs import CONFIG_FILES, config_folders

HUB_PREFIX = "hf:"
_REFERENCE = re.compile(
    r"hf:(?://)?(\w[\w.-]*/\w[\w.-]*)(?:@((?:refs/\w+/)?[\w.-]+))?(?:/(.*?))??(?:(?<=\.onnx)@([\w./-]+))?", re.ASCII
)
_USUAL_NAMES = ("model.onnx", "onnx/model.onnx")
_MOST_LISTED = 20
_TELEMETRY_SWITCH = "HF_HUB_DISABLE_TELEMETRY"


def choose_onnx(files: Iterable[str], place: str) -> str:
    """Return the only ONNX file among relative paths, or the one with the usual name."""
    found = sorted(file for file in files if file.lower().endswith(".onnx") and not _is_hidden(file))
    if not found:
        raise ModelError(f"{place} holds no .onnx file; export the model to ONNX first")
    if len(found) == 1:
        return found[0]
    for file in _USUAL_NAMES:
        if file in found:
            return file
    listed = first_few(found, _MOST_LISTED)
    raise ModelError(f"{place} holds {len(found)} ONNX files: {listed}; choose one, such as {place}/{found[0]}")


def _is_hidden(file: str) -> bool:
    return posixpath.basename(file).startswith(".")  # macOS leaves "._model.onnx" on other file systems


def hub_model_path(reference: str) -> Path:
    """Return the cached file. The hub is asked only the first time, so a result never changes by itself."""
    match = _REFERENCE.fullmatch(reference.rstrip("/"))
    if not match:
        raise ModelError(f"{reference} is no repository; write hf:OWNER/REPO[@REVISION][/FILE.onnx]")
    repository = match[1]
    revision = match[2] or match[4]
    wanted = match[3] or ""
    home = cache_folder() / "hub" / repository
    files = cache.recall("receipts", [repository, wanted, revision])
    if files and all(cache.is_intact(home / file) for file in files):
        return Path(home / files[0])

    # Damaged files are fetched again from the same commit, unless the user has deleted its folder.
    earlier = files[0].split("/")[0] if files else None
    commit, sizes = _listing(repository, earlier if earlier and (home / earlier).is_dir() else revision)
    model = _choose_file(sizes, wanted, HUB_PREFIX + repository)
    receipt = [f"{commit}/{file}" for file in _download_model(repository, commit, model, sizes, home / commit)]
    for spelling, version in product({wanted, model}, {revision, commit}):
        cache.remember("receipts", [repository, spelling, version], receipt)
    return home / commit / model


def _download_model(repository: str, commit: str, model: str, sizes: Mapping[str, int], folder: Path) -> list[str]:
    """Fetch a model with its configs and external weights, and return those files, the model first."""
    place = HUB_PREFIX + repository
    possible_configs = (str(parent / name) for parent in config_folders(PurePosixPath(model)) for name in CONFIG_FILES)
    configs = [file for file in possible_configs if file in sizes]
    _download(repository, commit, {file: sizes[file] for file in (model, *configs)}, folder)
    data = _external_files(folder, model, place)
    missing = [file for file in data if file not in sizes]
    if missing:
        raise ModelError(f"{place}: {model} keeps its weights in {missing[0]}, which the repository lacks")
    _download(repository, commit, {file: sizes[file] for file in data}, folder)
    return [model, *configs, *data]


def _listing(repository: str, revision: str | None) -> tuple[str, dict[str, int]]:
    """Return a revision's commit, and the size of each of its files."""
    from huggingface_hub import HfApi, constants

    with _hub_errors(repository):
        info = HfApi().model_info(
            repository, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    if not info.sha or not re.fullmatch(r"[0-9a-f]{40}", info.sha):
        raise ModelError(f"{constants.ENDPOINT} names no valid commit for {repository}; check HF_ENDPOINT")
    return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or () if _stays_inside(file.rfilename)}


def _stays_inside(file: str) -> bool:
    """Return whether a relative path stays in its folder on every system.

    Windows has drives and backslashes, and drops trailing dots and spaces.
    """
    return not re.search(r"[\\:\x00-\x1f]", file) and all(part.strip(". ") for part in file.split("/"))


def _choose_file(files: Mapping[str, int], wanted: str, place: str) -> str:
    if wanted in files:
        if not wanted.lower().endswith(".onnx"):
            raise ModelError(f"{place}/{wanted} is not an .onnx file")
        return wanted
    prefix = f"{wanted}/" if wanted else ""
    inside = [file.removeprefix(prefix) for file in files if file.startswith(prefix)]
    if wanted and not inside:
        models = sorted(file for file in files if file.lower().endswith(".onnx"))
        hint = suggestion(wanted, models) or f"; its ONNX files are: {', '.join(models[:_MOST_LISTED]) or 'none'}"
        raise ModelError(f"{place} has no file {wanted}{hint}")
    return prefix + choose_onnx(inside, f"{place}/{wanted}".rstrip("/"))


def _download(repository: str, commit: str, sizes: Mapping[str, int], folder: Path) -> None:
    from huggingface_hub import constants, hf_hub_download

    missing = [file for file in sizes if not cache.is_intact(folder / file)]
    if not missing:
        return
    listed = ", ".join(missing)
    total = sum(sizes[file] for file in missing)
    if total:
        listed += f" ({max(total / 1e6, 0.1):.1f} MB)"
    warn(Notice("downloading", f"downloading {listed} of {repository} from {constants.ENDPOINT} into {folder}"))
    for file in missing:
        with _hub_errors(repository):
            # Plain files, not the links of the client's cache: ONNX Runtime may refuse linked external data.
            hf_hub_download(repository, file, revision=commit, local_dir=folder, force_download=True)
            cache.record_checksum(folder / file)


def _external_files(folder: Path, model: str, place: str) -> list[str]:
    found = weight_files(folder / model)
    for location in found:
        if not _stays_inside(location.removeprefix("./")):
            raise ModelError(f"{place}: {model} is refused, as it wants weights from outside its folder: {location}")
    return sorted({str(PurePosixPath(model).parent / location) for location in found})


@contextmanager
def without_telemetry() -> Iterator[None]:
    """Turn the hub client's telemetry off within the block, unless the user has set its variable."""
    from huggingface_hub import constants

    if _TELEMETRY_SWITCH in os.environ:
        yield
        return
    # The client reads the variable once, when it is imported. Its native downloader reads it later.
    before = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    os.environ[_TELEMETRY_SWITCH] = "1"
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = before
        os.environ.pop(_TELEMETRY_SWITCH, None)


@contextmanager
def _hub_errors(repository: str) -> Iterator[None]:
    """Turn the errors of the hub's client into ModelError."""
    from huggingface_hub import constants, errors

    name = HUB_PREFIX + repository
    source = constants.ENDPOINT
    try:
        with without_telemetry():
            yield
    except errors.GatedRepoError as error:
        raise ModelError(f"{name} is gated; accept its terms at {source}/{repository} and set HF_TOKEN") from error
    except errors.RevisionNotFoundError as error:
        raise ModelError(f"{name} has no such revision at {source}; check what follows the @") from error
    except errors.RepositoryNotFoundError as error:
        raise ModelError(f"{name} was not found at {source}; check the name, or set HF_TOKEN if private") from error
    except errors.HFValidationError as error:
        raise ModelError(f"{name} is no repository: {error}") from error
    except Exception as error:  # The client's HTTP library, and so its errors, change from version to version.
        if isinstance(error, OSError) and error.filename:
            raise ModelError(
                f"cannot keep {name} in {error.filename}: {error.strerror}; set DETPOST_CACHE to another folder"
            ) from error
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(
            f"{name} is not cached yet and cannot be downloaded from {source} ({reason}); "
            "if you are offline, connect once to fetch it"
        ) from error
