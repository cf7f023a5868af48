"""The built-in SPMD rules, one file per family of ops."""

from autopar.rules import (
    attention,
    contractions,
    control,
    cudnn,
    cumulative,
    dynamic_slicing,
    effects,
    elementwise,
    experts,
    fourier,
    indexing,
    linalg,
    manual,
    ordering,
    partitioned,
    ragged,
    randomness,
    reductions,
    reshaping,
    shapes,
    splicing,
    windows,
)
from autopar.spmd.rule import RuleTable

FAMILIES = {
    "Elementwise": elementwise.RULES,
    "Shapes and constants": shapes.RULES | reshaping.RULES,
    "Reductions": reductions.RULES,
    "Matrix products": contractions.RULES | ragged.RULES,
    "Expert parallelism": experts.RULES,
    "Convolutions and pooling": windows.RULES,
    "Attention": attention.RULES | cudnn.RULES,
    "Static slicing": splicing.RULES,
    "Dynamic slicing": dynamic_slicing.RULES,
    "Gather and scatter": indexing.RULES,
    "Sorting and top-k": ordering.RULES,
    "Running sums and extremes": cumulative.RULES,
    "Random numbers": randomness.RULES,
    "Linear algebra and FFT": linalg.RULES | fourier.RULES,
    "Control flow": control.RULES,
    "Inside shard_map": manual.RULES,
    "Ops that partition themselves": partitioned.RULES,
    "Callbacks": effects.RULES,
}

RULES = RuleTable({name: rule for family in FAMILIES.values() for name, rule in family.items()})
