from crispseg.data import open_dataset, survey
from crispseg.data.montage import draw_montage
from tests.data.helpers import create_dataset_directory, create_mask


def test_draw_montage_includes_rare_class(tmp_path):
    masks = [create_mask() % 2 for _ in range(9)]
    masks[7] = create_mask()
    dataset = open_dataset(
        create_dataset_directory(tmp_path, masks), classes={"a": [0, 0, 0], "b": [0, 255, 0], "c": [255, 0, 255]}
    )
    montage = draw_montage(dataset, survey(dataset), 2)
    assert (montage[:280] == (255, 0, 255)).all(-1).sum() > 300
