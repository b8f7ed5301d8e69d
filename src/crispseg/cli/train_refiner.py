"""crispseg train-refiner"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from crispseg.cli.common import ForceFlag, show_progress
from crispseg.cli.data_options import NO_DATA_OPTIONS, DataOptions, open_dataset_from_options
from crispseg.crf.model import CRF
from crispseg.crf.terms import Refiner
from crispseg.io import read_image
from crispseg.io.filenames import IMAGE_SUFFIXES
from crispseg.io.pairing import list_files
from crispseg.refiner.weights import compute_digest
from crispseg.utils.errors import InputError, require_extra
from crispseg.utils.output_guard import protect_outputs

_POSITIVE = Parameter(validator=validators.Number(gte=1))


def train_refiner(
    data: Path,
    /,
    *,
    out: Annotated[Path, Parameter(alias="-o")] = Path("refiner.npz"),
    from_scratch: Annotated[bool, Parameter(negative=(), show_default=False)] = False,
    split: str | None = None,
    steps: Annotated[int | None, _POSITIVE] = None,
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0,
    device: str = "auto",
    force: ForceFlag = False,
    data_options: DataOptions = NO_DATA_OPTIONS,
) -> None:
    """Fine-tune the learned refiner on your labeled images. Run the same command again to resume.

    Parameters
    ----------
    data
        A labeled data set, or with --from-scratch a directory of unlabeled photos.
    out
        The weights file to write. Settings that use it are written beside it, with the suffix .json.
    from_scratch
        Train new weights on synthetic scenes, by the recipe of the shipped weights.
    split
        The split to train on. By default that is train, or every image if there is no such split.
    steps
        The number of optimizer steps, if not the recipe's.
    seed
        The seed of the initial weights and of all samples.
    device
        auto, cpu, cuda or mps.
    """
    with require_extra("refiner", "Training the refiner"):
        from crispseg.nn.devices import disable_malloc_trimming, resolve_device
        from crispseg.refiner.training import loop
        from crispseg.refiner.training.sources import NamedImage, create_photo_bank

    if out.suffix != ".npz":
        raise InputError(f"--out must end in .npz, but it is {out}.")
    torch_device, settings_path = resolve_device(device), out.with_suffix(".json")
    recipe = loop.Recipe() if from_scratch else loop.FINE_TUNING_RECIPE
    recipe = replace(recipe, seed=seed, step_count=steps or recipe.step_count)
    images: Iterator[NamedImage]
    if from_scratch:
        paths, ignore_index = list_files(data, IMAGE_SUFFIXES), None
        images = ((path.name, read_image(path), None) for path in paths)
    else:
        dataset = open_dataset_from_options(data, data_options, split)
        paths, ignore_index = list(dataset.files), dataset.labels.ignore
        images = iter(dataset.split("train") if split is None and "train" in dataset.splits else dataset)
    disable_malloc_trimming()
    with protect_outputs([out, settings_path], paths, force=force), show_progress("Training") as report_progress:
        photos, data_record = create_photo_bank(images, ignore_index, torch_device)
        score = loop.train_refiner(photos, out, recipe, data_record, torch_device, report_progress)
        CRF((Refiner(weights=str(out.resolve()), sha256=compute_digest(out)),)).save(settings_path)
    print(f"Mean IoU on new samples of the training images: {score.before} before, {score.after} after refinement.")
    print(f"Wrote {out}. Check it on other images with: crispseg evaluate DATA --crf {settings_path}")
