"""Print how this package was built."""

import json

from . import build_info

if __name__ == "__main__":
    print(json.dumps(build_info(), indent=2))
