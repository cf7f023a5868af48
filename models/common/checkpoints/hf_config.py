"""Translates between a `Config` and the contents of Hugging Face's `config.json`."""

import math
from collections.abc import Collection
from dataclasses import MISSING, asdict, fields, replace
from typing import Any, TypeVar

from autopar.errors import AutoparError
from autopar.models.common.config import NO_TOKEN, Config, Experts, TextConfig, TowerConfig
from autopar.models.common.family import ModelFamily, Tower, family_named, family_of
from autopar.models.common.rope import SCALINGS

Json = dict[str, Any]
T = TypeVar("T")

_TEXT_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_theta",
    "max_position_embeddings",
)
_TEXT_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_VISION_IDS = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
_FULL, _SLIDING = "full_attention", "sliding_attention"
# Settings that would change the numbers, each with the one value that is implemented.
_FIXED = {
    "attention_dropout": 0,
    "partial_rotary_factor": 1,
    "mscale_all_dim": 0,
    "is_causal": True,
    "per_layer_config": {},
}
_EVERY_LAYER_HAS_EXPERTS = {"decoder_sparse_step": 1, "mlp_only_layers": []}


def config_from_hf(stored: Json) -> Config:
    """Reads either layout: flat, or with a `text_config`."""
    family = family_named(stored.get("model_type", "qwen2_vl"))
    if stored.get("quantization_config"):
        raise AutoparError("The weights are quantised. Use a bfloat16 or float32 checkpoint.")
    text = stored | _section(stored, "text_config")

    # Versions of transformers differ on which level holds these, and write null on the other.
    shared = {**family.defaults, **text, **_given(stored)}
    levels = (stored, text) if family.ties_in_text_config else (stored,)
    shared["tie_word_embeddings"] = next(
        filter(None, (level.get("tie_word_embeddings") for level in levels)), None
    )
    shared["other_eos_token_ids"] = []
    if isinstance(eos := shared.get("eos_token_id"), list):
        shared |= {"eos_token_id": next(iter(eos), None), "other_eos_token_ids": eos[1:]}
    shared |= {key: NO_TOKEN for key in _TEXT_IDS if shared.get(key, 0) is None}
    if family.tower is None:
        shared |= dict.fromkeys(_VISION_IDS, NO_TOKEN)
    return _build(
        Config,
        shared,
        model_type=family.model_type,
        text=_read_text(family, text),
        vision=family.tower and _read_vision(family.tower, _section(stored, "vision_config")),
    )


def config_to_hf(config: Config, dtype: str) -> Json:
    """The layout of the published checkpoints, which old and new versions of transformers read."""
    family = family_of(config)
    text = _write_text(family, config.text)
    text |= {key: None if (id_ := getattr(config, key)) == NO_TOKEN else id_ for key in _TEXT_IDS}
    if config.other_eos_token_ids:
        text["eos_token_id"] = [config.eos_token_id, *config.other_eos_token_ids]
    tied = {"tie_word_embeddings": config.tie_word_embeddings}
    stored = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        "torch_dtype": dtype,
        **tied,
        **({"text_config": text | tied} if family.nested else text),
    }
    if family.tower and config.vision:
        stored |= {key: getattr(config, key) for key in _VISION_IDS}
        stored["vision_config"] = _write_vision(family.tower, config.vision, config.text)
    again = config_from_hf(stored).text
    if lost := [key for key, value in vars(config.text).items() if getattr(again, key) != value]:
        raise AutoparError(f"A {family.model_type} model cannot have this {', '.join(lost)}.")
    return stored


def _read_text(family: ModelFamily, stored: Json) -> TextConfig:
    text = {**family.defaults, **_with_rope(stored, {"default", "mrope", *SCALINGS})}
    _require(text, _FIXED | {"hidden_act": "silu"})
    if text.get("num_key_value_heads", 0) is None:
        text["num_key_value_heads"] = text.get("num_attention_heads")

    fixed = dict(family.traits)
    fixed["experts"] = _read_experts(family, text, fixed.pop("experts", {}))
    for key, names in family.switches.items():
        fixed |= dict.fromkeys(names, _checked(key, bool, text.get(key) or False))
    if text.get("head_dim") is not None:
        fixed["head_size"] = _checked("head_dim", int, text["head_dim"])
    plain = {key: text.get(key) for key in (*_TEXT_KEYS, "mrope_section")}
    config = _build(TextConfig, _given(dict(family.defaults)) | _given(plain), **fixed)
    config = _with_window(family, text, config)
    if (scaling := SCALINGS.get(text["rope_type"])) is None:
        return config
    text.setdefault("original_max_position_embeddings", config.max_position_embeddings)
    try:
        return replace(config, rope_scaling=_build(scaling, text))
    except AutoparError as error:
        raise AutoparError(f"In rope scaling of type {text['rope_type']!r}, {error}") from None


def _read_experts(family: ModelFamily, text: Json, fixed: Json) -> Experts | None:
    if family.experts is None:
        _require(text, {"num_experts": 0})
        return None
    if text.get("output_router_logits"):
        raise AutoparError(
            "output_router_logits is true, which adds a load-balancing loss that is not "
            "supported. Set it to false."
        )
    _require(text, _EVERY_LAYER_HAS_EXPERTS)
    count = text.get("num_local_experts", text.get("num_experts"))  # as transformers 5 writes it
    return _build(Experts, text | {"num_experts": count}, **fixed)


