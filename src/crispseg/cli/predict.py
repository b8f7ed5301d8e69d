"""The `predict` command."""

import atexit
import gc
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from cyclopts import Parameter, validators

from crispseg.cli.common import ForceFlag, print_message, show_progress
from crispseg.cli.detection_options import parse_aliases
from crispseg.cli.directory_options import (
    DEFAULT_DIRECTORY_OPTIONS,
    DirectoryOptions,
    get_default_output,
    is_image_directory,
    report_outcome,
    resolve_output_file,
)
from crispseg.utils.errors import InputError

if TYPE_CHECKING:
    import numpy as np

    from crispseg.segmenter import Segmenter

_MAX_LISTED_CLASSES = 8


def predict(
    image: Path,
    /,
    *,
    model: Annotated[str | None, Parameter(alias="-m")] = None,
    out: Annotated[Path | None, Parameter(alias="-o")] = None,
    overlay: Path | None = None,
    save_logits: Path | None = None,
    force: ForceFlag = False,
    crf: str | None = None,
    detector: str | None = None,
    alias: Annotated[tuple[str, ...], Parameter(show_default=False, negative=())] = (),
    max_side: Annotated[int | None, Parameter(validator=validators.Number(gte=0))] = None,
    window: Annotated[int | None, Parameter(validator=validators.Number(gte=32))] = None,
    device: str | None = None,
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto",
    directory_options: DirectoryOptions = DEFAULT_DIRECTORY_OPTIONS,
) -> None:
    """Segment an image, or every image in a directory, with a network.

    Parameters
    ----------
    image
        An image, or a directory of them. For a directory, the outputs are directories too.
    model
        A directory from `crispseg train`, a directory of a transformers or torchvision model, torchvision/NAME, or
        OWNER/NAME on the Hugging Face Hub. The default is a DeepLabV3 for people, animals, vehicles and furniture.
    out
        The mask to write. The default is NAME-mask.png, or the directory NAME-masks, in the working directory.
    overlay
        Also write an image of the mask drawn over the input.
    save_logits
        Also write the logits, as a float16 .npy file at the network's input size, for refine and evaluate.
    crf
        Refine with `auto`, a preset or a settings file; or `none`. The default is the model's own CRF, if any.
    detector
        Pass this detector's objects to the CRF: a directory, torchvision/NAME or OWNER/NAME; or `none`. The default
        is the model's own detector, if any.
    alias
        CLASS=LABEL maps a detector class to a label with another name, as in truck=Car. Repeatable.
    max_side
        Downscale images to this longer side for the network; 0 disables that. The default is the training value.
    window
        Process large images in overlapping windows with this side length.
    device
        cpu, cuda or mps. The default is the GPU, if there is one.
    precision
        auto is fp32. bf16 and fp16 can be faster, and change some labels.
    """
    from crispseg.batch.prediction import predict_directory, predict_file
    from crispseg.crf.parsing import NO_CRF, parse_crf
    from crispseg.io.writing import get_default_mask_suffix
    from crispseg.utils.output_guard import protect_outputs

    if not image.exists():
        raise InputError(f"{image} does not exist. Expected an image, or a directory of images.")
    crf_override: dict[str, Any] = {}
    if crf is not None:
        settings = parse_crf(crf)
        crf_override["crf"] = None if settings is NO_CRF else settings or "auto"
    sizes = ({} if max_side is None else {"max_side": max_side or None}) | ({"window": window} if window else {})
    out, aliases = out or get_default_output(image), parse_aliases(alias)

    def load_segmenter(device: str | None) -> "Segmenter":
        segmenter = load_model(model, device, precision)
        segmenter = segmenter.replace(preprocessing=segmenter.preprocessing.model_copy(update=sizes), **crf_override)
        return _attach_detector(segmenter, detector, aliases, crf_override)

    if is_image_directory(image):
        # The workers of a cluster move the model to their own devices.
        segmenter = load_segmenter("cpu" if directory_options.cluster else device)
        start_time = time.perf_counter()
        with show_progress("Images") as progress:
            outcome = predict_directory(
                segmenter,
                image,
                out,
                overlay=overlay,
                save_logits=save_logits,
                device=device,
                force=force,
                progress=progress,
                **vars(directory_options),
            )
        report_outcome(outcome, out, time.perf_counter() - start_time)
        return
    out = resolve_output_file(out, image, get_default_mask_suffix(image))
    overlay = overlay and resolve_output_file(overlay, image, ".jpg")
    save_logits = save_logits and resolve_output_file(save_logits, image, ".npy")
    outputs = [path for path in (out, overlay, save_logits) if path]
    with protect_outputs(outputs, [image], force=force):  # Refuses before the model is loaded.
        segmenter = load_segmenter(device)
        ids = predict_file(segmenter, image, out, overlay, save_logits)
    print_message(_format_class_fractions(ids, segmenter.labels.names))
    print(f"Wrote {', '.join(map(str, outputs))}")


def _attach_detector(
    segmenter: "Segmenter", source: str | None, aliases: dict[str, str | None], crf_override: dict[str, Any]
) -> "Segmenter":
    from crispseg.segmenter import Detector

    is_crf_disabled = crf_override == {"crf": None}
    if source is not None and source.lower() != "none":
        if is_crf_disabled:
            raise InputError("A detector acts through the CRF, so --detector cannot be combined with --crf none.")
        updated = segmenter.with_detector(Detector.load(source, aliases=aliases, device=segmenter.device))
    else:
        detector = None if source or is_crf_disabled else segmenter.detector
        if aliases and detector is None:
            raise InputError("--alias renames a detector's classes, but there is no detector. Add --detector.")
        updated = segmenter.replace(
            detector=detector and detector.replace(aliases=detector.aliases | aliases), **crf_override
        )
    if updated.crf == "auto" and segmenter.crf not in ("auto", None):
        print_message("Note: the model's CRF was fitted with its detector, so automatic CRF settings are used instead.")
    return updated


def _format_class_fractions(ids: "np.ndarray", names: Sequence[str]) -> str:
    """List the largest classes with their fractions of the image."""
    import numpy as np

    fractions = np.bincount(ids.ravel(), minlength=len(names))[: len(names)] / ids.size
    items = [f"{names[label]} {fractions[label]:.1%}" for label in (-fractions).argsort() if fractions[label]]
    return ", ".join(items[:_MAX_LISTED_CLASSES]) + (", ..." if len(items) > _MAX_LISTED_CLASSES else "")


def load_model(
    source: str | None, device: str | None = None, precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
) -> "Segmenter":
    """Load the model that --model names, or the default model with a message."""
    with _suspend_garbage_collection():
        from crispseg.nn.devices import disable_malloc_trimming
        from crispseg.segmenter import Segmenter
        from crispseg.segmenter.external import DEFAULT_MODEL

        disable_malloc_trimming()
        if source is None:
            print_message(
                f"Using {DEFAULT_MODEL}, which predicts PASCAL VOC's 20 classes. Choose another with --model."
            )
        return Segmenter.load(source, device=device, precision=precision)


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Exclude the million long-lived objects that importing torch creates from garbage collection."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # If a program calls `main`, Triton would report frozen objects as leaks.
