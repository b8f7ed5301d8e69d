from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from crispseg.batch import plan_outputs


@given(st.sets(st.from_regex(r"(x/|X/)?[aA](\.jpg|\.JPG)?\.(jpg|JPG|png|nii\.gz)", fullmatch=True), max_size=12))
def test_plan_outputs_gives_distinct_paths(names):
    outputs = plan_outputs([Path("in", name) for name in sorted(names)], Path("in"), Path("out"))
    assert len({str(path).lower() for path in outputs}) == len(names)
