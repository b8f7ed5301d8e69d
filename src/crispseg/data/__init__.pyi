from .coco_detections import CocoDetections as CocoDetections
from .dataset import Dataset as Dataset
from .dataset import FileMatch as FileMatch
from .dataset import Problem as Problem
from .dataset import Sample as Sample
from .inspection import Survey as Survey
from .inspection import survey as survey
from .loader import open_dataset as open_dataset
