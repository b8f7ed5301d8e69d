"""`CRFLayer` and `refine` on tensors, on one CPU thread."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch.nn.functional import cross_entropy, nll_loss

from benchmarks.crf_fcn.plan import PAPER
from benchmarks.suite.case import Case
from benchmarks.suite.terms import (
    BOXES,
    LABEL_COUNT,
    apply_contrast_in_torch,
    compute_agreement,
    create_guide,
    create_inputs,
    refine_with_pydensecrf,
)
from crispseg import CRF, Contrast, refine
from crispseg.nn import CRFLayer
from crispseg.training.layer_settings import create_recipe_crf

DENSE = CRF.preset("pydensecrf")


def run_training_step(
    layer: CRFLayer,
    image: torch.Tensor,
    logits: torch.Tensor,
    truth: torch.Tensor,
    *extra_inputs: Any,
    guide: Any = None,
) -> None:
    guide = None if guide is None else guide.detach().requires_grad_()
    nll_loss(layer(image, logits.detach().requires_grad_(), *extra_inputs, guide=guide), truth).backward()


def run_baseline_training_step(image: torch.Tensor, logits: torch.Tensor, truth: torch.Tensor) -> None:
    scores = apply_contrast_in_torch(
        image[0], logits[0].detach().requires_grad_(), torch.tensor(0.6, requires_grad=True)
    )
    cross_entropy(scores[None], truth).backward()


def generate_cases() -> Iterator[Case]:
    torch.set_num_threads(1)
    for height, width in ((256, 256), (400, 600)):
        arrays, size = create_inputs(height, width), f"{height}x{width}, {LABEL_COUNT} labels"
        image, logits = torch.from_numpy(arrays[0]).permute(2, 0, 1)[None], torch.from_numpy(arrays[1])[None]
        batch, run_pydensecrf = (
            (image, logits, logits.argmax(1).roll(2, -1)),
            partial(refine_with_pydensecrf, *arrays, *DENSE.terms),
        )
        layer = CRFLayer(DENSE, LABEL_COUNT)

        def refine_tensors(image: Any = image, logits: Any = logits) -> Any:
            return refine(image[0], logits=logits[0], crf=DENSE, threads=1).labels.numpy()

        yield Case("refine on tensors", size, refine_tensors, "pydensecrf", run_pydensecrf, compute_agreement)
        yield Case(
            "CRFLayer forward", size, partial(torch.no_grad()(layer), image, logits), "pydensecrf", run_pydensecrf
        )
        feature, baseline = "CRFLayer forward and backward", "pydensecrf, forward alone"
        yield Case(feature, f"{size}, dense CRF", partial(run_training_step, layer, *batch), baseline, run_pydensecrf)
        for learned in (False, True):
            step = partial(
                run_training_step, CRFLayer(PAPER, LABEL_COUNT, learn_compatibility=learned), *batch, [BOXES]
            )
            yield Case(
                feature,
                f"{size}, the paper's terms{', compatibility' * learned}",
                step,
                baseline,
                run_pydensecrf,
            )
        guide = torch.from_numpy(create_guide(arrays[0]))[None]
        step = partial(run_training_step, CRFLayer(create_recipe_crf(), LABEL_COUNT), *batch, [BOXES], guide=guide)
        yield Case(feature, f"{size}, the recipe's mix", step, baseline, run_pydensecrf)
        step = partial(run_training_step, CRFLayer(CRF([Contrast()]), LABEL_COUNT, learn_compatibility=False), *batch)
        yield Case(
            feature,
            f"{size}, Contrast",
            step,
            "shifted planes under autograd",
            partial(run_baseline_training_step, *batch),
        )
