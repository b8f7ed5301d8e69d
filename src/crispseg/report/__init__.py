"""An evaluation or a tuning result as one self-contained HTML page."""

from crispseg.report.images import ScoreMaps
from crispseg.report.page import write_report

__all__ = ["ScoreMaps", "write_report"]
