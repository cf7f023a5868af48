"""A few small pictures that are free to use. README.md, beside them, says whose they are."""

from pathlib import Path


def sample_pictures() -> dict[str, Path]:
    """The pictures that come with autopar, by what they show: astronaut, cat, coffee, rocket."""
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.png"))}
