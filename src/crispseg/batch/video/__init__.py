"""Refining a video file or a directory of frames."""

from crispseg.batch.video.api import VideoSummary, refine_video_file

__all__ = ["VideoSummary", "refine_video_file"]
