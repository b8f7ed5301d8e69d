import tracemalloc

import numpy as np
import pytest

from crispseg import CRF, Affinity, Contrast, InputError, refine
from crispseg.backends.cpu import buffer_pool
from crispseg.io import read_image, read_mask
from crispseg.io.lazy_array import LazyArray
from crispseg.tiling import refine_file, refine_tiled, refiner
from crispseg.tiling.memory_limit import compute_array_budget, divide_memory_limit, parse_size
from crispseg.tiling.tile_grid import TileGrid
from tests.tiling.helpers import create_blob_sample


@pytest.mark.parametrize("noise_amplitude", [0, 120])
def test_refine_tiled_keeps_memory_limit_with_mapped_files(scene, tmp_path, noise_amplitude):
    """With noise, hardly any two pixels share a lattice vertex."""
    noise_image = np.random.default_rng(0).integers(0, noise_amplitude + 1, (480, 768, 3), np.uint8)
    np.save(tmp_path / "image.npy", np.tile(scene.image // 2, (20, 24, 1)) + noise_image)
    np.save(tmp_path / "probs.npy", np.tile(scene.probs, (1, 20, 24)))
    image, probs = (np.load(tmp_path / name, mmap_mode="r") for name in ("image.npy", "probs.npy"))
    expected = refine(image, probs=probs, crf="short-range")
    buffer_pool._buffer_pool.idle_blocks.clear()  # Buffers from earlier calls would be used without being traced.
    tracemalloc.start()
    try:
        actual = refine_tiled(image, probs=probs, crf="short-range", out=tmp_path / "mask.tif", memory="120MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert actual.tiles > 1
    assert peak < compute_array_budget("120MB")
    assert (read_mask(tmp_path / "mask.tif") == expected.labels).mean() >= 0.999
    assert np.array_equal(actual.labels[3:9, 5:70], read_mask(tmp_path / "mask.tif")[3:9, 5:70])
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        ".crispseg-outputs.jsonl",
        "image.npy",
        "mask.tif",
        "probs.npy",
    ]


@pytest.mark.parametrize("term", [Contrast(0.2, radius=3), Contrast().with_guide(), Affinity((1, 2, 3))])
def test_refine_tiled_keeps_memory_limit_with_neighbor_terms(term):
    image, logits = create_blob_sample((400, 500))
    inputs = {"logits": logits, "crf": CRF([term], 3), "nodata": image[..., 0] < 30}
    refine_tiled(image[:200, :200], logits=logits[:, :200, :200], crf=inputs["crf"], tile=150)
    buffer_pool._buffer_pool.idle_blocks.clear()
    tracemalloc.start()
    try:
        refine_tiled(image, **inputs, memory="160MB")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < compute_array_budget("160MB")


def test_refine_tiled_rejects_memory_limit_below_halo_size():
    image = np.broadcast_to(np.uint8(9), (5000, 5000))
    with pytest.raises(InputError, match="larger memory="):
        refine_tiled(image, logits=np.zeros((2, 50, 50)), crf="psa", memory="10MB")


@pytest.mark.parametrize("text", ["2", "lots", "-1GB", "1,500MB"])
def test_parse_size_rejects_ambiguous_size(text):
    with pytest.raises(InputError, match="4GB"):
        parse_size(text)


def test_refine_tiled_excludes_pruned_labels_from_memory_estimate():
    image, logits = create_blob_sample((300, 400))
    many_logits = np.concatenate([logits[:, 5::10, 5::10], np.full((179, 30, 40), -40, np.float32)])[::-1]
    few_label_result, actual = (
        refine_tiled(image, logits=s, crf="short-range", memory="80MB") for s in (many_logits[-3:], many_logits)
    )
    assert 1 < actual.tiles <= 2 * few_label_result.tiles
    assert (actual.labels == refine(image, logits=many_logits, crf="short-range").labels).mean() >= 0.999


@pytest.mark.parametrize(
    ("size", "expected"), [("2GB", 2 * 10**9), ("500mb", 5 * 10**8), ("1.5 GiB", 3 << 29), (10**7, 10**7)]
)
def test_parse_size_accepts_documented_spellings(size, expected):
    assert parse_size(size) == expected


@pytest.mark.parametrize("use_processes", [False, True])
@pytest.mark.parametrize("worker_count", [2, 3, 8])
def test_divide_memory_limit_keeps_all_workers_within_limit(worker_count, use_processes):
    worker_budget = compute_array_budget(divide_memory_limit("5GB", worker_count, use_processes))
    interpreter_count = 1 + use_processes * worker_count
    assert worker_count * worker_budget + interpreter_count * 400_000_000 == pytest.approx(5e9, abs=100)
    assert divide_memory_limit("500MB", worker_count, use_processes) is None


def test_refine_tiled_rejects_codec_that_exceeds_memory_limit(tmp_path):
    shape, logits = (10_000, 10_000), np.zeros((2, 50, 50))
    undecoded_image = LazyArray.from_loader(shape, np.uint8, lambda: pytest.fail("The image must not be decoded."))
    with pytest.raises(InputError, match=r"Decoding.*memory=700MB"):
        refine_tiled(undecoded_image, logits=logits, memory="500MB")
    with pytest.raises(InputError, match=r"Encoding.*memory=700MB"):
        refine_tiled(np.broadcast_to(np.uint8(9), shape), logits=logits, out=tmp_path / "mask.png", memory="500MB")


def test_refine_file_keeps_memory_limit_with_added_term(tmp_path):
    image, logits = create_blob_sample((200, 240))
    np.save(tmp_path / "image.npy", image)
    np.save(tmp_path / "logits.npy", logits)

    def count_tiles(*added_terms):
        options = {"logits": tmp_path / "logits.npy", "memory": "320MB"}
        adjusted_crf = CRF([*CRF.preset("short-range").terms, *added_terms], 2)
        return refine_file(
            tmp_path / "image.npy", tmp_path / "mask.png", adjust=lambda _: adjusted_crf, **options
        ).tiles

    assert count_tiles() == 1 < count_tiles(Contrast(radius=5))


def test_narrowest_halo_keeps_accuracy(real_data, monkeypatch):
    def plan_narrowest_grid(self, source, crf, halo):
        fraction = min(refiner._HALO_FRACTIONS)
        return TileGrid(source.shape, (2, 3), tuple(int(np.ceil(fraction * size)) for size in halo))

    monkeypatch.setattr(refiner.TiledRefiner, "_plan_grid", plan_narrowest_grid)
    for path in sorted((real_data / "scores/CamVid/val").glob("*.npy"))[::25]:
        image, logits = read_image(real_data / f"CamVid/val/{path.stem}.png"), np.load(path)
        truth = read_mask(real_data / f"CamVid/valannot/{path.stem}.png")
        with pytest.warns(UserWarning, match="narrowed the halo"):
            tiled = refine_tiled(image, logits=logits, tile=180).labels
        untiled = refine(image, logits=logits).labels
        assert np.mean(tiled == untiled) > 0.99
        assert np.mean(tiled == truth) > np.mean(untiled == truth) - 0.001
