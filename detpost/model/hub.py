"""Fetch `hf:OWNER/REPO[@REVISION][/FILE]`: one ONNX file, its external data and its configs, once."""

import hashlib
import os
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import product
from pathlib import Path, PurePosixPath

import msgspec

from detpost.core import cache
from detpost.core.files import cache_folder
from detpost.errors import ModelError, log, suggestion
from detpost.graph.scan import weight_files
from detpost.model.configs import CONFIG_FILES, config_folders

HUB_PREFIX = "hf:"
_REFERENCE = re.compile(
    r"hf:(?://)?(\w[\w.-]*/\w[\w.-]*)(?:@((?:refs/\w+/)?[\w.-]+))?(?:/(.*?))??(?:(?<=\.onnx)@([\w./-]+))?", re.ASCII
)
_USUAL = ("model.onnx", "onnx/model.onnx")
_MOST_LISTED = 20


def choose_onnx(files: Iterable[str], place: str) -> str:
    """Return the only ONNX file among relative paths, or the one with the usual name."""
    found = sorted(file for file in files if file.lower().endswith(".onnx") and not _is_hidden(file))
    if not found:
        raise ModelError(f"{place} holds no .onnx file; export the model to ONNX first")
    if chosen := found if len(found) == 1 else [file for file in _USUAL if file in found]:
        return chosen[0]
    listed = ", ".join(found[:_MOST_LISTED]) + ", ..." * (len(found) > _MOST_LISTED)
    raise ModelError(f"{place} holds {len(found)} ONNX files: {listed}; choose one, such as {place}/{found[0]}")


def _is_hidden(file: str) -> bool:
    return posixpath.basename(file).startswith(".")  # macOS leaves "._model.onnx" on other file systems


def hub_model_path(reference: str) -> Path:
    """Return the cached file. The hub is asked only the first time, so a result never changes by itself."""
    if not (match := _REFERENCE.fullmatch(reference.rstrip("/"))):
        raise ModelError(f"{reference} is no repository; write hf:OWNER/REPO[@REVISION][/FILE.onnx]")
    repository, revision, wanted = match[1], match[2] or match[4], match[3] or ""
    home = cache_folder() / "hub" / repository
    files = cache.recall("receipts", [repository, wanted, revision]) or _unsealed_download(home, wanted, revision)
    if files and all(cache.is_sound(home / file) for file in files):
        return Path(home / files[0])

    # What is damaged is fetched again from the same commit, unless the user has deleted that.
    earlier = files[0].split("/")[0] if files else None
    commit, sizes = _listing(repository, earlier if earlier and (home / earlier).is_dir() else revision)
    place = HUB_PREFIX + repository
    model = _chosen(sizes, wanted, place)
    folders = config_folders(PurePosixPath(model))
    configs = [file for folder in folders for name in CONFIG_FILES if (file := str(folder / name)) in sizes]
    _download(repository, commit, {file: sizes[file] for file in (model, *configs)}, home / commit)
    data = _external_files(home / commit, model, place)
    if missing := [file for file in data if file not in sizes]:
        raise ModelError(f"{place}: {model} keeps its weights in {missing[0]}, which the repository lacks")
    _download(repository, commit, {file: sizes[file] for file in data}, home / commit)
    receipt = [f"{commit}/{file}" for file in (model, *configs, *data)]
    for spelling, version in product({wanted, model}, {revision, commit}):
        cache.remember("receipts", [repository, spelling, version], receipt)
    return home / commit / model


def _unsealed_download(home: Path, wanted: str, revision: str | None) -> list[str]:
    """Return the files, the model first, that a release without seals fetched. They are sealed as they are found."""
    asked = wanted if revision is None else f"{wanted}\0{revision}"
    receipt = home / f"{hashlib.sha256(os.fsencode(asked)).hexdigest()[:16]}.json"
    with suppress(OSError, ValueError, msgspec.DecodeError):
        files = msgspec.json.decode(receipt.read_bytes(), type=list[str])
        if files and files[0].lower().endswith(".onnx") and all(map(_stays_inside, files)):
            for file in files:
                if not cache.is_sealed(home / file):
                    cache.seal(home / file)
            return files
    return []


def _listing(repository: str, revision: str | None) -> tuple[str, dict[str, int]]:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")  # The hub's client reads it when imported.
    from huggingface_hub import HfApi, constants

    with _explained(repository):
        info = HfApi().model_info(
            repository, revision=revision, files_metadata=True, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
    if not info.sha or not re.fullmatch(r"[0-9a-f]{40}", info.sha):
        raise ModelError(f"{constants.ENDPOINT} names no valid commit for {repository}; check HF_ENDPOINT")
    return info.sha, {file.rfilename: file.size or 0 for file in info.siblings or () if _stays_inside(file.rfilename)}


def _stays_inside(file: str) -> bool:
    """Judge by the rules of every system: Windows has drives and backslashes, and drops trailing dots and spaces."""
    return not re.search(r"[\\:\x00-\x1f]", file) and all(part.strip(". ") for part in file.split("/"))


def _chosen(files: Mapping[str, int], wanted: str, place: str) -> str:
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

    if missing := [file for file in sizes if not cache.is_sound(folder / file)]:
        total = sum(sizes[file] for file in missing)
        what = ", ".join(missing) + (f" ({max(total / 1e6, 0.1):.1f} MB)" if total else "")
        log.warning("downloading %s of %s from %s into %s", what, repository, constants.ENDPOINT, folder)
    for file in missing:
        with _explained(repository):
            # Plain files, not the links of the client's cache: ONNX Runtime may refuse linked external data.
            hf_hub_download(repository, file, revision=commit, local_dir=folder, force_download=True)
            cache.seal(folder / file)


def _external_files(folder: Path, model: str, place: str) -> list[str]:
    found = weight_files(folder / model)
    for location in found:
        if not _stays_inside(location.removeprefix("./")):
            raise ModelError(f"{place}: {model} is refused, as it wants weights from outside its folder: {location}")
    return sorted({str(PurePosixPath(model).parent / location) for location in found})


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    from huggingface_hub import constants, errors

    name, source = HUB_PREFIX + repository, constants.ENDPOINT
    try:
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
