import jax
import numpy as np
import pytest

from autopar import training
from autopar.cli.main import main
from autopar.models import qwen2_vl as qwen
from tests.support import make_mesh


@pytest.mark.slow
def test_split_cached_sampling_equals_the_full_forward_pass_on_one_device(job):
    mesh, top_k = make_mesh(data=2, model=4), 3
    generator = training.Generator(job.model, mesh, max_new_tokens=6, top_k=top_k, temperature=5)
    prompt = generator.processor.encode_prompt("Hi", [qwen.sample_pictures()["cat"]])
    tokens, logits = [], []
    for token, scores in generator.tokens(prompt, seed=1):
        assert scores.addressable_shards[0].data.shape == (1, 256 // 8)
        on_mesh = (x for x in jax.live_arrays() if getattr(x.sharding, "mesh", None) == mesh)
        keys = next(x for x in on_mesh if x.ndim == 5 and x.shape[:2] == (2, 1))  # layers, rows
        assert keys.addressable_shards[0].data.size == keys.size // 8
        tokens.append(token)
        logits.append(np.asarray(scores)[0])

    config, params = qwen.load(job.model)
    ids = np.append(prompt.input_ids, tokens[:-1])
    batch = qwen.collate(config, [qwen.Example(ids, ids, prompt.images)])
    whole = np.asarray(jax.jit(qwen.forward, static_argnums=0)(config, params, batch))
    wanted = whole[0, len(prompt.input_ids) - 1 : len(ids)]
    np.testing.assert_allclose(logits, wanted, atol=1e-4)
    ranks = [(row > row[token]).sum() for row, token in zip(wanted, tokens, strict=True)]
    assert len(tokens) == 6 and 0 < max(ranks) < top_k

    again, other = ([token for token, _ in generator.tokens(prompt, seed)] for seed in (1, 2))
    assert again == tokens != other


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--image", "gone.png"], "gone.png"),
        (["--temperature", "-1"], "temperature"),
        (["--max-new-tokens", "99999999"], "from 1 to 512"),
    ],
)
def test_bad_input_is_refused(job, capsys, words, message):
    assert main(["generate", "--model", str(job.model), "--prompt", "Hi", *words]) == 2
    assert message in capsys.readouterr().err
