"""Runs parts of a program in pieces: a loop is a mesh axis in time.

A rule says which of an op's factors are free and which leave a partial sum. A connected run of ops
that share such a factor becomes a scan over pieces of it, with the sums in its carry. Over a whole
step that gives micro-batches; around logits or attention's scores, they are never held whole.

`Loops` answers many questions about one program for the cost of indexing it once.
"""

from autopar.passes.chunking.copying import run_all_in_pieces as run_all_in_pieces
from autopar.passes.chunking.finding import Loop as Loop
from autopar.passes.chunking.finding import Loops as Loops
