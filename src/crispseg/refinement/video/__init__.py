"""Refining the frames of a video, with a temporal filter that removes flicker."""

from crispseg.refinement.video.api import FrameRefinement, refine_video

__all__ = ["FrameRefinement", "refine_video"]
