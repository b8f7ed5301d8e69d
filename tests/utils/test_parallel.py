import os
import sys

import pytest

from crispseg.utils import parallel


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000\n"}, 64),
        ({"cpu.max": "200000 100000\n"}, 2),
        ({"cpu.max": "250000 100000\n"}, 3),
        ({"cpu.max": "10000 100000\n"}, 1),
        ({"cpu.max": "12800000 100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 64),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "50000\n"}, 4),
    ],
)
def test_get_cpu_count_respects_quota_and_affinity(tmp_path, monkeypatch, files, expected):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(parallel, "_CGROUP_DIRECTORY", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)))
    monkeypatch.setattr("multiprocessing.parent_process", lambda: None)
    assert parallel.get_cpu_count() == parallel.get_default_thread_count() == expected


@pytest.mark.parametrize("thread_count", [1, 3, 20])
def test_map_parallel_preserves_order(thread_count):
    assert parallel.map_parallel(lambda part: part**2, 7, thread_count) == [0, 1, 4, 9, 16, 25, 36]


@pytest.mark.parametrize("failing_part", [0, 6])
def test_map_parallel_propagates_errors(failing_part):
    with pytest.raises(ZeroDivisionError):
        parallel.map_parallel(lambda part: 1 / (part - failing_part), 7, 3)
