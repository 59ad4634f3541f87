"""Seeing what ran on which device."""

from xlaops._runtime.devices.profiler import DeviceStepStats, NodeStats, RunMetadata, StepStats, trace

__all__ = ["DeviceStepStats", "NodeStats", "RunMetadata", "StepStats", "trace"]
