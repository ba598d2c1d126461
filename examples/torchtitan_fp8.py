"""Makes a model of torchtitan 0.4 train in FP8 on Hopper. Use it in the function of your recipe:

    config = llama3_8b()
    config.model = in_fp8(config.model)

torchtitan builds the model on "meta" and then shards it, so `build` is the place to convert it.
"""

import dataclasses
from typing import Any

import twofold


def in_fp8(config: Any, recipe: str = "block") -> Any:
    """A copy of a model's config, whose `build` converts what it has built."""
    base = type(config)

    def build(self: Any, **options: Any) -> Any:
        twofold.convert_for_training(model := base.build(self, **options), recipe)
        return model

    fields = {x.name: getattr(config, x.name) for x in dataclasses.fields(config) if x.init}
    return type(base.__name__, (base,), {"build": build, "__slots__": ()})(**fields)