def _with_window(family: ModelFamily, text: Json, config: TextConfig) -> TextConfig:
    """`layer_types` says which layers have the window, or else `max_window_layers` does."""
    window = text.get("sliding_window", 4096) if text.get("use_sliding_window") else None
    kinds, count = text.get("layer_types"), config.num_hidden_layers
    if family.max_window_layers is None and (window is not None or _SLIDING in (kinds or ())):
        raise AutoparError(f"A {family.model_type} model has no sliding-window attention.")
    if not kinds and window is not None:
        first = text.get("max_window_layers", family.max_window_layers)
        if type(first) is not int:
            raise AutoparError(f"max_window_layers must be a whole number, not {first!r}.")
        kinds = [_FULL if layer < first else _SLIDING for layer in range(count)]
    for kind in kinds or ():
        if kind not in (_FULL, _SLIDING):
            raise AutoparError(f"layer_types has {kind!r}, but must hold {_FULL} or {_SLIDING}.")
    if not kinds or _SLIDING not in kinds:
        return config
    if window is None or len(kinds) != count:
        raise AutoparError(
            f"layer_types has {_SLIDING}, so it must list all {count} layers, and "
            "use_sliding_window and sliding_window must be set."
        )
    full = tuple(layer for layer, kind in enumerate(kinds) if kind == _FULL)
    window = _checked("sliding_window", int, window)
    return replace(config, sliding_window=window, full_attention_layers=full)


def _write_window(config: TextConfig) -> Json:
    if config.sliding_window is None:
        return {"use_sliding_window": False}
    layers, full = range(config.num_hidden_layers), config.full_attention_layers
    return {
        "use_sliding_window": True,
        "sliding_window": config.sliding_window,
        "max_window_layers": min({*layers} - {*full}, default=len(layers)),
        "layer_types": [_FULL if layer in full else _SLIDING for layer in layers],
    }


def _write_text(family: ModelFamily, config: TextConfig) -> Json:
    rope: Json = {}
    if config.mrope_section:
        rope = {"type": "mrope", "mrope_section": list(config.mrope_section)}
    if config.mrope_interleaved:
        rope |= {"type": "default", "rope_type": "default", "mrope_interleaved": True}
    for name, scaling in SCALINGS.items():
        if config.rope_scaling and type(config.rope_scaling) is scaling:
            rope |= {"type": name, "rope_type": name, **_given(asdict(config.rope_scaling))}
    return {
        **{key: getattr(config, key) for key in _TEXT_KEYS},
        **{key: getattr(config, names[0]) for key, names in family.switches.items()},
        **(asdict(config.experts) if config.experts else {}),
        "head_dim": config.head_dim,
        "hidden_act": "silu",
        **_write_window(config),
        "rope_scaling": rope or None,
    }


def _read_vision(tower: Tower, stored: Json) -> TowerConfig:
    vision = _with_rope(stored, {"default", "axial"})
    _require(vision, {"hidden_act": tower.activation})
    vision.setdefault("in_channels", vision.get("in_chans"))
    return _build(tower.config, vision | {"embed_dim": vision.get(tower.width_keys[0])})


def _write_vision(tower: Tower, config: TowerConfig, text: TextConfig) -> Json:
    vision = {key: list(v) if isinstance(v, tuple) else v for key, v in vars(config).items()}
    vision |= zip(tower.width_keys, (vision.pop("embed_dim"), text.hidden_size), strict=True)
    if (theta := vision.pop("rope_theta")) != tower.config.rope_theta:
        vision["rope_parameters"] = {"rope_type": "axial", "rope_theta": theta}
    return vision | {"hidden_act": tower.activation}


def _given(section: Json) -> Json:
    return {key: value for key, value in section.items() if value is not None}


def _section(stored: Json, key: str) -> Json:
    section = stored.get(key) or {}
    if not isinstance(section, dict):
        raise AutoparError(f"{key} must be an object, not {section!r}.")
    return section


def _with_rope(section: Json, supported: Collection[str]) -> Json:
    """Lifts the rotary settings, under either of their names, into the section itself."""
    lifted = section | {"rope_type": "default"}
    for key in ("rope_parameters", "rope_scaling"):
        rope = _given(_section(section, key))
        kinds = [str(rope[name]) for name in ("type", "rope_type") if name in rope]
        for kind in kinds:
            if kind not in supported:
                raise AutoparError(f"Rope scaling of type {kind!r} is not supported.")
        lifted |= rope | {"rope_type": kinds[-1] if kinds else lifted["rope_type"]}
    return lifted


def _require(section: Json, supported: Json) -> None:
    for key, wanted in supported.items():
        if section.get(key) not in (None, wanted):
            raise AutoparError(f"{key} is {section[key]!r}, where only {wanted!r} is supported.")


def _build(cls: type[T], section: Json, **values: Any) -> T:
    """The dataclass `cls`, with the fields that `values` lacks from `section`, checked."""
    for field in fields(cls):  # type: ignore[arg-type]
        value = section.get(field.name)
        if field.name not in values and (value is not None or field.default is MISSING):
            values[field.name] = _checked(field.name, field.type, value)
    return cls(**values)


def _checked(name: str, kind: object, value: Any) -> Any:
    least = NO_TOKEN if name.endswith("_id") else 1
    if kind is bool:
        wanted, valid = "true or false", isinstance(value, bool)
    elif kind is int:
        wanted, valid = f"a whole number from {least}", type(value) is int and value >= least
    elif kind in (float, float | None):
        wanted, valid = "a positive number", type(value) in (int, float) and 0 < value < math.inf
    else:
        wanted = "a list of whole numbers"
        valid = isinstance(value, list) and all(type(n) is int and n >= 0 for n in value)
    if not valid:
        raise AutoparError(f"{name} must be {wanted}, not {value!r}.")
    return tuple(value) if isinstance(value, list) else value
