"""Finds the reward functions that a config names, and calls them."""

import copy
import importlib
import inspect
import math
import os
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from mdlm_megatron.config.grpo import GrpoConfig
from mdlm_megatron.errors import UserError, one_of
from mdlm_megatron.training.grpo.builtin import BUILT_IN

Reward = Callable[[str, str, Mapping[str, Any]], float]


@dataclass(frozen=True)
class Problem:
    """A record of the prompts file. `place` is its file and line."""

    place: str
    text: str
    tokens: np.ndarray
    record: Mapping[str, Any]


class Rewards:
    def __init__(self, config: GrpoConfig) -> None:
        weights = config.rewards or {}
        self.names, self.weights = list(weights), np.array(list(weights.values()))
        self.judge = self.names.index(config.accuracy) if config.accuracy else 0
        self._functions = {name: BUILT_IN.get(name) or _imported(name) for name in self.names}

    def __call__(self, problem: Problem, completion: str) -> list[float]:
        return [self._one(name, problem, completion) for name in self.names]

    def check(self, problem: Problem) -> None:
        """The built-in rewards are quick and have no side effects, so they try each record before the first step."""
        for name in filter(BUILT_IN.__contains__, self.names):
            self._one(name, problem, "")

    def _one(self, name: str, problem: Problem, completion: str) -> float:
        def failure(what: str) -> UserError:
            shown = f" and the completion {_short(completion)}" if completion else ""
            return UserError(f"{problem.place}: the reward {name} {what}, for the prompt {_short(problem.text)}{shown}")

        # A copy, or a reward that changed it would make a resumed run another run.
        record = problem.record if name in BUILT_IN else copy.deepcopy(problem.record)
        try:
            value = self._functions[name](problem.text, completion, record)
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            where = "" if name in BUILT_IN else f" ({frame.filename}, line {frame.lineno})"
            raise failure(f"raised {type(error).__name__}: {error}{where}") from None
        try:
            if not isinstance(value, str) and math.isfinite(value):
                return float(value)
        except (TypeError, ValueError, OverflowError):
            pass
        raise failure(f"returned {value!r:.80}, not a finite number")


def _short(text: str) -> str:
    return repr(text[:200]) + "..." * (len(text) > 200)


def _imported(name: str) -> Reward:
    module, colon, attribute = name.partition(":")
    if not colon:
        raise UserError(f"grpo.rewards has {name}; use package.module:function, or {one_of(BUILT_IN)}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as under `python -m`, but last, so that it hides no package
    try:
        function: Reward = getattr(importlib.import_module(module), attribute)
    except Exception as error:
        raise UserError(f"grpo.rewards has {name}, which can't be imported: {type(error).__name__}: {error}") from None
    try:
        inspect.signature(function).bind("", "", {})
    except (TypeError, ValueError) as error:
        raise UserError(f"the reward {name} must be a function of (prompt, completion, record): {error}") from None
    return function
