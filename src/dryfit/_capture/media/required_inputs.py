"""Inputs that some transformers models cannot run without, beside or instead of tokens, pixels and audio."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from dryfit._capture.config_settings import ordinary_token, setting
from dryfit._capture.examples import filled, unknown
from dryfit._capture.media.features import forward_parameters

_INSTRUCTION_TOKENS = 16  # of a second text, such as the one that InstructBLIP's Q-Former reads
_REGIONS = 36  # that a detector finds in an image, as in LXMERT's paper


def required_inputs(model: Any, inputs: Mapping[str, Tensor], batch: int) -> dict[str, Tensor]:
    """Return the arguments that the model needs and that `inputs` lacks, as far as its config gives their shapes."""
    accepted, config = forward_parameters(model), model.config
    made = _series(config, batch) if "past_values" in accepted else {}
    for name, parameter in accepted.items():
        if parameter.default is parameter.empty and name.endswith("_input_ids"):
            made[name] = filled((batch, _INSTRUCTION_TOKENS), ordinary_token(config))
    if "input_ids" in inputs:
        made["bbox"] = filled((*inputs["input_ids"].shape, 4), 0)
    for name, width in (("visual_feats", "visual_feat_dim"), ("visual_pos", "visual_pos_dim")):
        if setting(config, width):
            made[name] = unknown(batch, _REGIONS, setting(config, width))
    return {
        name: tensor.to(model.dtype) if tensor.is_floating_point() and tensor.dtype != model.dtype else tensor
        for name, tensor in made.items()
        if name in accepted and name not in inputs
    }


def _series(config: Any, batch: int) -> dict[str, Tensor]:
    """Return the past of a time series, and the future that it is trained on if it has a decoder."""
    if not (steps := setting(config, "context_length")):
        return {}
    if not (lags := setting(config, "lags_sequence")):
        channels = setting(config, "num_input_channels")
        return {"past_values": unknown(batch, steps, *([channels] if channels else []))}
    channels = (config.input_size,) if config.input_size > 1 else ()
    past, future = (batch, steps + max(lags)), (batch, config.prediction_length)
    series = {"past_observed_mask": filled((*past, *channels), 1)}
    for name, shape in (("past", past), ("future", future)):
        series[f"{name}_values"] = unknown(*shape, *channels)
        series[f"{name}_time_features"] = unknown(*shape, config.num_time_features + config.num_dynamic_real_features)
    if count := config.num_static_categorical_features:
        series["static_categorical_features"] = filled((batch, count), 0)
    if count := config.num_static_real_features:
        series["static_real_features"] = unknown(batch, count)
    return series
