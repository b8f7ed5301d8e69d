"""Train the plan's runs, or resume them."""

import time
from typing import Any

from crispseg.training import Listener, TrainConfig, train
from crispseg.training.checkpoint import read_run_state


class LogListener(Listener):
    def note(self, message: str) -> None:
        print(time.strftime("%X"), message, flush=True)


def is_finished(config: TrainConfig) -> bool:
    state = read_run_state(config.out)
    return state is not None and state.finished and state.steps == config.steps


def train_run(config: TrainConfig) -> None:
    if not is_finished(config):
        LogListener().note(f"== {config.out}")
        train(config, listener=LogListener())


def get_budget(config: TrainConfig) -> dict[str, Any]:
    return {"steps": config.steps, "batch_size": config.batch_size, "crop": config.crop, "max_side": config.max_side}
