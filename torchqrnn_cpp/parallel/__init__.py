"""Wrappers that spread a recurrent module over several devices."""

from .data_parallel import DataParallel
from .pipeline import Pipeline
from .sequence_parallel import SequenceParallel

__all__ = ["DataParallel", "Pipeline", "SequenceParallel"]
