"""A module for each outside project. Importing twofold imports none of those projects.

The modules named here need no import by the user: each is loaded as soon as its project is. All
changes to another project's methods are made in this package, with `patches.extends`.
"""

from twofold.integrations import float_layers as float_layers
from twofold.integrations import streams as streams
from twofold.integrations.patches import load_after_import

load_after_import(
    {
        "accelerate.accelerator": "twofold.integrations.accelerate_saving",
        "diffusers.loaders.lora_pipeline": "twofold.integrations.diffusers_lora",
        "diffusers.loaders.peft": "twofold.integrations.diffusers_merging",
        "diffusers.models.attention": "twofold.integrations.diffusers_layers",
        "diffusers.models.attention_dispatch": "twofold.integrations.diffusers_blocks",
        "diffusers.models.modeling_utils": "twofold.integrations.diffusers_saving",
        "diffusers.pipelines.pipeline_utils": "twofold.integrations.diffusers_pipelines",
        "huggingface_hub.hub_mixin": "twofold.integrations.hub_saving",
        "peft": "twofold.integrations.peft",
        "torch.distributed.checkpoint": "twofold.integrations.dcp",
        "torch.distributed.fsdp._fully_shard._fsdp_param": "twofold.integrations.fsdp",
        "torch.utils.flop_counter": "twofold.integrations.flop_counter",
        "torchtitan.models.common.linear.linear": "twofold.integrations.torchtitan",
        "transformers.modeling_utils": "twofold.integrations.transformers_saving",
        "transformers.trainer": "twofold.integrations.transformers_trainer",
    }
)
load_after_import({"transformers.modeling_utils": "twofold.integrations.transformers_layers"})
