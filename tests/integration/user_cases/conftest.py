import pytest

from crispseg import refine


@pytest.fixture
def base_labels(scene):
    """The labels of the scene's probabilities under the automatic settings."""
    labels = refine(scene.image, probs=scene.probs).labels
    assert (labels == scene.truth).mean() >= 0.99
    return labels
