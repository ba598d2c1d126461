"""A module for each outside project. Importing twofold imports none of those projects.

The modules listed here need no import by the user: each is loaded as soon as its project is. All
changes to another project's methods are made in this package, with `patches.extends`.
"""

from twofold.integrations.patches import load_after_import

load_after_import(
    {
        "diffusers.models.attention": "twofold.integrations.diffusers_layers",
        "peft": "twofold.integrations.peft",
        "torch": "twofold.integrations.streams",
        "torch.distributed.checkpoint": "twofold.integrations.dcp",
        "transformers.modeling_utils": "twofold.integrations.transformers_saving",
    }
)
