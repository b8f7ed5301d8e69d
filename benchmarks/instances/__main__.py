"""`python -m benchmarks.instances` prints the accuracy table of docs/instances.md. Needs CRISPSEG_DATA."""

from argparse import ArgumentParser
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.accuracy.sets import load_examples
from benchmarks.instances.inputs import INPUTS, LOOSENESS, Scene, count_components, run_grabcut
from benchmarks.instances.sam import load_sam_output
from crispseg import refine_instances

SETS = ("GrabCut", "PH2", "Clothing", "ECSSD", "DAVIS2016", "CropWeed")
"""The sets whose labels are compact objects. Design choices were made on the first three."""
SAM_SETS = ("GrabCut", "ECSSD", "DAVIS2016")

type Outcome = tuple[Scene, np.ndarray, np.ndarray]
"""A scene, and its masks before and after."""


def refine_scene(scene: Scene, arguments: dict[str, Any], **options: Any) -> Outcome:
    result = refine_instances(scene.image, **arguments, **options)
    return scene, result.before, result.masks


def print_row(title: str, outcomes_by_set: dict[str, Iterable[Outcome]]) -> None:
    """Print each set's gain in mean instance IoU, the means over the sets, and the ratio of the component counts."""
    ious, component_counts = {}, np.zeros(2)
    for name, outcomes in outcomes_by_set.items():
        pairs = []
        for scene, *masks in outcomes:
            pairs.append(list(map(scene.compute_ious, masks)))
            component_counts += [sum(count_components(stack)) for stack in masks]
        ious[name] = np.hstack(pairs).mean(axis=1)
    before, after = np.mean(list(ious.values()), axis=0)
    gains = " | ".join(f"{np.diff(ious[name])[0]:+.1f}" if name in ious else "" for name in SETS)
    ratio = component_counts[1] / component_counts[0]
    print(f"| {title} | {before:.1f} | {after:.1f} | {gains} | {ratio:.2f} |", flush=True)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--sam-cache", type=Path, default=Path("build/sam-masks"), help="where SAM's outputs are kept")
    cache_directory = parser.parse_args().sam_cache
    examples = {name: load_examples(name) for name in SETS}
    scenes = {name: [scene for scene in map(Scene, examples[name]) if len(scene.masks)] for name in SETS}
    print(f"{sum(len(scene.masks) for members in scenes.values() for scene in members)} objects\n")
    print(f"| Input | IoU before | After | {' | '.join(SETS)} | Components |\n|---|{'--:|' * (len(SETS) + 3)}")
    for title, create_input in INPUTS.items():
        print_row(title, {name: [refine_scene(scene, create_input(scene)) for scene in scenes[name]] for name in SETS})

    loose = {name: [(scene, INPUTS["Loose polygons"](scene)) for scene in scenes[name]] for name in SETS}
    error = 2 * LOOSENESS
    print_row(
        f"Loose polygons, `max_boundary_error={error}`",
        {name: [refine_scene(*pair, max_boundary_error=error) for pair in loose[name]] for name in SETS},
    )
    print_row(
        "Loose polygons, OpenCV's GrabCut",
        {name: [(s, kw["masks"], run_grabcut(s.image, kw["masks"])) for s, kw in loose[name]] for name in SETS},
    )

    outputs = {
        name: [
            (Scene(example, split=False), load_sam_output(example, cache_directory / f"{name}-{example.name}.npz"))
            for example in examples[name]
        ]
        for name in SAM_SETS
    }
    for title, key, parameter in (("SAM's masks", "mask", "masks"), ("SAM's 256x256 logits", "logits", "logits")):
        print_row(
            title,
            {
                name: [refine_scene(scene, {parameter: output[key]}, letterbox="stretch") for scene, output in pairs]
                for name, pairs in outputs.items()
            },
        )


if __name__ == "__main__":
    main()
