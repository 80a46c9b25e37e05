"""How to decode: what the user asked for, completed from the checkpoint and checked."""

import difflib
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt, ValidationError

from mdlm_megatron.config.files import explain
from mdlm_megatron.config.schema import BlockSize, Config, Count, Order, Section
from mdlm_megatron.console import say
from mdlm_megatron.errors import UserError, one_of
from mdlm_megatron.vocabulary import Vocabulary

Decoder = Literal["mdlm", "any_order", "block", "causal"]
Probability = Annotated[float, Field(gt=0, le=1)]

CONFIDENCE_RULES = ("confidence", "entropy", "margin")


class Decoding(Section):
    """docs/decoding.md explains each."""

    length: Count
    decoder: Decoder
    order: Order
    tokens_per_step: PositiveInt = 1
    threshold: Probability | None = None
    block_size: BlockSize = "all"
    temperature: NonNegativeFloat = 1.0
    top_k: PositiveInt | None = None
    top_p: Probability | None = None
    ties: Literal["isolated", "ordered"] = "isolated"
    stop: tuple[Count, ...] = ()
    defer_stop: bool = False
    seed: Count = 0


def resolve_decoding(trained: Config, vocabulary: Vocabulary, asked: dict[str, Any]) -> Decoding:
    """An option that is None counts as not asked for."""
    asked = {name: value for name, value in asked.items() if value is not None}
    if unknown := [name for name in asked if name not in Decoding.model_fields]:
        [nearest] = difflib.get_close_matches(unknown[0], Decoding.model_fields, n=1, cutoff=0)
        raise UserError(f"unknown option {unknown[0]}; did you mean {nearest}?")
    objective = trained.objective
    defaults = {
        "decoder": objective.name,
        "order": "left_to_right" if asked.get("decoder", objective.name) == "causal" else "confidence",
        "block_size": objective.block_sizes[0] or "all",
    } | trained.sample.model_dump(exclude_none=True)
    try:
        options = Decoding.model_validate(defaults | asked)
    except ValidationError as error:
        raise UserError(explain(error, depth=1)) from None
    _check(options, asked, vocabulary)
    check_decoder(options.decoder, objective.name)
    if options.decoder == "block" and options.block_size not in [size or "all" for size in objective.block_sizes]:
        say(f"warning: the model was not trained with blocks of {options.block_size}, so expect worse samples")
    return options


def check_decoder(decoder: str, objective: str) -> None:
    if decoder not in (objective, "any_order"):
        raise UserError(
            f"decoder={decoder} does not fit a model trained as {objective}; "
            f"use decoder={one_of(dict.fromkeys([objective, 'any_order']))}"
        )
    if decoder != objective:
        say(
            f"warning: this model was trained as {objective}, not under the any-order masks, so expect poor samples "
            "and likelihoods; continue it with model.init_from and objective.name=any_order"
        )


def _check(options: Decoding, asked: dict[str, Any], vocabulary: Vocabulary) -> None:
    if options.threshold and options.order != "confidence":
        raise UserError(f"threshold has no meaning for order={options.order}; use order=confidence")
    if options.threshold and "tokens_per_step" in asked:
        raise UserError("threshold takes the place of tokens_per_step; give one of them")
    if options.defer_stop and options.order not in CONFIDENCE_RULES:
        raise UserError(f"defer_stop has no meaning for order={options.order}; use order={one_of(CONFIDENCE_RULES)}")
    if options.decoder == "causal" and (options.order, options.tokens_per_step) != ("left_to_right", 1):
        raise UserError("a causal model decodes only with order=left_to_right and tokens_per_step=1")
    if asked.get("ties") == "ordered" and options.decoder != "any_order":
        raise UserError(f"ties=ordered has no meaning for decoder={options.decoder}; leave it out")
    for token in options.stop:
        if token >= vocabulary.size or token == vocabulary.mask_id:
            raise UserError(f"the stop token {token} can never be generated; use an id below {vocabulary.size}")
