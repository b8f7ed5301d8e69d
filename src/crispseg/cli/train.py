"""crispseg train"""

import shlex
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from crispseg import training
from crispseg.cli.data_options import NO_DATA_OPTIONS, DataOptions
from crispseg.cli.train_options import ProgressDisplay, create_options_class, read_config
from crispseg.training.config import DETECTOR

TrainOptions = create_options_class()
_NO_OPTIONS = TrainOptions()


def train(
    data: Path,
    /,
    *,
    restart: Annotated[bool, Parameter(negative=())] = False,
    options: TrainOptions = _NO_OPTIONS,  # type: ignore[valid-type]
    data_options: DataOptions = NO_DATA_OPTIONS,
) -> None:
    """Train a segmentation network on your data. Run the same command again to resume.

    Parameters
    ----------
    data
        A labeled data set, or a TOML file of these settings. Options override the file.
    restart
        Delete the run in the output directory, and start again.
    """
    config = read_config(data, options, data_options)
    is_detector = config.network == DETECTOR
    # This attribute access imports torch, or raises an error that names the extra to install.
    train_model = training.train_detector if is_detector else training.train
    from crispseg.training.processes import open_process_group

    with ProgressDisplay() as display, open_process_group(config) as is_main_process:
        model = train_model(config, restart=restart, listener=display)
    if is_main_process:
        info = model.info
        if "mean_iou" in info:
            print(f"Best mean IoU {100 * info['mean_iou']:.1f}, at step {info['step']}, on {info['validation']}")
        if "average_precision" in info:
            print(f"Best AP50 {100 * info['average_precision']:.1f}, at step {info['step']}, on {info['validation']}")
        option = "--model SEGMENTER --detector" if is_detector else "--model"
        print(f"Use the model with: crispseg predict IMAGE {option} {shlex.quote(str(config.out))}")
