"""crispseg export"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag, print_message
from crispseg.cli.predict import load_model
from crispseg.utils.errors import InputError


def export(
    model: str, /, *, out: Annotated[Path, Parameter(alias="-o")] = Path("model.onnx"), force: ForceFlag = False
) -> None:
    """Export a model's network to ONNX, and verify it with onnxruntime.

    The graph maps `images`, (B, C, H, W) floats in 0..1 of any size, to `logits`, (B, L, H, W).

    Parameters
    ----------
    model
        A model directory or name, as for `predict`.
    out
        The file to write, ending in .onnx.
    """
    if out.suffix.lower() != ".onnx":
        raise InputError(f"--out must end in .onnx, but is {out}.")
    segmenter = load_model(model, device="cpu")
    difference = segmenter.export_onnx(out, force=force)
    if segmenter.crf is not None:
        print_message("Note: the file contains only the network, without the model's CRF.")
    if preprocessing := segmenter.preprocessing.model_dump(exclude_defaults=True, exclude={"window"}):
        print_message(f"Note: the graph's input must first be preprocessed with {preprocessing}.")
    print(f"Wrote {out}. Its logits are within {difference:.1g} of torch's.")
