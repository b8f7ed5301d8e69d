"""The object detectors of transformers: DETR and its descendants, and YOLOS."""

import json
from typing import Any, override

import transformers
from torch import Tensor
from transformers import MODEL_FOR_OBJECT_DETECTION_MAPPING, AutoImageProcessor, AutoModelForObjectDetection

from crispseg.nn.hub import wrap_download_errors
from crispseg.nn.networks.detectors.base import DetectorNetwork
from crispseg.nn.networks.huggingface import (
    HuggingFaceNetwork,
    load_pretrained,
    read_config,
    suppress_transformers_output,
)
from crispseg.utils.errors import InputError

_MIN_SCORE = 0.05


class TransformersDetector(HuggingFaceNetwork, DetectorNetwork):
    """`backbone` names the whole model. Its image processor resizes the input and decodes the output."""

    def __init__(
        self,
        num_labels: int,
        backbone: str,
        pretrained: bool,
        channels: int,
        *,
        config: dict[str, Any] | None = None,
        processor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        model_config = read_config(config or backbone)
        if type(model_config) not in MODEL_FOR_OBJECT_DETECTION_MAPPING:
            raise InputError(
                f"{backbone} is a {model_config.model_type} model, which AutoModelForObjectDetection does not load. "
                "Choose a detector, such as facebook/detr-resnet-50."
            )
        model_class = AutoModelForObjectDetection
        with wrap_download_errors(backbone), suppress_transformers_output():
            if processor is None:
                self.processor = AutoImageProcessor.from_pretrained(backbone, trust_remote_code=False)
            else:
                self.processor = getattr(transformers, processor["image_processor_type"]).from_dict(processor)
            self.backbone = (
                load_pretrained(model_class, backbone, model_config)
                if pretrained
                else model_class.from_config(model_config)
            )

    @override
    def get_resolved_options(self) -> dict[str, Any]:
        return super().get_resolved_options() | {"processor": json.loads(self.processor.to_json_string())}

    @override
    def detect_objects(self, image: Tensor) -> dict[str, Tensor]:
        pixels = (image * 255).round().clamp(0, 255).byte().cpu()
        inputs = self.processor(images=pixels, input_data_format="channels_first", return_tensors="pt")
        output = self.backbone(**inputs.to(image.device))
        output.logits, output.pred_boxes = output.logits.float(), output.pred_boxes.float()
        return self.processor.post_process_object_detection(output, _MIN_SCORE, [tuple(image.shape[1:])])[0]
