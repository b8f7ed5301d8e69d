"""Train the networks on CamVid, measure them, and write docs/network-results.md. Run it again to resume."""

from functools import partial

from benchmarks.bokeh import page as bokeh_page
from benchmarks.experiments import collect_measurements, create_parser, measure_once, parse_options
from benchmarks.networks import hyperseg, measurements, page
from benchmarks.networks.plan import NETWORKS, create_run_configs
from benchmarks.networks.training import is_finished, train_run

STAGES = ("train", "score", "overfit", "voc", "time", "quick-start", "page")


def main() -> None:
    parser = create_parser(__doc__, STAGES, "runs/networks")
    parser.add_argument("--runs", nargs="+", choices=NETWORKS, default=NETWORKS, help="an FCN needs its earlier stages")
    options = parse_options(parser)
    plan, measure = create_run_configs(options.data, options.out, options.factor), partial(measure_once, options)
    for name, config in plan.items():
        if name not in options.runs:
            continue
        with hyperseg.select_signal_layout(is_shared=name.endswith("-shared")):
            if "train" in options.stages:
                train_run(config)
            if "score" in options.stages and is_finished(config):
                measure(name, partial(measurements.score_network, config))
                if config.network.startswith("hyperseg") and config.recipe == "modern":
                    measure(f"inference-{name}", partial(hyperseg.compare_inference_modes, config))
            if "time" in options.stages and is_finished(config):
                measure(f"time-{name}", partial(measurements.time_network, config))
    if "overfit" in options.stages:
        measure("overfit", partial(hyperseg.overfit_images, options.data, options.out, options.factor))
    if "voc" in options.stages:
        measure("voc", partial(measurements.run_voc_recipe, options.data, options.out))
    if "quick-start" in options.stages:
        measure("quick-start", partial(measurements.measure_quick_start, options.data))
    if "page" in options.stages:
        collect_measurements(options.out, page.RESULTS)
        for module in (page, bokeh_page):
            module.PAGE.write_text(module.render_page(), encoding="utf-8")


if __name__ == "__main__":
    main()
