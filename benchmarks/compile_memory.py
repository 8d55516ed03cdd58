"""Sets the memory that dryfit predicts under --compile beside that of torch.compile itself, on a CPU.

    python benchmarks/compile_memory.py [--inductor] [MODEL ...]

`saved` is what the min-cut partitioner leaves for backward, under Inductor's decompositions. With --inductor, which
needs a C++ compiler and minutes, each model is compiled in full, and `peak` is the most that its pass holds besides
weights and inputs, as torch's profiler counts it.
"""

import sys
from itertools import accumulate

import torch
import torchvision
import transformers
from torch.profiler import ProfilerActivity, profile

import dryfit
from dryfit._ir.trace import BACKWARD_PHASES
from dryfit._transform.program import as_stored

WIDTHS = {"hidden_size": 128, "intermediate_size": 448, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = WIDTHS | {"num_key_value_heads": 4, "head_dim": 32, "vocab_size": 512, "use_cache": False}
NO_DROPOUT = {"attn_pdrop": 0.0, "attention_probs_dropout_prob": 0.0}  # with it, a CPU has no fused attention


def language_model(kind, settings, *, head="AutoModelForCausalLM", lora=False, **options):
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = getattr(transformers, head).from_config(config, dtype=torch.bfloat16, **options).train()
    if lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
    tokens = torch.randint(512, (8, 256))
    return model, {"input_ids": tokens, "labels": tokens}


def image_model(model):
    return model.train(), {"x": torch.randn(16, 3, 64, 64)}


MODELS = {
    "llama": lambda: language_model("llama", DECODER),
    "llama-lora": lambda: language_model("llama", DECODER, lora=True),
    "llama-eager-attention": lambda: language_model("llama", DECODER, attn_implementation="eager"),
    "qwen3": lambda: language_model("qwen3", DECODER),
    "gemma3": lambda: language_model("gemma3_text", DECODER),
    "gpt2": lambda: language_model(
        "gpt2", {"n_embd": 128, "n_layer": 2, "n_head": 4, "vocab_size": 512, "use_cache": False} | NO_DROPOUT
    ),
    "bert": lambda: language_model("bert", WIDTHS | {"vocab_size": 512} | NO_DROPOUT, head="AutoModelForMaskedLM"),
    "vit": lambda: image_model(torchvision.models.VisionTransformer(64, 4, 2, 4, 128, 512)),
    "resnet": lambda: image_model(torchvision.models.ResNet(torchvision.models.resnet.Bottleneck, [2, 2, 1, 1])),
    "mobilenet": lambda: image_model(torchvision.models.mobilenet_v3_small()),
}


def loss_of(output):
    return output.loss if hasattr(output, "loss") else output.sum()


def saved_bytes(compiled, model, inputs):
    given = {tensor.untyped_storage().data_ptr() for tensor in (*model.state_dict().values(), *inputs.values())}
    saved = {}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in given:
            saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss_of(compiled(**inputs))
    return sum(saved.values())


def peak_bytes(compiled, model, inputs):
    loss_of(compiled(**inputs)).backward()
    model.zero_grad()
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        loss_of(compiled(**inputs)).backward()
    model.zero_grad()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return max(accumulate(changes))


def predicted(model, inputs, **options):
    trace = as_stored(dryfit.trace(model, kwargs=inputs, loss=loss_of, gpu="h100", **options))
    alive = peak = saved = 0
    for op in trace.ops:
        saved = saved or (alive if op.phase in BACKWARD_PHASES else 0)
        alive += sum(trace.storages[storage].nbytes for storage in op.allocates)
        peak = max(peak, alive)
        alive -= sum(trace.storages[storage].nbytes for storage in op.frees)
    return saved, peak


def main():
    in_full = "--inductor" in sys.argv
    backend = "inductor" if in_full else "aot_eager_decomp_partition"
    for name in [name for name in sys.argv[1:] if name != "--inductor"] or MODELS:
        model, inputs = MODELS[name]()
        (saved, peak), (eager_saved, eager_peak) = predicted(model, inputs, compile=True), predicted(model, inputs)
        torch.compiler.reset()
        compiled = torch.compile(model, backend=backend, dynamic=False)
        figures = [("saved", saved_bytes(compiled, model, inputs), saved, eager_saved)]
        if in_full:
            figures.append(("peak", peak_bytes(compiled, model, inputs), peak, eager_peak))
        for figure, real, ours, eager in figures:
            errors = f"dryfit {ours / real - 1:+.1%}, eager {eager / real - 1:+.0%}"
            print(f"{name:22} {figure:5} {real / 1e6:6.1f} MB: {errors}", flush=True)


if __name__ == "__main__":
    main()
