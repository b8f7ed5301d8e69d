"""`CRF` as a value: its checks, its presets and its JSON form."""

import dataclasses
import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from crispseg import CRF, Appearance, InputError, Smoothness, refine

VERSION_1_JSON = """{"format": "crispseg-crf", "version": 1, "iterations": 7, "temperature": 2.0, "bias": [0, 0.5],
    "terms": [
    {"kind": "smoothness", "compatibility": null, "normalization": "after", "sigma": [1.0, 2.0], "weight": 3.0},
    {"kind": "appearance", "compatibility": [[0, 1], [2, 0]], "normalization": "symmetric", "sigma": 40.0,
     "color_sigma": [3.0, 4.0, 5.0], "weight": 6.0}]}"""
CUSTOM_CRF = CRF(
    [Smoothness((1, 2), 3, normalization="after"), Appearance(40, (3, 4, 5), 6, compatibility=[[0, 1], [2, 0]])],
    iterations=7,
    temperature=2,
    bias=(0, 0.5),
)


@pytest.mark.parametrize(
    ("name", "smoothness", "appearance", "iterations"),
    [
        ("pydensecrf", (3, 3), (80, 13, 10), 5),
        ("deeplab", (1, 3), (67, 3, 4), 10),
        ("psa", (3, 3), (80, 13, 10), 10),
        ("irn", (3, 3), (50, 5, 10), 10),
        ("cutler", (3, 7), (50, 5, 10), 10),
        ("stego", (1, 3), (67, 3, 4), 10),
        ("manga", (1, 3), (23, 7, 20), 5),
    ],
)
def test_presets_match_published_settings(name, smoothness, appearance, iterations):
    mode = {"normalization": "none" if name == "manga" else "symmetric"}
    expected = CRF([Smoothness(*smoothness, **mode), Appearance(*appearance, **mode)], iterations)
    assert CRF.preset(name) == CRF.preset(name.upper()) == expected


@pytest.mark.parametrize("name", ["irn", "psa", "deeplab"])
def test_presets_recover_the_scene(scene, name):
    result = refine(scene.image, probs=scene.probs, crf=name)
    assert_array_equal(result.labels, scene.truth)
    assert result.crf == CRF.preset(name)


def test_reported_crf_reproduces_result(scene):
    result = refine(scene.image, probs=scene.probs)
    repeated = refine(scene.image, probs=scene.probs, crf=CRF.from_dict(result.crf.to_dict()))
    assert_array_equal(repeated.probs, result.probs)


def test_settings_are_frozen_and_hashable():
    arrays = Appearance(np.float32(40), np.array([3, 4, 5]), np.int64(6), compatibility=np.array([[0, 1], [2, 0]]))
    assert {arrays} == {CUSTOM_CRF.terms[1]}
    assert CUSTOM_CRF.replace(iterations=np.int64(2)).iterations == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        CUSTOM_CRF.iterations = 3


def test_temperature_and_bias_act_on_the_logits(scene):
    odds = scene.probs**0.5 * np.exp([0, 1, -1])[:, None, None]
    for crf in (CRF([], temperature=2, bias=(0, 1, -1)), CRF([Smoothness(1, 1)], 0, 2, (0, 1, -1))):
        result = refine(scene.image, probs=scene.probs, crf=crf, exact=True)
        assert_allclose(result.probs, odds / odds.sum(axis=0), atol=1e-6)
        assert_array_equal(result.before, scene.rough)


def test_default_compatibility_is_potts(scene):
    terms = Appearance(9, 9, 2), Appearance(9, 9, 2, compatibility=1 - np.eye(3))
    assert_allclose(*(refine(scene.image, probs=scene.probs, crf=CRF([t]), exact=True).probs for t in terms), atol=1e-5)


