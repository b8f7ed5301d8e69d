"""Refining independent masks: instances, multi-label sigmoids, nested regions and class activation maps."""

from crispseg.refinement.instances.api import refine_instances
from crispseg.refinement.instances.converters import Instances
from crispseg.refinement.instances.result import InstanceRefinement

__all__ = ["InstanceRefinement", "Instances", "refine_instances"]
