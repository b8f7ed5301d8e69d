"""crispseg compare"""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from crispseg.cli.common import ForceFlag, show_progress
from crispseg.cli.data_options import NO_DATA_OPTIONS, DataOptions
from crispseg.cli.train_options import ProgressDisplay, create_options_class, read_config
from crispseg.utils.errors import require_extra
from crispseg.utils.output_guard import protect_outputs

if TYPE_CHECKING:
    from crispseg.training.comparison import Comparison

CompareOptions = create_options_class(
    exclude=(
        *("bokeh", "coarse", "shrink", "fusion", "background_rate", "crf", "validate_every"),
        *("joint", "crf_lr", "detector", "aliases", "detector_steps", "detect"),
    )
)
_NO_OPTIONS = CompareOptions()
_PLOTTED_IMAGE_COUNT = 3


def compare(
    data: Path,
    /,
    *,
    restart: Annotated[bool, Parameter(negative=())] = False,
    force: ForceFlag = False,
    options: CompareOptions = _NO_OPTIONS,  # type: ignore[valid-type]
    data_options: DataOptions = NO_DATA_OPTIONS,
) -> None:
    """Train one network with and without bokeh, with equal budgets, and score every variant. Run it again to resume.

    The rows are plain, bokeh, Fusion, Shrink, trained on predicted masks, and oracle. They are scored on the
    validation images, and written to report.html and results.json in the output directory, by default `comparison`.

    Parameters
    ----------
    data
        A labeled data set, or a TOML file of these settings. Options override the file.
    restart
        Delete the runs in the output directory, and start again.
    """
    config = read_config(data, options, data_options, out="comparison")
    with require_extra("torch", "Training"):
        from crispseg.training.comparison import train_variants
        from crispseg.training.processes import open_process_group

    results_path, report_path = config.out / "results.json", config.out / "report.html"
    with protect_outputs([results_path, report_path], force=force):
        with ProgressDisplay() as display, open_process_group(config) as is_main_process:
            comparison = train_variants(config, restart=restart, listener=display)
        if is_main_process:
            _write_results(comparison, results_path, report_path)


def _write_results(comparison: "Comparison", results_path: Path, report_path: Path) -> None:
    from crispseg.cli.tables import print_evaluation
    from crispseg.report import ScoreMaps, write_report

    with show_progress("Scoring") as progress:
        evaluation = comparison.evaluate(progress)
    dataset, variants, score_maps = comparison.dataset, comparison.variants, []
    for index in range(0, len(dataset), -(-len(dataset) // _PLOTTED_IMAGE_COUNT)):
        sample = dataset[index]
        probs = {name: variants[name].compute_probs(sample) for name in ("plain", "bokeh")}
        score_maps.append(ScoreMaps(sample.name, sample.image, probs))
    evaluation.save(results_path)
    title = f"{variants['plain'].segmenter.network.spec.name}: plain against bokeh"
    write_report(report_path, evaluation, title=title, score_maps=score_maps)
    print_evaluation(evaluation)
    print(f"The report is {report_path}")
