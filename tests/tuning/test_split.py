from hypothesis import given
from hypothesis import strategies as st

from crispseg.tuning.split import split_images


@given(st.lists(st.sampled_from("abcdef"), min_size=2).filter(lambda groups: len(set(groups)) > 1), st.integers(0, 99))
def test_split_covers_all_images_and_divides_no_group(groups, seed):
    tuning_indices, holdout_indices = split_images(list(map(str, range(len(groups)))), groups, 1 / 3, seed)
    assert sorted(tuning_indices + holdout_indices) == list(range(len(groups)))
    assert {groups[index] for index in tuning_indices}.isdisjoint(groups[index] for index in holdout_indices)


def test_named_holdout_removes_related_tuning_images():
    assert split_images(["a1", "a2", "b1"], ["a", "a", "b"], ["a1"], 0) == ([2], [0])


@given(st.integers(0, 99))
def test_dominant_group_is_not_held_out(seed):
    assert split_images(list("0123456789"), list("aaaaaaaaab"), 1 / 3, seed).holdout_indices == [9]
