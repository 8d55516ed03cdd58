"""Writes axolotl's keys."""

from dryfit._base.errors import WorkloadError
from dryfit._trainer_configs.writing.trainer import TrainerWriter
from dryfit._trainer_configs.writing.writer import writes
from dryfit._workload.lora_targets import ALL_LINEAR, target_modules

_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
_LOSS_KEYS = {
    "fused-linear": "liger_fused_linear_cross_entropy",
    "in-place": "liger_cross_entropy",
    "chunked": "chunked_cross_entropy",
}
_OLD_ATTENTION_KEYS = {"sdpa": "sdp_attention", "eager": "eager_attention"}
_OTHER_OLD_ATTENTION_KEYS = ("flash_attention", "xformers_attention", "flex_attention", "sage_attention")


class AxolotlWriter(TrainerWriter):
    batch_key = "micro_batch_size"
    optimizer_key = "optimizer"
    prompt_key, completion_key = "max_prompt_len", "trl.max_completion_length"
    length_keys = ("sequence_len",)
    fsdp_offload_key = "offload_params"

    def batch(self) -> None:
        if not self.main.get("batch_size"):
            super().batch()
            return
        # It stands for the accumulation, and axolotl refuses both together.
        self.main.set(self.batch_key, self.settings["batch"])
        self.main.set("batch_size", self.settings["batch"] * self.settings["accumulate"])

    def weights_dtype(self) -> None:
        """The weights load in the type that `bf16` or `fp16` names."""

    def attention(self) -> None:
        old_keys = (*_OLD_ATTENTION_KEYS.values(), *_OTHER_OLD_ATTENTION_KEYS)
        if self.new.attention and any(map(self.main.get, old_keys)):
            for key in old_keys:
                self.main.switch(key, key == _OLD_ATTENTION_KEYS[self.new.attention], *old_keys)
        elif self.new.attention:
            self.main.set("attn_implementation", self.new.attention)

    @writes("checkpointing", "recompute", "offload", "offloaded_activations", "lora")
    def recomputation(self) -> None:
        key, is_selective = "gradient_checkpointing", self.new.recompute == "selective"
        if isinstance(self.main.get(key), str) and "activations" not in self.new.offload:  # an older way to offload
            self.main.set(key, self.recomputes)
        if self.changes("checkpointing", "recompute") and not self.keeps_fsdps_checkpointing():
            self.main.switch(key, self.recomputes)
            self.main.switch("selective_checkpointing", is_selective, key)
        if is_selective:
            self.main.switch(f"{key}_kwargs.use_reentrant", False)
        if "activations" not in self.new.offload:
            self.main.switch("activation_offloading", False)
        # With an adapter, the other kinds offload instead of recomputing.
        elif (
            is_selective
            or self.settings["offloaded_activations"] == "checkpoints"
            or (self.new.lora and self.recomputes)
        ):
            self.main.set("activation_offloading", "hidden_states", key)
        elif "activations" not in self.old.offload:
            self.main.switch(key, True)
            self.main.set("activation_offloading", True, key)

    def kernels(self) -> None:
        loss, is_fused = self.settings["loss_kernel"], self.new.fused_kernels
        plugins = self.main.get("plugins", [])
        needs_liger = (is_fused and self.changes("fused_kernels")) or (
            loss in ("fused-linear", "in-place") and self.changes("loss_kernel")
        )
        if needs_liger and not any(str(name).endswith("LigerPlugin") for name in plugins):
            self.main.set("plugins", [*plugins, _LIGER_PLUGIN])
        keys = ("liger_rms_norm", "liger_rope", self.main.spelling("liger_glu_activation", "liger_swiglu"))
        for key in keys if self.changes("fused_kernels") else ():
            self.main.switch(key, is_fused, *keys[::-1], *_LOSS_KEYS.values(), "plugins")
        if self.changes("loss_kernel"):
            if any("cut_cross_entropy" in str(name) for name in plugins):  # axolotl takes one such loss at a time
                self.main.set("cut_cross_entropy", False, "plugins")
            for kind, key in _LOSS_KEYS.items():
                self.main.switch(key, kind == loss, *keys[::-1], "plugins")

    def enter_fsdp(self) -> None:
        settings = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "reshard_after_forward": True}
        # With 4-bit weights, this also has them quantized on the CPU, so that no GPU ever holds the whole model.
        loading = {"cpu_ram_efficient_loading": True} if self.mesh.tensor == 1 else {}
        self.main.set("fsdp_version", 2)
        self.main.set("fsdp_config", settings | loading, "fsdp_version")

    @writes()
    def degrees(self) -> None:
        mesh = self.mesh
        context_key = self.main.spelling("context_parallel_size", "sequence_parallel_degree")
        self.main.set("tensor_parallel_size", mesh.tensor, default=1)
        self.main.set(context_key, mesh.context, default=1)
        if mesh.sharding != "fsdp":
            self.main.remove("dp_shard_size", "dp_replicate_size")
        elif (mesh.shard < mesh.gpus and self.changes("parallel")) or self.main.get("dp_shard_size"):
            self.main.set("dp_shard_size", mesh.shard)
            self.main.set("dp_replicate_size", mesh.replicate, "dp_shard_size", default=1)

    @writes("packing")
    def packing(self) -> None:
        self.main.switch("sample_packing", self.new.packing, "sequence_len")

    @writes("objective")
    def objective(self) -> None:
        if self.new.objective == "sft":
            self.main.remove("rl")
        else:
            self.main.set("rl", self.new.objective, "base_model")

    @writes("fp8", "parallel")
    def fp8(self) -> None:
        self.main.switch("fp8", self.new.fp8, "bf16")
        if self.new.fp8 != "tensorwise" or self.mesh.sharding != "fsdp":
            self.main.switch("fp8_enable_fsdp_float8_all_gather", False)
        if self.new.fp8:
            self.main.set("fp8_config.recipe", self.new.fp8, "fp8", default="tensorwise")
        else:
            self.main.remove("fp8_config")

    @writes("lora", "lora_targets", "lora_dropout", "quant")
    def adapters(self) -> None:
        is_4bit = self.new.quant in ("nf4", "nf4-double")
        if self.differs("quant") and self.main.get("model_quantization_config"):
            raise WorkloadError("axolotl quantizes no model that has a model_quantization_config. Drop --quant.")
        if self.new.lora:
            self.main.set("adapter", "qlora" if is_4bit else "lora")
        else:
            self.main.remove("adapter")
        self.main.switch("load_in_4bit", is_4bit, "load_in_8bit", "adapter")
        self.main.switch("load_in_8bit", self.new.quant == "int8", "adapter")
        if is_4bit:
            is_double = self.new.quant == "nf4-double"
            self.main.set("bnb_config_kwargs.bnb_4bit_use_double_quant", is_double, "load_in_4bit", default=True)
        if self.new.lora:
            self._lora(self.new.lora)

    def _lora(self, rank: int) -> None:
        self.main.set("lora_r", rank, "adapter")
        self.main.set("lora_alpha", self.main.get("lora_alpha", 2 * rank), "lora_r")
        self.main.set("lora_dropout", self.settings["lora_dropout"], "lora_alpha", default=0.0)
        if self.changes("lora_targets") and self.new.lora_targets:
            targets = target_modules(self.new.lora_targets)
            self.main.switch("lora_target_linear", targets == ALL_LINEAR, "lora_alpha")
            if targets != ALL_LINEAR:
                self.main.set("lora_target_modules", targets, "lora_alpha")
