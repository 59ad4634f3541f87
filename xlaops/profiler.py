"""Seeing where the time goes, and what ran on which device."""

from xlaops._runtime.devices.profiler import DeviceStepStats, NodeStats, RunMetadata, StepStats, trace
from xlaops._tools.breakdown import Breakdown, Share, breakdown

__all__ = [
    "Breakdown",
    "DeviceStepStats",
    "NodeStats",
    "RunMetadata",
    "Share",
    "StepStats",
    "breakdown",
    "trace",
]
