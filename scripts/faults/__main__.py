"""Both halves of the fault benchmark: python -m scripts.faults."""

import sys

from scripts.faults import causes, layers

sys.exit(max(causes.main([]), layers.main()))
