"""Load the compiled library, once it is known to fit the installed torch."""

import json
import re
from pathlib import Path

import torch

_REBUILD = (
    "Rebuild it from its source folder with "
    "`pip install --force-reinstall --no-deps --no-cache-dir --no-build-isolation .`, "
    "or with `make clean build` in a checkout."
)


def _check_build() -> None:
    record = Path(__file__).parents[1] / "_build.json"
    if not record.exists():
        raise ImportError(f"torchqrnn_cpp in {record.parent} has not been compiled. {_REBUILD}")
    built = json.loads(record.read_text())
    same_release = re.findall(r"\d+", torch.__version__)[:3] == built["torch"].split(".")
    cuda = built["cuda"].partition(".")[0]
    if not same_release or (cuda and cuda != (torch.version.cuda or "").partition(".")[0]):
        flavour = f" for CUDA {cuda}" if cuda else ""
        raise ImportError(
            f"torchqrnn_cpp was built against torch {built['torch']}{flavour}, "
            f"but torch {torch.__version__} is installed. {_REBUILD}"
        )


_check_build()

from .. import _C as extension  # noqa: E402
from .._C import build_info  # noqa: E402

ops = torch.ops.torchqrnn

__all__ = ["build_info", "extension", "ops"]
