"""An id outside the vocabulary would index past the embedding, and a mask in clean text has probability zero."""

import numpy as np

from mdlm_megatron.errors import UserError
from mdlm_megatron.vocabulary import Vocabulary


def check_ids(ids: np.ndarray, vocabulary: Vocabulary, location: str) -> None:
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= vocabulary.size:
        raise UserError(
            f"{location} holds the token id {low if low < 0 else high}, but the tokenizer's ids are 0 to "
            f"{vocabulary.size - 1}; set data.tokenizer to the one that made the data"
        )
    if low <= vocabulary.mask_id <= high and (ids.astype(np.int64) == vocabulary.mask_id).any():
        raise UserError(
            f"{location} holds the id {vocabulary.mask_id}, which is the mask token; set data.tokenizer to the one "
            "that made the data, and data.mask_token to a token that the data does not use"
        )
