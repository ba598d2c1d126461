"""Keeps FSDP2's `param_dtype` from casting FP8 weights, which mean nothing without their scales."""

from typing import Any

from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam

from twofold.common.dtypes import FP8
from twofold.integrations.patches import extends
from twofold.nn.layer import Layer


@extends(FSDPParam, "init_dtype_attrs")
def _init_dtype_attrs(original: Any, parameter: Any, *args: Any, **kwargs: Any) -> None:
    original(parameter, *args, **kwargs)
    if parameter.orig_dtype in FP8 and isinstance(parameter._module_info.module, Layer):
        parameter.param_dtype = None
