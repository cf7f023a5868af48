"""Answer a prompt with a checkpoint, or with a run of `finetune`, finished or not.

examples:
  autopar generate --model run --image cat.png --prompt "What is it?"
  autopar generate --model run --image a.png --image b.png --prompt "Compare them." --top-k 20
  autopar generate --model run --video clip.mp4 --prompt "What happens?" --mesh model=8

The answer alone goes to standard output, as it is decoded.
"""

import argparse
import sys
from collections.abc import Iterator

import jax

from autopar import training
from autopar.cli.common import positive
from autopar.cli.devices import add_shared_arguments, devices, quieten_orbax


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "model")
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the user's turn")
    add("--image", action="extend", nargs="+", default=[], metavar="FILE", help="may be repeated")
    add(
        "--video", action="append", nargs="+", default=[], metavar="FILE", help="one, or its frames"
    )
    add("--system", metavar="TEXT", help="the system's turn (the chat template's)")
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="at most (%(default)s)")
    add("--top-k", type=positive, default=1, metavar="K", help="draw from the K likeliest (greedy)")
    add("--temperature", type=float, default=1.0, metavar="X", help="of the draw (%(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="of the draw (%(default)s)")


def run(args: argparse.Namespace) -> int:
    names = ("max_new_tokens", "top_k", "temperature", "dtype", "max_pixels")
    options = {name: getattr(args, name) for name in (*names, "memory_limit", "hardware")}
    tokens: list[int] = []
    quieten_orbax()
    with devices(args, "model") as mesh:
        with training.together():
            generator = training.Generator(args.model, mesh, **options)
            processor = generator.processor
            prompt = processor.encode_prompt(args.prompt, args.image, args.video, args.system)

        def chosen() -> Iterator[int]:
            for token, _ in generator.tokens(prompt, args.seed):
                tokens.append(token)
                yield token

        for piece in processor.stream(chosen()):
            if jax.process_index() == 0:
                print(piece, end="", flush=True)
    if jax.process_index() == 0:
        print()
        if tokens[-1] not in processor.stop_ids:
            print(f"autopar: cut off at --max-new-tokens {len(tokens)}", file=sys.stderr)
    return 0
