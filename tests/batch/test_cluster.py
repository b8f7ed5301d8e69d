"""Real Ray clusters on this machine. They start only inside `isolate_ray_processes`, which keeps them on loopback."""

import os
import subprocess
import sys
from functools import wraps
from pathlib import Path

import numpy as np
import pytest
import requests
from PIL import Image

from crispseg.batch import run_tasks
from crispseg.batch.execution import WORKER_CRASH_MESSAGE
from crispseg.batch.ray_session import isolate_ray_processes
from crispseg.cli.app import main
from tests.batch.helpers import copy_uppercase_on_node, create_tasks, read_files

ray = pytest.importorskip("ray")
COMMAND = ["refine", "images", "--probs", "scores", "--crf", "psa"]
_CHILD_VARIABLE = "CRISPSEG_TEST_IN_CHILD_PROCESS"


def run_in_child_process(test):
    """Ray leaves threads whose gRPC clients crash or hang any later fork of the process, as other tests make."""

    @wraps(test)
    def run_test(*args, **kwargs):
        if _CHILD_VARIABLE in os.environ:
            return test(*args, **kwargs)
        command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"{__file__}::{test.__name__}"]
        environment, root = os.environ | {_CHILD_VARIABLE: "1"}, Path(__file__).parents[2]
        process = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    return run_test


@pytest.fixture
def expected_files(scene, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for directory in ("images", "scores"):
        Path(directory).mkdir()
    for shift in range(12):
        Image.fromarray(np.roll(scene.image, shift, 0)).save(f"images/{shift}.png")
        np.save(f"scores/{shift}.npy", np.roll(scene.probs, shift, 1))
    assert main([*COMMAND, "-o", "local"]) == 0
    return read_files(Path("local"))


def test_isolate_ray_processes_prevents_network_requests(tmp_path, monkeypatch):
    """Calls Ray's own functions with a mocked transport. If a Ray release moves them, review its source."""
    from ray._common.usage import usage_lib
    from ray._private import services
    from ray._private.accelerators import TPUAcceleratorManager
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    contacted_addresses = []
    monkeypatch.setattr(requests.Session, "send", lambda _, request, **__: contacted_addresses.append(request.url))
    monkeypatch.setattr(services, "node_ip_address_from_perspective", contacted_addresses.append)
    monkeypatch.setattr(TPUAcceleratorManager, "get_current_node_num_accelerators", lambda: 4)
    initial_environment = dict(os.environ)
    with isolate_ray_processes(tmp_path):
        assert not usage_lib.usage_stats_enabled()
        usage_lib.get_cluster_config_to_report(str(Path.home() / "ray_bootstrap_config.yaml"))
        with pytest.raises(requests.exceptions.MissingSchema):
            usage_lib.UsageReportClient().report_usage_data(
                usage_lib._usage_stats_report_url(), usage_lib.generate_disabled_report_data()
            )
        assert ResourceAndLabelSpec().resolve(is_head=True).resources["TPU"] == 0
        assert services.get_node_ip_address() in ("127.0.0.1", "::1")
    assert (contacted_addresses, dict(os.environ)) == ([], initial_environment)


@pytest.mark.skipif(sys.platform == "win32", reason="Ray has no clusters of several nodes on Windows")
@run_in_child_process
def test_run_on_ray_matches_local_run_and_survives_worker_crashes(
    expected_files, tmp_path, tmp_path_factory, monkeypatch
):
    from ray.cluster_utils import Cluster

    from crispseg.kernels.jit import get_cache_directory

    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]), os.pathsep)
    monkeypatch.setenv("CRISPSEG_CACHE", str((get_cache_directory() or tmp_path).parent))
    with isolate_ray_processes(tmp_path_factory.mktemp("home")):
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            cluster.add_node(num_cpus=1)
            assert main([*COMMAND, "-o", "ray", "--cluster", cluster.address]) == 0
            tasks = create_tasks(tmp_path, ["wait", "wait", "crash once", "d", "crash", "invalid", "g"])
            outcome = run_tasks(copy_uppercase_on_node, tasks, tmp_path / "out", {}, cluster=cluster.address)
        finally:
            cluster.shutdown()
    assert read_files(Path("ray")) == expected_files
    assert outcome.failed == {tasks[4]: WORKER_CRASH_MESSAGE, tasks[5]: "Invalid text=."}
    assert len(set(outcome.done.values())) == 2
    expected = {"0.out": b"WAIT", "1.out": b"WAIT", "2.out": b"CRASH ONCE", "3.out": b"D", "6.out": b"G"}
    assert read_files(tmp_path / "out") == expected


@run_in_child_process
def test_run_on_ray_starts_and_stops_local_cluster(expected_files):
    assert main([*COMMAND, "-o", "ray", "--cluster", "local", "--workers", "1"]) == 0
    assert read_files(Path("ray")) == expected_files
    assert not ray.is_initialized()