@pytest.mark.parametrize("crf", [CUSTOM_CRF, CRF([]), *map(CRF.preset, CRF.presets())])
def test_crf_save_load_round_trip(crf, tmp_path):
    crf.save(tmp_path / "crf.json")
    assert CRF.load(str(tmp_path / "crf.json")) == crf
    assert [path.name for path in tmp_path.iterdir()] == ["crf.json"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_load_reads_version_1_in_any_encoding(tmp_path, encoding):
    (tmp_path / "crf.json").write_text(VERSION_1_JSON, encoding=encoding, newline="\r\n")
    assert CRF.load(tmp_path / "crf.json") == CUSTOM_CRF


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "other"}, "crispseg-crf"),
        ({"version": 2}, "version 2.*upgrade"),
        ({"iteration": 3}, "no setting 'iteration'"),
        ({"terms": None}, "terms cannot be None"),
        ({"terms": [{"kind": "magic"}]}, "smoothness, appearance"),
        ({"terms": [{"kind": "smoothness", "sigma": 1}]}, "needs a value for weight"),
        ({"terms": [{"kind": "smoothness", "sigma": 1, "weight": float("nan")}]}, "weight cannot be nan"),
        ({"self": 1}, "no setting 'self'"),
    ],
)
def test_load_error_names_file_and_cause(tmp_path, changes, message):
    (tmp_path / "crf.json").write_text(json.dumps(json.loads(VERSION_1_JSON) | changes))
    with pytest.raises(InputError, match=rf"crf\.json.*{message}"):
        CRF.load(tmp_path / "crf.json")


@pytest.mark.parametrize("content", [None, b"", b"[]", b'{"format": ', b"\x89PNG\r\n"])
def test_load_refuses_file_without_settings(tmp_path, content):
    if content is not None:
        (tmp_path / "crf.json").write_bytes(content)
    with pytest.raises(InputError, match="Cannot read CRF settings from"):
        CRF.load(tmp_path / "crf.json")


@pytest.mark.parametrize(
    ("create_settings", "message"),
    [
        (lambda: Smoothness(0, 1), "sigma cannot be 0"),
        (lambda: Smoothness((1, -2), 1), "sigma cannot be -2"),
        (lambda: Smoothness((), 1), "sigma cannot be"),
        (lambda: Smoothness(1, np.inf), "weight cannot be inf"),
        (lambda: Smoothness(1), "needs a value for weight"),
        (lambda: Smoothness(1, 1, 1), r"too many values.*sigma, weight.*by name"),
        (lambda: Smoothness(1, 1, compat=3), "no setting 'compat'"),
        (lambda: Smoothness(1, 1, normalization="both"), "'symmetric', 'before', 'after' or 'none'"),
        (lambda: Smoothness(1, 1, compatibility=[[0, 1]]), "square"),
        (lambda: Appearance(1, "wide", 1), "color_sigma cannot be 'wide'"),
        (lambda: CRF(Smoothness(1, 1)), "terms cannot be"),
        (lambda: CRF("psa"), "terms cannot be"),
        (lambda: CRF([], iterations=-1), "iterations cannot be -1"),
        (lambda: CRF([], iterations=2.5), "iterations cannot be 2.5"),
        (lambda: CRF([], temperature=0), "temperature cannot be 0"),
        (lambda: CUSTOM_CRF.replace(iterations=-1), "iterations cannot be -1"),
        (lambda: CRF.preset("voc"), "The presets are.*deeplab"),
    ],
)
def test_constructors_refuse_invalid_settings(create_settings, message):
    with pytest.raises(InputError, match=message):
        create_settings()


@pytest.mark.parametrize(
    ("crf", "message"),
    [
        (CRF([Smoothness((1, 1, 1), 1)]), "sigma has 3 values.*2 spatial axes"),
        (CRF([Smoothness(1, 1, compatibility=np.eye(2))]), "compatibility covers 2 labels"),
        (CRF([Appearance(1, 1e-6, 1)]), "color_sigma is too small"),
        (CRF([], bias=(0, 1)), "bias covers 2 labels"),
        (Smoothness(1, 1), "crf= must be a CRF"),
        ("settings.json", "no preset"),
    ],
)
def test_refine_refuses_settings_that_do_not_fit_input(scene, crf, message):
    with pytest.raises(InputError, match=message):
        refine(scene.image, probs=scene.probs, crf=crf)
