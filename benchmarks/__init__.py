"""Long measurements: accuracy, speed and memory. None of this is part of the default test run."""

import sys
from pathlib import Path

# The examples are scripts and no package, but their models and stand-in data serve here too.
sys.path.append(str(Path(__file__).parent.parent / "examples"))
