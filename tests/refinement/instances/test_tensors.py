import numpy as np
import pytest
from scipy import ndimage

from crispseg import refine_instances
from crispseg.refinement.instances import devices

torch = pytest.importorskip("torch")

from tests.backends.simulated_device import record_activity, simulate_device  # noqa: E402

FORMS = {
    "per box": lambda objects: {"probs": objects.create_box_probs(14)[:, None], "boxes": objects.boxes},
    "letterboxed": lambda objects: {"logits": 6 * objects.create_letterboxed_probs(10) - 3},
    "loose": lambda objects: {"masks": np.array([ndimage.distance_transform_edt(~m) <= 5 for m in objects.masks])},
    "nested": lambda objects: {"logits": ndimage.distance_transform_edt(objects.rough_masks[1]) - [[[0.5]], [[12]]]},
}


@pytest.fixture(params=["cpu", "simulated", "simulated, large", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    if request.param != "simulated":
        monkeypatch.setattr(devices, "_MAX_COPIED_CELLS", 0)
    if request.param.startswith("simulated"):
        with simulate_device() as simulated_device:
            yield simulated_device
    else:
        yield torch.device("cpu") if request.param == "cpu" else request.getfixturevalue("gpu_device")


@pytest.mark.parametrize("form", FORMS)
def test_tensors_give_the_result_of_arrays_on_their_device(objects, form, device):
    arrays = FORMS[form](objects)
    tensors = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
    result = refine_instances(torch.tensor(objects.image, device=device).permute(2, 0, 1), **tensors)
    outputs = result.masks, result.before, result.boxes, result.to_label_image()
    assert [output.dtype for output in outputs] == [torch.bool, torch.bool, torch.int64, torch.int64]
    assert {output.device.type for output in outputs} == {device.type}
    assert (result.masks.cpu().numpy() != refine_instances(objects.image, **arrays).masks).mean() < 1e-4


@pytest.mark.parametrize("max_copied_cells", [0, 1 << 22])
def test_downloads_do_not_grow_with_the_instance_count(objects, monkeypatch, max_copied_cells):
    monkeypatch.setattr(devices, "_MAX_COPIED_CELLS", max_copied_cells)
    counts = []
    with simulate_device() as device:
        for count in (3, 9):
            masks = torch.tensor(objects.rough_masks[[0] * count], device=device)
            with record_activity() as activity:
                refine_instances(objects.image, masks=masks, max_boundary_error=5)
            counts.append(len(activity.downloads))
    assert 0 < counts[1] == counts[0]
