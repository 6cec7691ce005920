"""Start a Ray that keeps to loopback, or join a cluster."""

import logging
import os
import secrets
import signal
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

from detpost.errors import UsageError
from detpost.settings import usable_cores

# Ray asks Google's metadata server about any TPU that it finds.
NO_TPU = {"TPU": 0}
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0"}
_CONNECT_SECONDS = 5
_LONGEST_TEMP = 25  # Ray's sockets lie below it, and a socket's path holds about 100 bytes


def require_ray() -> None:
    if find_spec("ray") is None:
        raise UsageError('--ray needs Ray, which is not installed; run: pip install "ray==2.61.*" (or ".[ray]")')


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make the Ray processes that are started in here listen on loopback, and contact nothing else."""
    # Despite its name this holds on Linux too. Without it, Ray finds its address by a socket towards 8.8.8.8.
    with patch.dict(os.environ, _QUIET | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "no_proxy": "*"}):
        for name in ("RAY_ADDRESS", "RAY_REDIS_ADDRESS", "grpc_proxy"):
            os.environ.pop(name, None)
        from ray._private import node, ray_constants

        # Even with the dashboard and usage reporting off, the API server asks three clouds' metadata servers where
        # it is, and no setting stops it. Should Ray rename either name, `patch` raises and nothing is started.
        with patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False), patch.object(node.Node, "start_api_server"):
            yield


@contextmanager
def connected(address: str | None) -> Iterator[Path | None]:
    """Join a cluster, or start a local Ray and yield a folder that is removed with it."""
    with ExitStack() as stack:
        scratch = None
        how: dict[str, Any] = {"address": address}
        host = None if address in (None, "auto") else _reachable_host(str(address))
        local = address is None or host in ("localhost", "127.0.0.1", "::1")
        if address is None:
            parent = "/tmp" if len(tempfile.gettempdir()) > _LONGEST_TEMP and os.name == "posix" else None
            folder = tempfile.TemporaryDirectory(prefix="ray", dir=parent, ignore_cleanup_errors=True)
            scratch = Path(stack.enter_context(folder))
            # Other users of this machine can reach loopback too.
            stack.enter_context(patch.dict(os.environ, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32)))
            how = {"address": "local", "include_dashboard": False, "resources": NO_TPU, "_temp_dir": str(scratch)}
            how["num_cpus"] = usable_cores()
        stack.enter_context(loopback_only() if local else patch.dict(os.environ, _QUIET))
        import ray

        if ray.is_initialized():
            raise UsageError("--ray: this process is connected to Ray already; call ray.shutdown() first")
        if threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))  # Ray replaces it
        # Ray prints news of dead workers on standard output, whatever `log_to_driver` says.
        stack.enter_context(patch("ray._private.worker.print_to_stdstream", lambda *args, **how: None))
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            with warnings.catch_warnings(action="ignore"):
                ray.init(**how, log_to_driver=False, logging_level=logging.CRITICAL)
        except Exception as error:
            what = "start a local Ray" if address is None else f"join the Ray cluster at {address}"
            raise UsageError(f"cannot {what}: {error}") from error
        yield scratch


def _reachable_host(address: str) -> str:
    """Return the address's host if it answers. Ray itself would try for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise UsageError(f"--ray takes HOST:PORT, auto or nothing, not {address!r}")
    try:
        socket.create_connection((host, port), _CONNECT_SECONDS).close()
    except OSError as error:
        raise UsageError(
            f"no Ray cluster answers at {address} ({error.strerror or error}); "
            "check the address that `ray start --head` printed, or leave it out for a local Ray"
        ) from error
    return host
