import json

from hypothesis import given
from hypothesis import strategies as st

from crispseg import CRF, Affinity, Balance, Contrast, KeepArea, LookAlikes, ObjectCues, Refiner, Superpixels
from crispseg.crf.terms import TERMS
from crispseg.tuning.space import SearchSpace, create_optional_terms
from tests.tuning.helpers import WEAK_CRF

ALL_TERMS_CRF = CRF(
    [
        Refiner(),
        *WEAK_CRF.terms,
        LookAlikes((5, 6), 15, 2),
        Balance(9, 2),
        KeepArea(9),
        Contrast(0.6, 10),
        Affinity(),
        Superpixels(floor=1),
        ObjectCues((1, 2, 3), min_score=0.9),
    ]
)


def test_space_starts_at_origin_and_varies_every_term_type():
    assert {type(term) for term in ALL_TERMS_CRF.terms} == set(TERMS.values())
    space = SearchSpace(ALL_TERMS_CRF, (0.0,) * 3)
    assert space.create_crf(space.origin) == ALL_TERMS_CRF
    lowest = space.create_crf({name: low for name, (low, _) in space.ranges.items()})
    assert all(scaled != term for scaled, term in zip(lowest.terms, ALL_TERMS_CRF.terms, strict=True))


@given(st.randoms(use_true_random=False))
def test_every_point_gives_serializable_settings(random):
    optional_terms = create_optional_terms(["contrast", "keep-area"], WEAK_CRF)
    for space in (SearchSpace(ALL_TERMS_CRF, (1.0, 0, -1)), SearchSpace(WEAK_CRF, (0.0,), optional_terms)):
        point = {name: random.choice([*bounds, random.uniform(*bounds)]) for name, bounds in space.ranges.items()}
        crf = space.create_crf(point)
        assert CRF.from_dict(json.loads(json.dumps(crf.to_dict()))) == crf
