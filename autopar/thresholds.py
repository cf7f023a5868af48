"""The planner's thresholds: when a change is worth making, and how hard it searches.

None changes what a plan costs or what a pin means. All limits are counts, never times, so equal
problems get equal plans on every host.
"""

# What is worth it, as a share of a plan's cost.
GAIN = 0.01  # for which a transform is taken, or a further search made
OVERLAP_GAIN = 0.03  # the same where the gain rests on overlap or a pipeline, which are less sure
MICRO_BATCH_GAIN = 0.02  # the same for micro-batches, of which each sends the weights again
WASTE = 0.04  # that a size must cause before padding, regrouping or sub-axes are tried for it
AVOIDABLE_BYTES = 0.05  # of those sent over an axis, above which propagation may move the axis
ESTIMATE_ERROR = 0.1  # by which an estimate may be off, so that a second config is tried too
LEAST_ATTENTION = 128  # queries and keys: a kernel works on whole blocks of about so many
EXPERTS_SHARE = 0.5  # of the limit, for the experts that micro-batches gather, and their gradients
PIPELINES = 2  # that are searched
# A pipeline sends weights and gradients once a step, unless memory leaves it no other way. So doing
# that in every tick counts so many times over.
EVERY_TICK = 100.0

# Padding, as a share of the padded dimension.
MOST_PADDING = 1 / 4
MOST_OFFSET_PADDING_IN_MATMULS = 1 / 8
WASTE_REACH = 16  # values, from a reshard to the size that may have caused it

# Memory.
MARGIN = 0.1  # of the temporaries: the forecast's usual error, which a plan leaves free if it can
STACK_MARGIN = 0.02  # the same of what scans stack, whose sizes XLA does not change
UNCHECKED = 1 / 4  # of the limit: no forecast has been seen to fall short by as much
REFUSED = 3 / 4  # of its temporaries, to aim for when the compiler refuses a program
COMPILATIONS = 4  # to see that the limit holds, each with a tighter search
# Of the room that the arguments leave. A value is held two or three times over, with its gradient
# and a cast, so a large one takes a quarter of the room and its chunk next to nothing.
LARGE_VALUE, CHUNK = 1 / 10, 1 / 40
LEAST_REMAT_SAVING = 0.01  # of all that can be saved: a layer that saves less is left as it is
REMAT_WORK = 1 / 64  # of the bytes that an op makes: its price, so none is repeated for nothing
SPLIT_GAIN = 0.01  # of a scan's forward pass, for which its last layers get a loop of their own
LEAST_OFFLOAD = 2**20  # bytes on a device: a smaller copy is bound by its latency
HOST_LINK_SHARE = 0.8  # of a forward pass, in which copies may run. Network cards share that link
OFFLOAD_ROUNDS = 3  # to find out how much the link has time for
HIGH_PRICE = 100  # times the usual price of memory, when even the leanest policy does not fit
ONLY_MEMORY = 1e3  # a plan's memory in units of its cost, when memory is all that counts
CLOSE_PRICES = 0.002  # of the cost: two plans that differ by less have nothing between them
PEAKS = 4  # searches for the smallest plan, each with the last peak priced too
PRICES = 5  # of memory that are tried
BLENDS = 3  # mixtures of two plans
POLICIES = 3  # of what to recompute, for each way of chunking
MICRO_BATCH_COUNTS = 4
AIMS = 8  # ever lower limits to size chunks and micro-batches for, while no plan fits
AIM_RATIO = 4  # by which each divides the room beside the arguments

# The search for layouts is exact while no connected part of a graph has more nodes with a choice
# than this, and the whole not ten times as many. Beyond that, like nodes share one decision.
EXACT_NODES = 150
CLOSE_ENOUGH = 5e-3  # of the avoidable cost, where the search is not exact
# All mesh axes move at once if there are so few, and their tables have so few entries.
# Otherwise two move while the others hold, and with more than PAIRED_AXES only one.
MOST_AXES = 3
ALL_AXES_AT_ONCE = 3_000_000
PAIRED_AXES = 4
SWEEPS = 2  # over all axes, if they take turns
SWEEP_GAIN = 1e-3  # of the cost: sweeps stop when they gain less

# The solver.
LARGEST_ELIMINATION = 1_000_000  # elements of the table that removing a variable builds
MESSAGE_ROUNDS = 12
SWEEPS_PER_ROUND = 3
STALLED = 0.05  # a round of messages that closes less of the gap than this is the last
SOLVED_WHOLE = 40_000  # table entries up to which HiGHS gets every label, and so proves
SHORTLISTED = 8_000  # table entries that it gets otherwise
BRANCH_NODES = 200  # of its branch and bound
POLISH_VISITS = 20  # for each variable, on average
