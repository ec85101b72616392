"""Wrappers that spread a recurrent module over several devices."""

from .data_parallel import DataParallel
from .pipeline import Pipeline

__all__ = ["DataParallel", "Pipeline"]
