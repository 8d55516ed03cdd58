"""Reads which kernels an axolotl config chooses: attention, Liger's, the loss, LoRA's and torch.compile."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys, shown
from dryfit._trainer_configs.readers.arguments import set_fused_kernels
from dryfit._trainer_configs.readers.shared import read_attention

_OLD_ATTENTION_KEYS = {
    "xformers_attention": "xformers",
    "sage_attention": "sage",
    "flex_attention": "flex_attention",
    "flash_attention": "flash_attention_2",
    "sdp_attention": "sdpa",
    "eager_attention": "eager",
}
_LORA_KERNELS = ("lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel")
# The plugins that change nothing, or whose keys are read.
_KNOWN_PLUGINS = ("liger", "cutcrossentropy", "lmeval", "swanlab", "contextparallel", "expertparallel")


def read_kernels(keys: Keys, draft: Draft) -> None:
    old_keys = [name for name in _OLD_ATTENTION_KEYS if keys.switch(name)]
    if old_keys and not keys.has("attn_implementation"):
        read_attention(keys, draft, old_keys[0], _OLD_ATTENTION_KEYS[old_keys[0]])
    read_attention(keys, draft, "attn_implementation", keys.text("attn_implementation"))

    draft.set(compile=keys.is_auto("torch_compile") or keys.switch("torch_compile"))
    if keys.switch("torch_compile_regional"):
        draft.set_habits(compile_scope="blocks")
    if keys.switch("chunked_cross_entropy"):
        draft.set(loss_kernel="chunked")
        draft.set_habits(loss_chunks=keys.count("chunked_cross_entropy_num_chunks", most=1024))
    if keys.switch("flash_attn_cross_entropy"):
        draft.set(loss_kernel="in-place")
    _read_plugins(keys, draft)
    _read_lora_kernels(keys, draft)


def _read_plugins(keys: Keys, draft: Draft) -> None:
    plugins = {name.rpartition(".")[2].lower().removesuffix("plugin"): name for name in keys.names("plugins")}
    if others := [name for kind, name in plugins.items() if kind not in _KNOWN_PLUGINS]:
        names = ", ".join(shown(name.rpartition(".")[2]) for name in others[:8])
        draft.warnings.append(f"plugins: {names} is not modelled, and may change memory or speed")

    liger = [name for name in map(str, keys.values) if name.startswith("liger_") and keys.values[name] is True]
    norms, rotary = keys.switch("liger_rms_norm", "liger_layer_norm"), keys.switch("liger_rope")
    activations = keys.switch("liger_glu_activation", "liger_swiglu")
    is_in_place, is_fused = keys.switch("liger_cross_entropy"), keys.switch("liger_fused_linear_cross_entropy")
    if "liger" in plugins:
        set_fused_kernels(draft, bool(norms), bool(rotary), bool(activations))
        draft.set(loss_kernel="fused-linear" if is_fused else "in-place" if is_in_place else None)
    elif liger:
        draft.warnings.append(f"{liger[0]} has no effect, since plugins lacks axolotl.integrations.liger.LigerPlugin")

    is_cut = keys.switch("cut_cross_entropy")
    if "cutcrossentropy" in plugins and is_cut is not False:
        draft.set(loss_kernel="fused-linear")
        draft.set_habits(cut_cross_entropy=True)
    elif is_cut:
        draft.warnings.append("cut_cross_entropy has no effect, since plugins lacks its CutCrossEntropyPlugin")


def _read_lora_kernels(keys: Keys, draft: Draft) -> None:
    """Read the fused LoRA kernels, which switch themselves on unless a key names one of them."""
    chosen = [keys.switch(name) for name in _LORA_KERNELS]
    if not draft.effective("lora"):
        return
    is_automatic = chosen == [None] * len(chosen) and keys.switch("lora_embedding_kernel") is None
    draft.set_habits(fused_lora=not keys.switch("trust_remote_code") if is_automatic else all(chosen))
    if any(chosen) and not all(chosen):
        name = _LORA_KERNELS[chosen.index(True)]
        draft.not_modelled(keys, name, instead="without all three LoRA kernels none is counted, which errs high")
