import errno
import hashlib
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import huggingface_hub
import pytest
from safetensors.numpy import save

from detpost.core.files import cache_folder
from detpost.errors import ModelError
from detpost.model.detr import download
from detpost.model.detr.build import build_detr
from detpost.model.detr.download import default_model_path
from tests.model.tiny_detr import tiny_weights

WEIGHTS = save(tiny_weights())
GRAPH = build_detr(tiny_weights()).SerializeToString()


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Stand in for the hub's client, serving tiny weights."""

    def serve(repository, name, *, local_dir, **options):
        (local_dir / name).write_bytes(WEIGHTS)
        return str(local_dir / name)

    hub = SimpleNamespace(serve=serve, probe=Mock(), download=Mock(side_effect=serve), cached=Mock(return_value=None))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", hub.probe)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", hub.download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", hub.cached)
    monkeypatch.setattr(download, "WEIGHTS_SHA256", hashlib.sha256(WEIGHTS).hexdigest())
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    return hub


def cached_files():
    return [path for path in cache_folder().iterdir() if path.suffix != ".lock" and path.name != "seals"]


def test_first_use_announces_the_download_and_keeps_only_the_graph(hub, caplog):
    path = default_model_path()
    assert path.read_bytes() == GRAPH
    assert cached_files() == [path]
    assert hub.download.call_args.kwargs["revision"] == download.REVISION
    notice, converting, ready = caplog.messages
    assert all(fact in notice for fact in ("facebook/detr-resnet-50", "167 MB", huggingface_hub.constants.ENDPOINT))
    assert "converting" in converting and "get-a-model.md" in ready
    default_model_path()
    assert len(caplog.messages) == 3


def test_later_runs_load_neither_the_hub_client_nor_onnx():
    default_model_path()
    code = (
        "import sys; from detpost.model.detr.download import default_model_path; default_model_path();"
        "print({'huggingface_hub', 'onnx', 'filelock', 'safetensors', 'socket'} & set(sys.modules))"
    )
    environment = {**os.environ, "HF_HUB_OFFLINE": "1"}
    assert subprocess.check_output([sys.executable, "-c", code], text=True, env=environment).strip() == "set()"


def test_a_second_first_run_waits_and_downloads_nothing(hub, monkeypatch):
    waiting = threading.Event()
    monkeypatch.setattr(download, "warn", lambda notice: notice.code == "waiting" and waiting.set())

    def serve_once_the_other_waits(*arguments, **options):
        assert waiting.wait(30)
        return hub.serve(*arguments, **options)

    hub.download.side_effect = serve_once_the_other_waits
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: default_model_path().read_bytes(), range(2))) == [GRAPH, GRAPH]
    assert hub.download.call_count == 1


def test_weights_with_another_hash_are_discarded(monkeypatch):
    monkeypatch.setattr(download, "WEIGHTS_SHA256", "0" * 64)
    with pytest.raises(ModelError, match=f"SHA-256 {hashlib.sha256(WEIGHTS).hexdigest()}, not 0000"):
        default_model_path()
    assert cached_files() == []


def test_offline_fails_before_the_download_can_retry(hub):
    hub.probe.side_effect = ConnectionError("no route")
    with pytest.raises(ModelError, match=r"no route.*offline.*-m MODEL"):
        default_model_path()
    hub.download.assert_not_called()


@pytest.mark.parametrize(
    ("error", "advice"),
    [(OSError(errno.ENOSPC, "No space left"), "No space left.*DETPOST_CACHE"), (TimeoutError(), "TimeoutError.*-m")],
)
def test_a_failed_download_says_why_and_the_next_run_recovers(hub, error, advice):
    hub.download.side_effect = error
    with pytest.raises(ModelError, match=advice):
        default_model_path()
    assert cached_files() == []
    hub.download.side_effect = hub.serve
    assert default_model_path().read_bytes() == GRAPH


def test_too_little_space_is_refused_before_downloading(hub, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=5_000_000))
    with pytest.raises(ModelError, match=r"only 5 MB are free.*DETPOST_CACHE"):
        default_model_path()
    hub.download.assert_not_called()


def test_a_cache_folder_that_cannot_be_made_names_the_variable(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DETPOST_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.raises(ModelError, match="Set DETPOST_CACHE"):
        default_model_path()


@pytest.mark.parametrize(("content", "downloads"), [(WEIGHTS, 0), (WEIGHTS[:-1], 1)], ids=["sound", "damaged"])
def test_the_users_hub_cache_is_used_if_sound_and_never_changed(hub, tmp_path, content, downloads):
    (tmp_path / "weights").write_bytes(content)
    hub.cached.return_value = str(tmp_path / "weights")
    assert default_model_path().read_bytes() == GRAPH
    assert hub.probe.call_count == hub.download.call_count == downloads
    assert (tmp_path / "weights").read_bytes() == content


@pytest.mark.parametrize(("chosen", "expected"), [(None, ("1", True)), ("0", ("0", False))])
def test_telemetry_is_off_during_the_download_unless_the_user_chose(hub, monkeypatch, chosen, expected):
    def switches():
        return os.environ.get("HF_HUB_DISABLE_TELEMETRY"), huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.delenv("HF_HUB_DISABLE_TELEMETRY")
    if chosen:
        monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", chosen)
    during = []
    hub.probe.side_effect = lambda *_, **__: during.append(switches())
    default_model_path()
    assert (during, switches()) == ([expected], (chosen, False))


def test_a_damaged_graph_is_built_again(caplog):
    default_model_path().write_bytes(GRAPH[:-64] + bytes(64))
    assert default_model_path().read_bytes() == GRAPH and "is damaged" in caplog.text


def test_offline_a_damaged_graph_is_refused_and_one_copied_in_is_used_with_a_warning(hub, caplog):
    default_model_path().write_bytes(GRAPH[:-64])
    hub.probe.side_effect = ConnectionError("no route")
    with pytest.raises(ModelError, match="offline"):
        default_model_path()
    shutil.rmtree(cache_folder() / "seals")
    assert default_model_path().is_file() and "may be damaged" in caplog.text
