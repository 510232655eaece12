"""Where an installation works: in the environment, so that files move by being renamed."""

import sys
from pathlib import Path

SCRATCH = Path(sys.prefix, ".nbdist")  # Short, since Windows limits the length of a path.
JOURNAL = SCRATCH / "moves.json"
LOCK = Path(sys.prefix, ".nbdist.lock")
