"""Connecting to a Ray cluster, or starting a private one."""

import logging
import os
import site
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

from crispseg.utils.errors import CrispsegError, require_extra


@contextmanager
def open_ray_session(address: str) -> Iterator[tuple[Any, dict[str, str]]]:
    """Yield the connected `ray` module, and environment variables that its workers must set.

    A connection that the program has already made is used, and left open.
    """
    with require_extra("cluster", "Running on Ray"):
        import ray
        import ray.data

    with ExitStack() as stack:
        environment: dict[str, str] = {}
        if not ray.is_initialized():
            # Ray Data reads this for every job, and would otherwise poll for a Prometheus server.
            stack.enter_context(patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"))
            options: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
            with ExitStack() as startup_stack:
                if address == "local":
                    environment = {_HOME_VARIABLE: str(Path.home())}
                    startup_stack.enter_context(
                        isolate_ray_processes(stack.enter_context(tempfile.TemporaryDirectory()))
                    )
                    options["include_dashboard"] = False
                stack.callback(ray.shutdown)
                try:
                    ray.init(address, **options)
                except (ConnectionError, ValueError) as error:
                    raise CrispsegError(f"Cannot connect to a Ray cluster at {address!r}: {error}") from error
            logger = logging.getLogger("ray.data")
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        yield ray, environment


_HOME_VARIABLE = "USERPROFILE" if sys.platform == "win32" else "HOME"


@contextmanager
def isolate_ray_processes(directory: str | os.PathLike[str]) -> Iterator[None]:
    """Ray processes that start inside this block listen on loopback only, and contact no other machine.

    Disabling usage statistics is not enough. Ray 2.61 would still

    - query the metadata services of three cloud providers, unless the home directory has a cluster configuration.
      Its processes therefore get `directory` as their home, with an empty configuration;
    - send a report that statistics are disabled, unless `ray.init` started the head node;
    - query Google's metadata service about any TPU that it detects;
    - look up the route to a public DNS server, to find its own address.
    """
    Path(directory, "ray_bootstrap_config.yaml").write_text("{}")
    environment = {
        _HOME_VARIABLE: str(directory),
        "PYTHONUSERBASE": site.getuserbase(),
        "RAY_BACKEND_LOG_LEVEL": os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal"),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",  # Not a URL, so the report fails before a socket is opened.
        "RAY_OVERRIDE_RESOURCES": '{"TPU": 0}',
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # This keeps Ray on loopback on every platform.
    }
    # Ray read that last variable when it was imported.
    with patch.dict(os.environ, environment), patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False):
        yield
