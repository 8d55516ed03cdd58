"""Compares dryfit's weight bytes with those of tiny models that the real quantization libraries load on a CPU.

    python benchmarks/quantization.py

It needs bitsandbytes and compressed-tensors. fp8 is quantized by transformers' own code, with its check for a GPU
switched off. The rows go to benchmarks/results/quantization.csv.
"""

import csv
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

import dryfit

RESULTS = Path(__file__).parent / "results/quantization.csv"
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 512}
DECODER = SIZES | {"intermediate_size": 512, "num_key_value_heads": 4, "pad_token_id": 0}
EXPERTS = DECODER | {"num_experts_per_tok": 2}
VISION = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama, tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "llama, odd width": ("LlamaForCausalLM", DECODER | {"intermediate_size": 704}),
    "llama classifier": ("LlamaForSequenceClassification", DECODER),
    "gpt2": ("GPT2LMHeadModel", SIZES),
    "falcon": ("FalconForCausalLM", SIZES),
    "bert": ("BertForMaskedLM", SIZES | {"intermediate_size": 512}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 256, "d_ff": 512, "num_layers": 2, "decoder_start_token_id": 0}),
    "mixtral": ("MixtralForCausalLM", EXPERTS | {"num_local_experts": 4}),
    "qwen2_moe": (
        "Qwen2MoeForCausalLM",
        EXPERTS | {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": VISION | {"model_type": "siglip_vision_model", "image_size": 32},
            "image_token_index": 7,
        },
    ),
}
ON_LOADING = {
    "nf4": lambda: transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "int8": lambda: transformers.BitsAndBytesConfig(load_in_8bit=True),
    "fp8": transformers.FineGrainedFP8Config,
}
SAVED = {"load_in_4bit": True, "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "bfloat16"}


def weight_bytes(model: torch.nn.Module) -> int:
    """Return the bytes of the parameters, and of the scales that bitsandbytes hangs on them."""
    tensors = list(model.parameters())
    for parameter in model.parameters():
        state = getattr(parameter, "quant_state", None)
        tensors += [state.absmax, *([state.state2.absmax] if state.nested else [])] if state else []
        tensors += [parameter.SCB] if getattr(parameter, "SCB", None) is not None else []
    return sum(tensor.nbytes for tensor in tensors)


def predicted_bytes(folder: Path, quant: str | None = None) -> int:
    return dryfit.profile(folder, mode="infer", seq=16, quant=quant).param_bytes


def rows_of(model_class: type, settings: dict, scratch: Path) -> Iterator[tuple[str, int, int]]:
    plain, saved, compressed = scratch / "plain", scratch / "saved", scratch / "compressed"
    model = model_class._from_config(model_class.config_class(**settings), dtype=torch.bfloat16)
    model.save_pretrained(plain)
    for quant, config in ON_LOADING.items():
        with patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
            loaded = model_class.from_pretrained(plain, quantization_config=config(), device_map="cpu")
        yield f"--quant {quant}", weight_bytes(loaded), predicted_bytes(plain, quant)

    config = transformers.BitsAndBytesConfig(**SAVED)
    model_class.from_pretrained(plain, quantization_config=config, device_map="cpu").save_pretrained(saved)
    yield "fp4 checkpoint, double", weight_bytes(model_class.from_pretrained(saved)), predicted_bytes(saved)

    if model_class is transformers.LlamaForCausalLM and settings["intermediate_size"] % 128 == 0:
        groups = {"W4A16": ["re:.*mlp.*"], "FP8_DYNAMIC": ["Linear"]}
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*o_proj"]))
        for name, parameter in model.named_parameters():
            if name.endswith("_scale"):
                parameter.data.fill_(0.01)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(compressed)
        compressor.update_config(str(compressed))
        loaded = model_class.from_pretrained(compressed)
        loaded(torch.ones(1, 4, dtype=torch.long))
        yield "compressed-tensors, after a call", weight_bytes(loaded), predicted_bytes(compressed)


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with RESULTS.open("w", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["model", "quantization", "real_bytes", "dryfit_bytes", "error"])
        for name, (class_name, settings) in MODELS.items():
            with tempfile.TemporaryDirectory() as scratch:
                for way, real, predicted in rows_of(getattr(transformers, class_name), settings, Path(scratch)):
                    cells = [name, way, real, predicted, f"{predicted / real - 1:+.2%}"]
                    writer.writerow(cells)
                    print("{:<20}{:<34}{:>12,}{:>12,}{:>9}".format(*cells), flush=True)


if __name__ == "__main__":
    main()
