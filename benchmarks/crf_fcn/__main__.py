"""Train CRF-FCN on CamVid, measure it, and write docs/crf-fcn-results.md. Run it again to resume."""

import argparse
from functools import partial
from pathlib import Path

from benchmarks.crf_fcn import foregrounds, measurements, page, plan
from benchmarks.crf_fcn.study import Study
from benchmarks.experiments import collect_measurements, create_parser, measure_once, parse_options, scale_steps
from benchmarks.networks.plan import FCN_STAGES, create_run_configs

STAGES = ("train", "search", "score", "foregrounds", "voc", "time", "page")
RUNS = ("fpn", *plan.FINE_TUNING_RUNS)


def create_study(options: argparse.Namespace) -> Study:
    networks = create_run_configs(options.data, options.networks, options.factor)
    return Study(
        options.data,
        options.out / options.backbone,
        [networks[name] for name in FCN_STAGES[options.backbone]],
        scale_steps(options.detector_steps, options.factor),
        scale_steps(options.fine_tuning_steps, options.factor),
    )


def main() -> None:
    parser = create_parser(__doc__, STAGES, "runs/crf-fcn")
    parser.add_argument("--networks", type=Path, default=Path("runs/networks"), help="--out of benchmarks.networks")
    parser.add_argument("--backbone", choices=FCN_STAGES, default="vgg16")
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=RUNS, help="what the stage train trains")
    parser.add_argument("--rows", nargs="+", choices=plan.ROWS, default=plan.ROWS, help="what is scored and timed")
    parser.add_argument("--detector-steps", type=int, default=plan.DETECTOR_STEPS)
    parser.add_argument("--fine-tuning-steps", type=int, default=plan.FINE_TUNING_STEPS)
    options = parse_options(parser)
    study, measure, backbone = create_study(options), partial(measure_once, options), options.backbone
    for name in options.runs if "train" in options.stages else ():
        study.train_run(name)
    rows = dict.fromkeys(["longer", *options.rows]) if {"search", "score", "time"} & set(options.stages) else {}
    methods = {row: study.create_method(row) for row in rows}
    if "score" in options.stages:
        for split in (study.test, study.val):
            measure(f"{backbone}-{split.name}", partial(measurements.score_methods, split, methods))
        measure(f"{backbone}-budgets", study.get_budgets)
        searched_rows = [row for row in methods if row in plan.SINGLE_TERM_CANDIDATES]
        measure(f"{backbone}-settings", lambda: {row: repr(methods[row].crf.terms) for row in searched_rows})
        detectors = dict.fromkeys(method.detector for method in methods.values() if method.detector)
        score_detector = partial(measurements.score_detector, study.test)
        measure(f"{backbone}-detectors", lambda: {name: score_detector(name) for name in detectors})
    if "foregrounds" in options.stages:
        sets = {"CamVid": ("test", list(plan.DETECTED.values())), "VOC2012": ("val", range(1, 21))}
        measure(
            "foregrounds",
            lambda: {name: foregrounds.compare_foregrounds(options.data, name, *sets[name]) for name in sets},
        )
    if "voc" in options.stages:
        measure("voc", partial(measurements.run_on_voc, options.data, options.out))
    if "time" in options.stages:
        measure(f"{backbone}-times", partial(measurements.time_stages, study.test, methods))
    if "page" in options.stages:
        collect_measurements(options.out, page.RESULTS)
        page.PAGE.write_text(page.render_page(), encoding="utf-8")


if __name__ == "__main__":
    main()
