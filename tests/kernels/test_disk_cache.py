import errno
import sys

import pytest

from crispseg.kernels import disk_cache, jit


def add_one(value):
    return value + 1


def run_kernel():
    """Run a new instance of the kernel, as a new process would, and return whether it was loaded from the cache."""
    dispatcher = jit.Kernel(add_one)[""]
    assert dispatcher(41) == 42
    return bool(dispatcher.stats.cache_hits)


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


DAMAGE = {
    "empty": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: bytes(len(data)),
    "foreign": lambda data: b"not a pickle",
}


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setattr(jit, "get_cache_directory", lambda: tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        *(
            pytest.param(pattern, DAMAGE[name], id=f"{pattern}-{name}")
            for pattern in ("*.nbi", "*.nbc")
            for name in DAMAGE
        ),
        # These two leave a valid pickle.
        pytest.param("*.nbi", lambda data: data.replace(b".1.nbc", b"/1.nbc"), id="data-file-name"),
        pytest.param("*.nbc", lambda data: flip_bit(data, len(data) // 4), id="machine-code"),
    ],
)
def test_damaged_cache_file_is_rebuilt(cache_directory, pattern, damage):
    assert not run_kernel()
    (path,) = cache_directory.rglob(pattern)
    path.write_bytes(damage(path.read_bytes()))
    assert [run_kernel(), run_kernel()] == [False, True]


def test_kernel_runs_when_disk_is_full(cache_directory, monkeypatch):
    def raise_disk_full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(disk_cache.IndexDataCacheFile, "_open_for_write", raise_disk_full)
    assert [run_kernel(), run_kernel()] == [False, False]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no POSIX permissions")
def test_get_cache_directory_rejects_world_writable_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("CRISPSEG_CACHE", str(tmp_path))
    directory = disk_cache.get_cache_directory.__wrapped__()
    assert directory.parent == tmp_path
    directory.chmod(0o777)
    assert disk_cache.get_cache_directory.__wrapped__() is None
