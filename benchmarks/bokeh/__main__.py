"""Run the bokeh experiments, and write docs/bokeh-results.md. Run it again to resume."""

import argparse
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bokeh import page
from benchmarks.bokeh.plan import COMPARISONS, VARIANT_EXPERIMENTS, create_comparison_configs
from benchmarks.bokeh.variants import measure_variants
from benchmarks.experiments import collect_measurements, create_parser, measure_once, parse_options
from benchmarks.networks.plan import FCN_STAGES, create_run_configs
from benchmarks.networks.training import LogListener, train_run
from benchmarks.scoring import evaluate_methods, serialize_rows
from crispseg.training.comparison import compute_foreground_iou, train_variants

EXPERIMENTS = (*VARIANT_EXPERIMENTS, *COMPARISONS)


def run_variant_experiment(options: argparse.Namespace, name: str) -> dict[str, Any]:
    experiment = VARIANT_EXPERIMENTS[name]
    scored = {split: experiment.open_split(options.data, split) for split in experiment.scored_splits}
    config = experiment.create_config(options.out / name, options.factor)
    return measure_variants(config, experiment.open_split(options.data, "train"), scored)


def run_comparison(options: argparse.Namespace, name: str) -> dict[str, Any]:
    networks = create_run_configs(options.data, options.networks, options.factor)
    for stage in FCN_STAGES["resnet18"]:
        train_run(networks[stage])
    configs = create_comparison_configs(options.data, options.out, networks["fcn8s"].out / "last", options.factor)
    if name == "bokeh-objects":
        train_run(configs["objects"])
    variants, dataset = train_variants(configs[name], listener=LogListener())
    evaluation = evaluate_methods(dataset, {row: variant.predict for row, variant in variants.items()})
    rows = {
        row: values | {"foreground_iou": compute_foreground_iou(evaluation, row)}
        for row, values in serialize_rows(evaluation).items()
    }
    rate = variants["bokeh"].segmenter.bokeh.background_rate
    return {"steps": configs[name].steps, "background_rate": rate, "rows": rows}


def main() -> None:
    parser = create_parser(__doc__, ("measure", "page"), "runs/bokeh")
    parser.add_argument("--experiments", nargs="+", choices=EXPERIMENTS, default=EXPERIMENTS)
    parser.add_argument("--networks", type=Path, default=Path("runs/networks"), help="--out of benchmarks.networks")
    options = parse_options(parser)
    for name in options.experiments if "measure" in options.stages else ():
        measure_once(
            options, name, partial(run_comparison if name in COMPARISONS else run_variant_experiment, options, name)
        )
    if "page" in options.stages:
        collect_measurements(options.out, page.RESULTS)
        page.PAGE.write_text(page.render_page(), encoding="utf-8")


if __name__ == "__main__":
    main()
