from crispseg.utils.cache import LRUCache


def test_lru_cache_evicts_by_count_and_size():
    cache, built = LRUCache(max_items=3, max_size=10), []
    for key, size in ["a4", "b4", "a4", "c4", "a4", "b4", ("x", 11), "a4", "d1", "e1", "b4"]:
        assert cache.get(key, int(size), lambda key=key: built.append(key) or key) == key
    assert "".join(built) == "abcbxdeb"
