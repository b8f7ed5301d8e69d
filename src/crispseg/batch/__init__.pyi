from .annotations.api import refine_annotations as refine_annotations
from .annotations.run import AnnotationRefinement as AnnotationRefinement
from .output_paths import Task as Task
from .output_paths import plan_outputs as plan_outputs
from .prediction import predict_directory as predict_directory
from .refinement import refine_directory as refine_directory
from .runner import Outcome as Outcome
from .runner import run_tasks as run_tasks
