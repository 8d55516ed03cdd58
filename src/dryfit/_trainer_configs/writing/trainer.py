"""Writes the keys of transformers' Trainer, and those that TRL adds."""

from typing import Any

from dryfit._trainer_configs.writing.sharding import ShardingWriter
from dryfit._trainer_configs.writing.writer import writes
from dryfit._workload.lora_targets import target_modules

OPTIMIZER_NAMES = {
    "adamw": "adamw_torch",
    "adamw-fused": "adamw_torch_fused",
    "adamw-8bit": "adamw_bnb_8bit",
    "paged-adamw-8bit": "paged_adamw_8bit",
    "adafactor": "adafactor",
    "muon": "muon",
    "sgd": "sgd",
}
_EIGHT_BIT_ON_SHARDS = "adamw_torch_8bit"  # torchao's, since those of bitsandbytes fail on FSDP2's tensors
_HALF_NAMES = {"bfloat16": "bf16", "float16": "fp16"}


class TrainerWriter(ShardingWriter):
    """The model's keys are those of transformers' example scripts. Adapters and quantization are left to code there."""

    batch_key = "per_device_train_batch_size"
    optimizer_key = "optim"
    prompt_key, completion_key = "max_prompt_length", "max_completion_length"
    length_keys: tuple[str, ...] = ("block_size", "max_seq_length", "max_length")

    @property
    def half(self) -> str | None:
        """The name of the 16-bit type that products run in, if they do."""
        return _HALF_NAMES.get(self.new.compute_dtype)

    @property
    def recomputes(self) -> bool:
        return self.new.checkpointing or bool(self.new.recompute)

    @writes("seq")
    def length(self) -> None:
        if self.new.objective == "grpo" and self.main.get(self.prompt_key):
            self.main.set(self.prompt_key, self.new.seq)
        elif self.new.objective != "grpo" or self.new.trainer != "trl":  # whose prompts are as long as they come
            self.main.set(self.main.spelling(*self.length_keys), self.new.seq)

    @writes("new_tokens")
    def completion_length(self) -> None:
        if self.new.new_tokens:
            self.main.set(self.completion_key, self.new.new_tokens)

    @writes("batch", "accumulate")
    def batch(self) -> None:
        if self.changes("batch"):
            self.main.set(self.batch_key, self.settings["batch"])
        if self.changes("accumulate"):
            self.main.set("gradient_accumulation_steps", self.settings["accumulate"], self.batch_key)

    @writes("optimizer", "parallel")
    def optimizer(self) -> None:
        if self.new.optimizer == "adamw-8bit" and self.mesh.sharding == "fsdp":
            self.main.set(self.optimizer_key, _EIGHT_BIT_ON_SHARDS)
        elif self.changes("optimizer") and self.new.optimizer in OPTIMIZER_NAMES:
            self.main.set(self.optimizer_key, OPTIMIZER_NAMES[self.new.optimizer])
        if self.differs("optimizer"):  # DeepSpeed's own would take the place of Trainer's
            self.deepspeed.remove("optimizer")

    @writes("precision")
    def precision(self) -> None:
        self.weights_dtype()
        self.main.set("bf16", self.half == "bf16")
        self.main.switch("fp16", self.half == "fp16", "bf16")
        if self.new.dtypes.allows_tf32 or not self.half:
            self.main.switch("tf32", self.new.dtypes.allows_tf32, "bf16")
        self.precision_in_companions(self.half)

    def weights_dtype(self) -> None:
        dtypes = self.new.dtypes
        dtype = dtypes.master if self.mesh.sharding == "fsdp" else dtypes.parameter
        self.main.set(self.main.spelling("dtype", "torch_dtype"), dtype, "model_name_or_path")

    @writes("attention")
    def attention(self) -> None:
        if self.new.attention:
            self.main.set("attn_implementation", self.new.attention, "model_name_or_path")

    @writes("checkpointing", "recompute", "offload")
    def recomputation(self) -> None:
        key = self.main.spelling("gradient_checkpointing", "activation_checkpointing")
        if self.changes("checkpointing", "recompute") and not self.keeps_fsdps_checkpointing():
            self.main.set(key, self.recomputes)
        every = (self.new.recompute or "").partition("=")[2]
        self.main.set(f"{key}_kwargs.every_n_layers", int(every or 1), key, default=1)
        self.activation_offload(key, "activations" in self.new.offload)

    def keeps_fsdps_checkpointing(self) -> bool:
        """Trainer refuses its own checkpointing beside FSDP's, which is turned off unless it is what is wanted."""
        sections = (self.fsdp_config, self.accelerate.within("fsdp_config"))
        keys = ("activation_checkpointing", "fsdp_activation_checkpointing")
        stated = [(section, key) for section in sections for key in keys if section.get(key)]
        for section, key in () if self.new.checkpointing else stated:
            section.set(key, False)
        return bool(stated) and self.new.checkpointing

    def activation_offload(self, checkpointing_key: str, is_on: bool) -> None:
        self.main.switch(f"{checkpointing_key}_kwargs.offload", is_on, checkpointing_key)

    @writes("loss_kernel", "fused_kernels")
    def kernels(self) -> None:
        loss, is_fused = self.settings["loss_kernel"], self.new.fused_kernels
        self.main.switch("use_liger_kernel", is_fused or loss != "plain")
        if self.main.get("use_liger_kernel"):
            liger = self.main.within("liger_kernel_config")
            liger.set("fused_linear_cross_entropy", loss == "fused-linear", default=True)
            liger.set("cross_entropy", loss == "in-place", default=False)
            for key in ("rms_norm", "rope", "swiglu", "geglu"):
                liger.set(key, is_fused, default=True)

    @writes("compile")
    def compilation(self) -> None:
        self.main.switch("torch_compile", self.new.compile)


class TrlWriter(TrainerWriter):
    length_keys = ("max_length", "max_seq_length")

    def activation_offload(self, checkpointing_key: str, is_on: bool) -> None:
        self.main.switch("activation_offloading", is_on, checkpointing_key)

    def kernels(self) -> None:
        self.main.switch("use_liger_kernel", self.new.fused_kernels)

    @writes("packing")
    def packing(self) -> None:
        self.main.switch("packing", self.new.packing, *self.length_keys)

    @writes("lora", "lora_targets", "lora_dropout")
    def adapters(self) -> None:
        self.main.switch("use_peft", self.new.lora)
        if not self.new.lora:
            return
        self.main.set("lora_r", self.new.lora, "use_peft")
        self.main.set("lora_dropout", self.settings["lora_dropout"], "lora_r", default=0.05)
        if self.changes("lora_targets") and self.new.lora_targets:
            targets: Any = target_modules(self.new.lora_targets)
            self.main.set("lora_target_modules", targets, "lora_r")

    @writes("quant", "parallel")
    def quantization(self) -> None:
        is_4bit = self.new.quant in ("nf4", "nf4-double")
        if self.changes("quant"):
            self.main.switch("load_in_4bit", is_4bit, "use_peft")
            self.main.switch("load_in_8bit", self.new.quant == "int8", "use_peft")
            if is_4bit:
                self.main.switch("use_bnb_nested_quant", self.new.quant == "nf4-double", "load_in_4bit")
        if is_4bit and self.mesh.policy.parameters.is_sharded:  # only floats are sharded, and all must be of one type
            self.main.set("bnb_4bit_quant_storage", self.new.compute_dtype, "load_in_4bit")
            self.main.set(self.main.spelling("dtype", "torch_dtype"), self.new.compute_dtype, "model_name_or_path")
