import gc
import tracemalloc
from itertools import count, islice, repeat

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from crispseg import InputError, refine, refine_video
from tests.refinement.video.clips import create_clip, create_texture, jitter_masks


def stack_labels(frames, **arguments):
    return np.stack([result.labels for result in refine_video(frames, **arguments)])


def count_flicker(masks, truth):
    return np.count_nonzero((masks[1:] != masks[:-1]) & (truth[1:] == truth[:-1]))


@pytest.mark.parametrize("speed", [0, 3])
def test_flicker_halves_and_accuracy_rises(speed):
    frames, truth = create_clip(20, speed)
    masks = jitter_masks(truth)
    labels = stack_labels(frames, labels=masks, crf="none")
    assert count_flicker(labels, truth) < 0.5 * count_flicker(masks, truth)
    assert np.count_nonzero(labels != truth) < 0.5 * np.count_nonzero(masks != truth)


@pytest.mark.parametrize("lookahead", [0, 6])
@pytest.mark.parametrize(("speed", "radius"), [(3, 14), (30, 14), (11, 2)])
def test_exact_masks_do_not_lag_behind_motion(lookahead, speed, radius):
    frames, truth = create_clip(8, speed, radius=radius)
    labels = stack_labels(frames, labels=truth, crf="none", lookahead=lookahead)
    assert np.count_nonzero(labels != truth) <= 0.01 * truth.sum()


def test_lasting_label_change_is_followed_at_once():
    frames, truth = create_clip(20, speed=0)
    masks = truth * np.repeat([1, 2], 10).astype(np.uint8)[:, None, None]
    assert_array_equal(stack_labels(frames, labels=masks, crf="none"), masks)


@pytest.mark.parametrize("lookahead", [0, 6])
def test_missed_object_is_restored_with_its_id(lookahead):
    frames, truth = create_clip()
    masks = np.where(truth, np.int16(300), np.int16(-2))
    masks[7] = -2
    labels = stack_labels(frames, labels=masks, lookahead=lookahead)
    assert labels.dtype == np.int16
    assert np.count_nonzero((labels[7] == 300) != truth[7]) < 0.1 * truth[7].sum()


def test_shots_are_refined_independently():
    shots = [create_clip(5, seed=0), create_clip(2, seed=1, speed=0), create_clip(4, shape=(48, 64))]
    shots = [(frames, jitter_masks(truth)) for frames, truth in shots]
    frames, masks = ([entry for shot in shots for entry in shot[index]] for index in range(2))
    results = list(refine_video(frames, labels=masks, crf="none"))
    assert [index for index, result in enumerate(results) if result.is_scene_cut] == [5, 7]
    expected = [labels for frames, masks in shots for labels in stack_labels(frames, labels=masks, crf="none")]
    for result, labels in zip(results, expected, strict=True):
        assert_array_equal(result.labels, labels)


def test_one_frame_equals_refine(scene):
    (result,), expected = refine_video([scene.image], probs=[scene.probs]), refine(scene.image, probs=scene.probs)
    assert_array_equal(result.labels, expected.labels)
    assert_array_equal(result.before, expected.before)
    assert (result.crf, result.changed) == (expected.crf, expected.changed)


@pytest.mark.parametrize("lookahead", [0, 3])
def test_endless_stream_is_read_only_up_to_the_lookahead(scene, lookahead):
    read_count = count()
    frames = (scene.image for _ in read_count)
    next(refine_video(frames, labels=repeat(scene.rough), lookahead=lookahead))
    assert next(read_count) == lookahead + 1


def test_reused_buffers_and_thread_count_change_nothing():
    frames, truth = create_clip()
    masks = jitter_masks(truth)

    def reuse_buffer(arrays):
        buffer = np.empty_like(arrays[0])
        for array in arrays:
            buffer[...] = array
            yield buffer

    actual = stack_labels(reuse_buffer(frames), labels=reuse_buffer(masks), threads=3)
    assert_array_equal(actual, stack_labels(frames, labels=masks, threads=1))


def test_memory_is_constant(scene):
    results = refine_video(repeat(scene.image), labels=repeat(scene.rough), crf="none")
    next(results)
    sizes = []
    tracemalloc.start()
    try:
        for _ in range(2):
            assert sum(1 for _ in islice(results, 100)) == 100
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100 * scene.rough.nbytes / 4


def test_nodata_pixels_keep_their_labels():
    frames, truth = create_clip(5, speed=0)
    masks, nodata = truth.copy(), np.indices(truth.shape[1:])[0] < 32
    masks[2] = False
    assert_array_equal(stack_labels(frames, labels=masks, nodata=nodata, crf="none")[2], truth[2] & ~nodata)


def test_detected_letterbox_holds_for_an_unclear_frame():
    frames, truth = create_clip(8, speed=0, shape=(48, 96))
    probs = np.pad(0.1 + 0.8 * truth, [(0, 0), (24, 24), (0, 0)])
    probs[7] = create_texture((96, 96), 5)[..., 0] / 255
    last = list(refine_video(frames, probs=probs, crf="none"))[7]
    assert_array_equal(last.before, probs[7, 24:72] > 0.5)


def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    frames, truth = create_clip(4)
    logits = np.stack([~truth, truth], 1).astype(np.float32) * 5 - 2
    results = list(refine_video(torch.tensor(frames).permute(0, 3, 1, 2), logits=torch.tensor(logits)))
    assert results[0].labels.dtype == torch.int64
    assert_array_equal(torch.stack([result.labels for result in results]), stack_labels(frames, logits=logits))


def test_no_frames_give_no_results():
    assert list(refine_video([], labels=[])) == []


@pytest.mark.parametrize(("frame_count", "mask_count"), [(3, 4), (4, 3)])
def test_different_counts_raise_after_the_complete_frames(frame_count, mask_count):
    frames, truth = create_clip(4)
    with pytest.raises(InputError, match=f"{frame_count} frames, but labels= has {mask_count}"):
        refine_video(frames[:frame_count], labels=truth[:mask_count])
    results = refine_video(iter(frames[:frame_count]), labels=iter(truth[:mask_count]), crf="none")
    assert len(list(islice(results, 3))) == 3
    with pytest.raises(InputError, match="counts differ"):
        next(results)


def test_invalid_frame_is_named():
    frames, truth = create_clip(3)
    probs = truth.astype(np.float32)
    probs[2, 0, 0] = np.nan
    with pytest.raises(InputError, match=r"Frame 2: .*NaN"):
        list(refine_video(frames, probs=probs))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames": "clip.mp4"}, "is a path"),
        ({"labels": np.zeros((8, 8))}, "Call refine for a single image"),
        ({"labels": None}, "exactly one"),
        ({"lookahead": -1}, "at least 0"),
        ({"lookahead": 1000}, "at most 30"),
    ],
)
def test_invalid_arguments_raise_at_the_call(arguments, message):
    with pytest.raises(InputError, match=message):
        refine_video(**{"frames": np.zeros((2, 8, 8, 3)), "labels": np.zeros((2, 8, 8))} | arguments)
