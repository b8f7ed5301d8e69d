import pytest

from crispseg import CRF, InputError
from crispseg.crf.parsing import NO_CRF, parse_crf, parse_fixed_crf


def test_parse_crf_accepts_every_form(tmp_path):
    crf, path = CRF.preset("psa"), tmp_path / "crf.json"
    crf.save(path)
    assert [parse_crf(spec) for spec in (crf, "PSA", path, str(path))] == [crf] * 4
    assert [parse_crf(spec) for spec in (None, "auto", "None")] == [None, None, NO_CRF]


@pytest.mark.parametrize("spec", ["missing.json", "", ".", 5])
def test_parse_crf_lists_the_valid_values(spec):
    with pytest.raises(InputError, match=r"auto, none or a preset.*deeplab"):
        parse_crf(spec)


def test_parse_fixed_crf_refuses_automatic_settings():
    with pytest.raises(InputError, match="choose_crf"):
        parse_fixed_crf("auto")
