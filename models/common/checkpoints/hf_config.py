"""Translates between a `Config` and the contents of Hugging Face's `config.json`."""

import math
from dataclasses import asdict, fields
from typing import Any

from autopar.errors import AutoparError
from autopar.models.common.config import Config, TextConfig, VisionConfig

Json = dict[str, Any]


def config_from_hf(stored: Json) -> Config:
    """Reads either layout: flat, as published, or with a `text_config`."""
    if stored.get("model_type", "qwen2_vl") != "qwen2_vl":
        raise AutoparError(f"model_type is {stored['model_type']!r}; only 'qwen2_vl' is supported.")
    if stored.get("quantization_config"):
        raise AutoparError("The weights are quantised. Use a bfloat16 or float32 checkpoint.")

    text = _with_rope(stored | _section(stored, "text_config"), {"default", "mrope"})
    vision = _with_rope(_section(stored, "vision_config"), {"default", "axial"})
    _require_activation(text, "silu")
    _require_activation(vision, "quick_gelu")
    if text.get("use_sliding_window") or "sliding_attention" in (text.get("layer_types") or ()):
        raise AutoparError("Sliding-window attention (use_sliding_window) is not supported.")
    if text.get("attention_dropout"):
        raise AutoparError("attention_dropout is not supported. Set it to 0.")

    if "in_chans" in vision:
        vision.setdefault("in_channels", vision["in_chans"])
    if "num_key_value_heads" in text and text["num_key_value_heads"] is None:
        text["num_key_value_heads"] = text.get("num_attention_heads")
    # Versions of transformers differ on which level holds these, and write null on the other.
    shared = text | {key: value for key, value in stored.items() if value is not None}
    shared["tie_word_embeddings"] = shared.get("tie_word_embeddings") or text.get(
        "tie_word_embeddings"
    )
    if isinstance(shared.get("eos_token_id"), list):
        shared["eos_token_id"] = next(iter(shared["eos_token_id"]), None)
    return Config(
        VisionConfig(**_values(VisionConfig, vision)),
        TextConfig(**_values(TextConfig, text)),
        **_values(Config, shared),
    )


def config_to_hf(config: Config, dtype: str) -> Json:
    """The flat layout, which old and new versions of transformers read."""
    shared = asdict(config)
    text, vision = shared.pop("text"), shared.pop("vision")
    rope = {"type": "mrope", "mrope_section": list(text.pop("mrope_section"))}
    if (theta := vision.pop("rope_theta")) != VisionConfig.rope_theta:
        vision["rope_parameters"] = {"rope_type": "axial", "rope_theta": theta}
    return {
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "model_type": "qwen2_vl",
        "torch_dtype": dtype,
        **shared,
        **text,
        "hidden_act": "silu",
        "use_sliding_window": False,
        "rope_scaling": rope,
        "vision_config": vision | {"hidden_size": config.text.hidden_size},
    }


def _section(stored: Json, key: str) -> Json:
    section = stored.get(key) or {}
    if not isinstance(section, dict):
        raise AutoparError(f"{key} must be an object, not {section!r}.")
    return section


def _with_rope(section: Json, supported: set[str]) -> Json:
    """Lifts the rotary settings, under either of their names, into the section itself."""
    rope = _section(section, "rope_scaling") | _section(section, "rope_parameters")
    for kind in (rope.get("type"), rope.get("rope_type")):
        if kind is not None and str(kind) not in supported:
            raise AutoparError(f"Rope scaling of type {kind!r} is not supported.")
    return section | rope


def _require_activation(section: Json, supported: str) -> None:
    if section.get("hidden_act", supported) != supported:
        raise AutoparError(
            f"hidden_act is {section['hidden_act']!r}, where only {supported!r} is supported."
        )


def _values(cls: type, section: Json) -> Json:
    """The entries of `section` that are plain fields of the dataclass `cls`, checked."""
    values = {}
    for field in fields(cls):
        value = section.get(field.name)
        if value is None or field.name in ("vision", "text"):
            continue
        least = 0 if field.name.endswith("_id") else 1
        if field.type is bool:
            wanted, valid = "true or false", isinstance(value, bool)
        elif field.type is int:
            wanted, valid = f"a whole number from {least}", type(value) is int and value >= least
        elif field.type is float:
            wanted, valid = (
                "a positive number",
                type(value) in (int, float) and 0 < value < math.inf,
            )
        else:
            wanted = "a list of whole numbers"
            valid = isinstance(value, list) and all(type(n) is int and n >= 0 for n in value)
        if not valid:
            raise AutoparError(f"{field.name} must be {wanted}, not {value!r}.")
        values[field.name] = tuple(value) if isinstance(value, list) else value
    return values
