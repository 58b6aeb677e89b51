import os
from pathlib import Path

# Commands that the tests start inherit this, so nothing is written to the user's own cache.
os.environ["DEVIR_CACHE_DIR"] = str(Path(__file__).parent.parent / "build" / "cache")
