"""Loading and storing models of the transformers library."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, override

import safetensors.torch
from torch import Tensor
from transformers import AutoConfig, PretrainedConfig
from transformers.utils import logging

from crispseg.nn.hub import wrap_download_errors
from crispseg.nn.networks.base import Network
from crispseg.utils.errors import InputError

_BACKBONE_PREFIX = "backbone."


@contextmanager
def suppress_transformers_output() -> Iterator[None]:
    """Disable the progress bars and the log messages of transformers."""
    verbosity, has_progress_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_progress_bars:
            logging.enable_progress_bar()


def read_config(source: str | dict[str, Any]) -> PretrainedConfig:
    """Read a model configuration from a hub name, a directory or a stored dict. Never runs remote code."""
    try:
        if isinstance(source, dict):
            return AutoConfig.for_model(**json.loads(json.dumps(source)))
        with wrap_download_errors(source):
            return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except ValueError as error:
        raise InputError(f"transformers cannot read this model: {str(error).splitlines()[0]}") from error


def load_pretrained(model_class: Any, name: str | None, config: PretrainedConfig, **options: Any) -> Any:
    """Load a model from safetensors files, since the other formats are pickles. Missing weights are an error."""
    directory = Path(name or "")
    if name and directory.is_dir() and not any(directory.glob("*.safetensors")):
        raise InputError(
            f"{directory} contains no .safetensors file, and crispseg loads no pickled weights. "
            "Load the model with transformers and call save_pretrained, which writes one."
        )
    with wrap_download_errors(name or "the model"), suppress_transformers_output():
        model, loading_info = model_class.from_pretrained(
            name, config=config, use_safetensors=True, dtype="float32", output_loading_info=True, **options
        )
    if missing_keys := sorted(key for key in loading_info["missing_keys"] if "auxiliary_head" not in key):
        raise InputError(
            f"{name or 'The model'} lacks {len(missing_keys)} weights of a {type(model).__name__}, such as "
            f"{missing_keys[0]}. Use a model that was trained for this task."
        )
    return model


class HuggingFaceNetwork(Network):
    """A network whose `backbone` is a transformers model.

    transformers renames parameters between releases, and converts the keys of `save_pretrained` when it loads them.
    The weights are therefore stored under those keys.
    """

    backbone: Any

    @override
    def get_resolved_options(self) -> dict[str, Any]:
        config = json.loads(self.backbone.config.to_json_string(use_diff=False))
        return {"config": {key: value for key, value in config.items() if not key.startswith("_")}}

    @override
    def get_stored_weights(self) -> dict[str, Tensor]:
        weights = {key: tensor for key, tensor in self.state_dict().items() if not key.startswith(_BACKBONE_PREFIX)}
        with tempfile.TemporaryDirectory() as directory, suppress_transformers_output():
            self.backbone.save_pretrained(directory)
            for path in Path(directory).glob("*.safetensors"):
                weights |= {
                    _BACKBONE_PREFIX + key: tensor for key, tensor in safetensors.torch.load(path.read_bytes()).items()
                }
        return weights

    @override
    def load_stored_weights(self, weights: dict[str, Tensor]) -> None:
        backbone_weights = {
            key.removeprefix(_BACKBONE_PREFIX): tensor
            for key, tensor in weights.items()
            if key.startswith(_BACKBONE_PREFIX)
        }
        model = load_pretrained(type(self.backbone), None, self.backbone.config, state_dict=backbone_weights)
        other_weights = {key: tensor for key, tensor in weights.items() if not key.startswith(_BACKBONE_PREFIX)}
        self.load_state_dict(other_weights | model.state_dict(prefix=_BACKBONE_PREFIX))
