"""One record for each family of models, chosen by the `model_type` of `config.json`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from autopar.errors import AutoparError
from autopar.models.common.config import Config, TowerConfig


@dataclass(frozen=True, eq=False)
class Tower:
    """A vision tower, and how its pictures are laid out and written about."""

    config: type[TowerConfig]
    activation: str  # hidden_act in vision_config
    weights: str  # a table, as in weights.py
    # (config, params, batch, dtype, remat, a frame's mean length in patches) -> a list of [rows,
    # tokens, hidden]. The first stands in for the tokens' embeddings, and the rest are added to the
    # outputs of the first layers.
    encode: Callable[..., list[Any]]
    boxes: Literal["tokens", "pixels", "thousandths"]  # how the model writes a box
    stamps_frames: bool = False  # each step of a video is a run of tokens, after a time stamp
    # vision_config's names for its own width and the decoder's.
    width_keys: tuple[str, str] = ("hidden_size", "out_hidden_size")
    prefix: str = "visual."  # of its tensors' names in the published checkpoints
    # (config, patches, segments) -> a `ShapeDtypeStruct` for each array that it adds to a row.
    arrays: Callable[..., dict[str, Any]] = lambda *_: {}
    # (config, row, Patches, their slice of the row, their tokens' places). Called on the host, once
    # a picture is in the arrays that all towers have.
    fill: Callable[..., None] = lambda *_: None
    # (config, Patches) -> how far the time position moves from one step of a video to the next.
    time_step: Callable[..., Any] = lambda *_: 1


@dataclass(frozen=True, eq=False)
class ModelFamily:
    """What sets a family apart. All share one decoder."""

    model_type: str
    architecture: str  # the class in transformers
    # What transformers gives a missing key, where that is not what `Config` does.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    traits: Mapping[str, Any] = field(default_factory=dict)  # fixed fields of `TextConfig`
    # Keys of config.json, false if missing, each with the fields of `TextConfig` that it sets.
    switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    max_window_layers: int | None = None  # that key's default; None if no layer can have a window
    nested: bool = False  # config.json must have the decoder's settings under text_config
    ties_in_text_config: bool = True  # tie_word_embeddings counts there too, and not only on top
    prefix: str = "model."  # of the decoder's tensors' names in the published checkpoints
    tower: Tower | None = None
    experts: str | None = None  # a table of the weights that stand in for each MLP's

    @property
    def decoder_module(self) -> str:
        """The path to the decoder's `layers` in the model that transformers 5 builds."""
        return "model." if self.tower is None else "model.language_model."


_FAMILIES: dict[str, ModelFamily] = {}


def register(family: ModelFamily) -> None:
    _FAMILIES[family.model_type] = family


def family_named(model_type: object) -> ModelFamily:
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise AutoparError(
            f"model_type is {model_type!r}, which is not supported. The families are "
            f"{', '.join(sorted(_FAMILIES))}."
        )
    return _FAMILIES[model_type]


def family_of(config: Config) -> ModelFamily:
    family = family_named(config.model_type)
    wanted = family.tower.config if family.tower else type(None)
    if not isinstance(config.vision, wanted):
        raise AutoparError(
            f"A {config.model_type} model's config.vision must be a {wanted.__name__}, not "
            f"{config.vision!r}."
        )
    if (config.text.experts is None) != (family.experts is None):
        wrong = "lack" if family.experts else "have"
        raise AutoparError(f"A {config.model_type} model cannot {wrong} config.text.experts.")
    return family
