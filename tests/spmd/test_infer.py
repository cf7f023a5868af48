"""Asking a rule directly."""

import jax
import pytest
from jax.sharding import AbstractMesh
from jax.sharding import PartitionSpec as P

import autopar as ap
from tests.rules.table import TABLE, table_ops

pytestmark = pytest.mark.usefixtures("quick_compilation")

MESH = AbstractMesh((2, 4), ("x", "y"))
MATMUL = {"dimension_numbers": (((1,), (0,)), ((), ()))}
WIDE, QUERIES, KEYS = (8, 1024), (2, 64, 8, 16), (2, 64, 2, 16)

# The op, its shapes and attributes, the specs that arrive, those it needs, and its results.
FORWARDS = [
    ("topk", [WIDE], {"k": 8}, [P("x")], [P("x", None)], "[x, _]; [x, _]"),
    ("topk", [WIDE], {"k": 8, "axis": -1}, [P("x", "y")], [P("x", "y")], "[x, _]; [x, _]"),
    ("topk", [WIDE], {"k": 1024}, [P("x", "y")], [P("x", None)], "[x, _]; [x, _]"),
    (
        "topk",
        [WIDE],
        {"k": 2, "axis": 0, "largest": False},
        [P(None, "y")],
        [P(None, "y")],
        "[_, y]; [_, y]",
    ),
    ("topk_grad", [(8, 4), (8, 4)], {"size": 64}, [P("x"), P()], [P("x", None)] * 2, "[x, _]"),
    ("top_k", [WIDE], {"k": 8}, [P("x", "y")], [P("x", "y")], "[x, _]; [x, _]"),
    ("cummax", [WIDE], {"axis": -1}, [P("x", "y")], [P("x", "y")], "[x, y]; [x, y]"),
    ("cummax", [WIDE], {}, [P("x", "y")], [P("x", None)], "[x]; [x]"),
    (
        "cummin",
        [WIDE],
        {"axis": 0, "dtype": "int64"},
        [P(None, "y")],
        [P(None, "y")],
        "[_, y]; [_, y]",
    ),
    ("cummin", [()], {}, [P()], [P()], "[]; []"),
    ("cummax_grad", [WIDE, WIDE], {"axis": -1}, [P("x", "y"), P()], [P("x", "y")] * 2, "[x, y]"),
    ("cummin_grad", [WIDE, WIDE], {"axis": 0}, [P(), P(None, "y")], [P(None, "y")] * 2, "[_, y]"),
    ("cumsum", [WIDE], {"axis": -1}, [P("x", "y")], [P("x", "y")], "[x, y]"),
    ("log_softmax", [WIDE], {}, [P("x", "y")], [P("x", "y")], "[x, y]"),
    ("log_softmax", [()], {}, [P()], [P()], "[]"),
    ("log_softmax_grad", [WIDE, WIDE], {}, [P("x"), P(None, "y")], [P("x", "y")] * 2, "[x, y]"),
    (
        "expand",
        [(8, 1, 4)],
        {"shape": (2, -1, 6, -1)},
        [P("x", None, "y")],
        [P("x", None, "y")],
        "[_, x, _, y]",
    ),
    (
        "dot_general",
        [(8, 16), (16, 4)],
        MATMUL,
        [P("x", "y"), P()],
        [P("x", "y"), P("y", None)],
        "[x, _] sum(y)",
    ),
    (
        "reshape",
        [(8, 16)],
        {"new_sizes": (2, 4, 16)},
        [P(("x", "y"))],
        [P(("x", "y"), None)],
        "[x, y, _]",
    ),
    ("reshape", [(8, 16)], {"new_sizes": (128,)}, [P("x", "y")], [P("x", None)], "[x]"),
    ("reduce_max", [WIDE], {"axes": (1,)}, [P("x", "y")], [P("x", "y")], "[x] max(y)"),
    ("add", [WIDE, (8, 1)], {}, [P(None, "y"), P("x")], [P("x", "y"), P("x", None)], "[x, y]"),
    (
        "flash_attention",
        [QUERIES, KEYS, KEYS],
        {"causal": True},
        [P("x", None, "y"), P("x"), P("x")],
        [P("x", None, "y", None), *[P("x", None, None, None)] * 2],
        "[x, _, y, _]; [x, _, y]",
    ),
    (
        "flash_attn_unpadded",
        [QUERIES, KEYS, KEYS, (2, 5), (2, 5)],
        {},
        [P(None, "y", "x")] * 3 + [P(), P()],
        [P(None, "y", "x", None)] * 3 + [P(None, None)] * 2,
        "[_, y, x, _]; [_, y, x]",
    ),
]
BACKWARDS = [
    ("topk", [WIDE], {"k": 8}, [P("x", "y"), P("x")], [P("x", None)], "[x, _]; [x, _]"),
    ("topk_grad", [(8, 4), (8, 4)], {"size": 64}, [P("x", "y")], [P("x", None)] * 2, "[x, y]"),
    ("cummax", [WIDE], {"axis": 1}, P("x", "y"), [P("x", "y")], "[x, y]; [x, y]"),
    ("cummin", [()], {}, [P(), P()], [P()], "[]; []"),
    ("cummin_grad", [WIDE, WIDE], {"axis": 1}, [P("y")], [P("y", None)] * 2, "[y, _]"),
    ("log_softmax", [WIDE], {"axis": 0}, [P(None, "y")], [P(None, "y")], "[_, y]"),
    ("expand", [(8, 1)], {"shape": (8, 8)}, [P("x", "y")], [P("x", None)], "[x, y]"),
    (
        "dot_general",
        [(8, 16), (16, 4)],
        MATMUL,
        [P("x", "y")],
        [P("x", None), P(None, "y")],
        "[x, y]",
    ),
    ("reshape", [(128,)], {"new_sizes": (8, 16)}, [P("y")], [P("y")], "[y, _]"),
    (
        "flash_attention",
        [QUERIES] * 3,
        {},
        [P("x", None, "y")],
        [P("x", None, "y", None)] * 3,
        "[x, _, y, _]; [x, _, y]",
    ),
]


