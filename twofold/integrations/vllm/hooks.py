"""Where the plug-in enters vLLM: it sees each linear layer, set of experts and attention layer.

vLLM has no public way to put a kernel ahead of its own. So it builds each layer as usual, with
whichever quantisation config applies, and twofold then swaps the kernel of the layer's method.
"""

import inspect
from collections.abc import Callable
from typing import Any

from vllm import envs
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase

import twofold
from twofold.integrations.vllm import (
    FOUR_BIT,
    SWITCH,
    attention,
    attention_choice,
    experts,
    fingerprint,
    follow,
    linear,
    log,
    packed,
    startup,
)
from twofold.integrations.vllm.choice import LeftToVllm


def install() -> None:
    packed.is_asked_for()  # which refuses a wrong value
    for ours in (linear.TwofoldLinearKernel, experts.TwofoldExperts, *attention.CLASSES):
        if inspect.isabstract(ours):
            raise TypeError(f"{ours.__name__} must now define {sorted(ours.__abstractmethods__)}")
    follow(LinearBase, "__init__", _offer_linear_once_it_has_weights)
    follow(RoutedExperts, "__init__", lambda x: _offer(experts.take, x, x.layer_name))
    attention_choice.install()
    # These are part of the key of vLLM's compile cache, so a graph that was traced with the switch
    # off is not used with it on. Ray also passes them to its workers.
    envs.environment_variables[SWITCH] = fingerprint
    envs.environment_variables[FOUR_BIT] = packed.is_asked_for
    log.info("twofold %s is on.", twofold.__version__)


def _offer_linear_once_it_has_weights(layer: Any) -> None:
    """vLLM chooses a linear layer's kernel while it creates the weights."""
    method = layer.quant_method

    def offer() -> None:
        vars(method).pop("create_weights", None)  # which uncovers that of its class
        _offer(linear.take, layer, layer.prefix)

    follow(method, "create_weights", offer, count=0)


def _offer(take: Callable[[Any], startup.Taken], layer: Any, name: str) -> None:
    try:
        startup.take(name, take(layer))
    except LeftToVllm as reason:
        startup.leave(name, str(reason))
    startup.finish_before_processing(layer.quant_method)
