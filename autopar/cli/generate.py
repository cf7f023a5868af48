"""Answer a prompt about pictures with a Qwen2-VL checkpoint, such as one from `finetune`.

examples:
  autopar generate --model run --image cat.png --prompt "What is it?"
  autopar generate --model run --image a.png --image b.png --prompt "Compare them." --top-k 20
  autopar generate --model run --video 0.png 1.png 2.png --prompt "What happens?" --mesh model=8

The answer alone goes to standard output.
"""

import argparse
import sys

import jax

from autopar import training
from autopar.cli.common import positive
from autopar.cli.finetune import add_shared_arguments, devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_shared_arguments(parser, "model")
    add = parser.add_argument
    add("--prompt", required=True, metavar="TEXT", help="the user's turn")
    add("--image", action="extend", nargs="+", default=[], metavar="FILE", help="may be repeated")
    add("--video", action="append", nargs="+", default=[], metavar="FRAME", help="as its frames")
    add("--system", metavar="TEXT", help="the system's turn (Qwen's own)")
    add("--max-new-tokens", type=positive, default=128, metavar="N", help="at most (%(default)s)")
    add("--top-k", type=positive, default=1, metavar="K", help="draw from the K likeliest (greedy)")
    add("--temperature", type=float, default=1.0, metavar="X", help="of the draw (%(default)s)")
    add("--seed", type=int, default=0, metavar="N", help="of the draw (%(default)s)")


def run(args: argparse.Namespace) -> int:
    names = ("max_new_tokens", "top_k", "temperature", "dtype", "max_pixels")
    options = {name: getattr(args, name) for name in (*names, "memory_limit", "hardware")}
    with devices(args, "model") as mesh:
        with training.together():
            generator = training.Generator(args.model, mesh, **options)
            processor = generator.processor
            prompt = processor.encode_prompt(args.prompt, args.image, args.video, args.system)
        tokens = [token for token, _ in generator.tokens(prompt, args.seed)]
    if jax.process_index() == 0:
        print(processor.decode(tokens))
        if tokens[-1] not in processor.stop_ids:
            print(f"autopar: cut off at --max-new-tokens {len(tokens)}", file=sys.stderr)
    return 0
