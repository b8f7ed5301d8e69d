import numpy as np

from crispseg.backends.cpu import buffer_pool


def test_buffer_is_reused_only_after_last_view_is_freed():
    buffer_pool._buffer_pool.idle_blocks.clear()
    view = buffer_pool.empty((1 << 18,))[5:].reshape(-1, 1).T
    address = buffer_pool.get_address(view) - 20
    other = buffer_pool.empty((1 << 18,))
    assert not np.shares_memory(view, other)
    del view
    assert buffer_pool.get_address(buffer_pool.empty((1 << 18,))) == address


def test_idle_bytes_are_bounded():
    arrays = [buffer_pool.empty((buffer_pool.MAX_IDLE_BYTES // 3,), np.uint8) for _ in range(5)]
    arrays.clear()
    assert 0 < sum(map(len, buffer_pool._buffer_pool.idle_blocks.values())) <= buffer_pool.MAX_IDLE_BYTES
