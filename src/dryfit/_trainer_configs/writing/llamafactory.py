"""Writes LLaMA-Factory's keys."""

from dryfit._trainer_configs.writing.trainer import TrainerWriter
from dryfit._trainer_configs.writing.writer import writes
from dryfit._workload.lora_targets import ALL_LINEAR

_BITS = {"nf4": 4, "nf4-double": 4, "int8": 8}


class LlamaFactoryWriter(TrainerWriter):
    length_keys = ("cutoff_len",)

    def optimizer(self) -> None:
        self.main.switch("use_muon", self.new.optimizer == "muon")
        if self.new.optimizer != "muon":
            super().optimizer()

    def weights_dtype(self) -> None:
        """Frozen weights are in 16 bits anyway, and ZeRO-3 refuses the key."""
        if not self.new.lora:
            self.main.switch("pure_bf16", self.new.precision == "bf16" and self.mesh.sharding != "zero3", "bf16")

    def attention(self) -> None:
        if self.new.attention:
            self.main.set("flash_attn", "disabled" if self.new.attention == "eager" else "sdpa", "model_name_or_path")

    def recomputation(self) -> None:
        if self.changes("checkpointing"):
            self.main.switch("disable_gradient_checkpointing", not self.new.checkpointing, self.batch_key)
            if not self.new.checkpointing:
                self.main.switch("gradient_checkpointing", False)
        self.main.switch("use_unsloth_gc", "activations" in self.new.offload, self.batch_key)

    def kernels(self) -> None:
        self.main.switch("enable_liger_kernel", self.new.fused_kernels, "model_name_or_path")

    def enter_fsdp(self) -> None:
        """The model loads by what accelerate's launcher puts into the environment, before Trainer's keys count."""
        self.enter_fsdp_through_accelerate({"cpu_ram_efficient_loading": True})

    @writes("packing")
    def packing(self) -> None:
        self.main.set("packing", self.new.packing, "cutoff_len", default=self.main.get("stage") == "pt")
        if not self.new.packing:
            self.main.switch("neat_packing", False)

    @writes("objective")
    def objective(self) -> None:
        self.main.set("stage", self.new.objective)

    @writes("fp8")
    def fp8(self) -> None:
        self.main.switch("fp8", self.new.fp8, "bf16")

    @writes("lora", "lora_targets", "lora_dropout")
    def adapters(self) -> None:
        self.main.set("finetuning_type", "lora" if self.new.lora else "full")
        if not self.new.lora:
            return
        self.main.set("lora_rank", self.new.lora, "finetuning_type")
        self.main.set("lora_dropout", self.settings["lora_dropout"], "lora_rank", default=0.0)
        if self.changes("lora_targets") and self.new.lora_targets:
            targets = "all" if ALL_LINEAR in self.new.lora_targets else ",".join(self.new.lora_targets)
            self.main.set("lora_target", targets, "lora_rank", default="all")

    @writes("quant")
    def quantization(self) -> None:
        if self.new.quant not in _BITS:
            self.main.remove("quantization_bit")
            return
        self.main.set("quantization_bit", _BITS[self.new.quant], "model_name_or_path")
        if _BITS[self.new.quant] == 4:
            self.main.set("double_quantization", self.new.quant == "nf4-double", "quantization_bit", default=True)