def told(answer):
    specs, results = answer
    return list(specs), "; ".join(map(str, results))


@pytest.mark.parametrize(("op", "shapes", "attributes", "specs", "needs", "results"), FORWARDS)
def test_infer(op, shapes, attributes, specs, needs, results):
    assert told(ap.RULES[op].infer(MESH, shapes, specs, **attributes)) == (needs, results)


@pytest.mark.parametrize(("op", "shapes", "attributes", "specs", "needs", "results"), BACKWARDS)
def test_infer_reverse(op, shapes, attributes, specs, needs, results):
    assert told(ap.RULES[op].infer_reverse(MESH, shapes, specs, **attributes)) == (needs, results)


def test_a_users_rule():
    rule, shapes = ap.Rule("... m k, k n -> ... m n", linear=[0, 1]), [(2, 8, 16), (16, 4)]
    needs = [P("x", None, "y"), P("y", None)]
    assert told(rule.infer(MESH, shapes, [P("x"), P("y")])) == (needs, "[x, _, _] sum(y)")
    needs = [P(None, "x", None), P(None, "y")]
    assert told(rule.infer_reverse(MESH, shapes, [P(None, "x", "y")])) == (needs, "[_, x, y]")
    _, (partial,) = rule.infer(MESH, shapes, [P(), P("y")])
    _, (passed_on,) = rule.infer(MESH, [(2, 8, 4), (4, 4)], [partial, P()])
    assert passed_on.partial == {"y": "sum"}
    heads = ap.Rule("(h d), h -> h d")
    assert told(heads.infer(MESH, [(32,), (4,)], [P("y"), P()])) == ([P("y"), P("y")], "[y, _]")


def test_every_op_of_the_table_can_be_asked_with_its_own_parameters():
    examples = {
        op.name: op
        for name in TABLE
        for op, _ in table_ops(name)
        if op.primitive and op.results[0].ndim
    }
    mesh, refused = AbstractMesh((2,), ("x",)), {}
    for name, op in examples.items():
        types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in op.operands]
        try:
            _, results = ap.RULES[name].infer(mesh, types, [P()] * len(types), **op.params)
            _, again = ap.RULES[name].infer_reverse(mesh, types, P(), **op.params)
        except ap.AutoparError as error:
            refused[name] = str(error)
        else:
            assert results == again == tuple(ap.Layout.whole(y.ndim) for y in op.results), name
    assert not refused


@pytest.mark.parametrize(
    ("op", "shapes", "specs", "attributes", "message"),
    [
        ("topk", [WIDE], [P("z")], {"k": 1}, "unknown mesh axis 'z'"),
        ("topk", [WIDE], [P(), P()], {"k": 1}, "2 specs for 1 arrays"),
        ("topk", [WIDE], [P()], {}, "'k'"),
        ("topk", [WIDE], [P()], {"k": 1, "axis": 2}, "out of range"),
        ("topk", WIDE, [P()], {"k": 1}, "one shape for each operand"),
        ("topk_grad", [WIDE, WIDE], [P(), P()], {}, "size"),
        ("cummax_grad", [WIDE, WIDE], [P(), P()], {"axis": 2}, "out of range"),
        ("log_softmax", [(3, 5)], [P("x")], {}, "2 does not divide 3"),
        ("scan", [WIDE], [P()], {}, "from its body"),
        ("top", [WIDE], [P()], {}, "Did you mean"),
    ],
)
def test_a_bad_question_is_explained(op, shapes, specs, attributes, message):
    with pytest.raises(ap.AutoparError, match=message):
        ap.RULES[op].infer(MESH, shapes, specs, **attributes)


def test_rules_are_immutable_data():
    with pytest.raises(TypeError):
        ap.RULES["sin"] = ap.Rule("a -> a")
    assert "sin" in ap.RULES and "sin" not in ap.RULES.without("sin")
    assert {ap.Rule("a r -> a", reduce={"r": "max"})} == {ap.Rule("a r -> a", reduce={"r": "max"})}
    assert repr(ap.Rule("a r -> a", whole="r", linear=[0])) == ("a r -> a  [r: whole, linear in 0]")
