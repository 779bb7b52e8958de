"""The rewrites that must run before or around AOTAutograd. All others are in src/passes.

Each is declared in `_REWRITES`, from which its switch and its count follow.
"""

from collections import Counter
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

from ferrite._attention import rewrite as attention
from ferrite._options import Options
from ferrite._report import Decisions
from ferrite._rewrites import (
    chunked_loss,
    circular_padding,
    cosine_similarity,
    flex_attention,
    interpolation,
    saved_pooling,
    saved_scores,
    scans,
)


class Stage(Enum):
    """What a rewrite is given."""

    DYNAMO = auto()  # Dynamo's module, before autograd derives the backward
    JOINT = auto()  # the joint graph, before the partitioner chooses what to save
    INFERENCE = auto()  # a graph that has no backward
    PARTITION = auto()  # the `Partition` into a forward and a backward


class _Rewrite(NamedTuple):
    names: tuple[str, ...]
    stage: Stage
    # Returns how many places it changed, or `Decisions` if it has several names or may decline.
    apply: Callable[[Any, Options], int | Decisions]


_REWRITES = (
    _Rewrite(attention.NAMES, Stage.DYNAMO, attention.fuse_attention),
    _Rewrite(("flex_attention",), Stage.DYNAMO, flex_attention.spell_out),
    _Rewrite(("interpolation",), Stage.DYNAMO, interpolation.keep_whole),
    _Rewrite(("circular_padding",), Stage.DYNAMO, circular_padding.concatenate),
    _Rewrite(("cosine_similarity",), Stage.DYNAMO, cosine_similarity.scale_first),
    _Rewrite(("associative_scan",), Stage.DYNAMO, scans.spell_out),
    _Rewrite(("cumprod_gradient",), Stage.DYNAMO, scans.differentiate_products),
    _Rewrite(("recomputed_scores",), Stage.JOINT, saved_scores.recompute),
    _Rewrite(("chunked_loss",), Stage.JOINT, chunked_loss.chunk),
    _Rewrite(("chunked_loss",), Stage.INFERENCE, chunked_loss.chunk),
    _Rewrite(("pooling_input",), Stage.JOINT, saved_pooling.spare_inputs),
    _Rewrite(("chunked_loss",), Stage.PARTITION, chunked_loss.unpin),
    _Rewrite(("pooling_indices",), Stage.PARTITION, saved_pooling.narrow_indices),
)


def names() -> set[str]:
    return {name for x in _REWRITES for name in x.names}


def apply(stage: Stage, subject: Any, options: Options) -> Decisions:
    decisions = Decisions()
    for rewrite in _REWRITES:
        if rewrite.stage is stage and not options.disable.issuperset(rewrite.names):
            made = rewrite.apply(subject, options)
            if isinstance(made, int):
                made = Decisions(Counter({rewrite.names[0]: made}))
            decisions += made
    return decisions
