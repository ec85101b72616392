"""Run clang-tidy on every C++ unit of a build, except those that passed in the same state.

usage: clang_tidy.py CLANG_TIDY BUILD_FOLDER
"""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def fingerprint(version: str, build: Path, unit: dict[str, str]) -> str:
    """Of the tool, its settings, the command and every project file that the unit includes."""
    target = Path(build, unit["output"]).relative_to(build)
    listing = subprocess.check_output(["ninja", "-C", build, "-t", "deps", target], text=True)
    included = sorted(
        {Path(build, line.strip()).resolve() for line in listing.splitlines()[1:] if line}
    )
    own = [
        path for path in included if path.is_relative_to(ROOT) and "site-packages" not in path.parts
    ]
    if not own:
        sys.exit(f"{target} has not been built")
    texts = [version, unit["command"], *(path.read_text() for path in [ROOT / ".clang-tidy", *own])]
    return hashlib.sha256("\0".join(texts).replace(str(ROOT), "").encode()).hexdigest()


def lint(tool: str, version: str, build: Path, passed: Path, unit: dict[str, str]) -> bool:
    stamp = passed / fingerprint(version, build, unit)
    if stamp.exists():
        return True
    command = [
        tool,
        "--quiet",
        f"--config-file={ROOT / '.clang-tidy'}",
        "-p",
        str(build),
        unit["file"],
    ]
    result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr, flush=True)
        return False
    stamp.touch()
    return True


def main(tool: str, folder: str) -> None:
    build = Path(folder).resolve()
    passed = Path(os.environ.get("TORCHQRNN_TIDY_CACHE", build / "clang-tidy"))
    passed.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([tool, "--version"], text=True)
    commands = json.loads((build / "compile_commands.json").read_text())
    # One command per file: the CPU kernel has three. clang cannot read nvcc's.
    units = {unit["file"]: unit for unit in commands if not unit["file"].endswith(".cu")}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(partial(lint, tool, version, build, passed), units.values()))
    print(f"clang-tidy: {sum(results)} of {len(results)} units are clean")
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
