"""The papers' experiments, as study files."""

from pathlib import Path

STUDIES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
