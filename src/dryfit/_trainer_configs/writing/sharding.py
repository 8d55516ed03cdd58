"""Writes FSDP's and DeepSpeed's settings for the trainers that run on accelerate, in whichever file holds them."""

import math
from typing import Any

from dryfit._trainer_configs.readers.accelerate import TRL_PRESETS
from dryfit._trainer_configs.writing.edit import REMOVED, Section
from dryfit._trainer_configs.writing.writer import Writer, writes
from dryfit._workload.mesh import mesh_of

NEW_FILES = {"deepspeed": "deepspeed.json", "accelerate": "accelerate.yaml"}

_ZERO_HABITS = ("reduce_bucket_size", "overlap_comm", "contiguous_gradients", "sub_group_size")
# Their keys may also start with stage3_.
_STAGE_3_HABITS = ("prefetch_bucket_size", "param_persistence_threshold", "max_live_parameters", "max_reuse_distance")
_OFFLOAD_KEYS = {"optimizer": "offload_optimizer", "weights": "offload_param"}
_FROM_TRAINER = (
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
)
_FSDP1_STRATEGIES = ("full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard")


class ShardingWriter(Writer):
    """Settings stay in the file that has them. New ones go into the main file, or a DeepSpeed file that it names."""

    fsdp_offload_key = "cpu_offload"  # in the main file's fsdp_config

    @property
    def accelerate(self) -> Section:
        return Section(self.files, "accelerate")

    @property
    def deepspeed(self) -> Section:
        """DeepSpeed's own settings, which the main file may hold inline."""
        is_inline = isinstance(self.main.get("deepspeed"), dict)
        return self.main.within("deepspeed") if is_inline else Section(self.files, "deepspeed")

    @property
    def fsdp_config(self) -> Section:
        """The main file's settings of FSDP, which may be in a JSON file that it names."""
        named = Section(self.files, "fsdp")
        return named if "" in named else self.main.within("fsdp_config")

    @property
    def offloaded_state(self) -> set[str]:
        return set(self.settings["offloaded_state"])

    @writes("parallel", "offloaded_state", "keep_gathered", *_ZERO_HABITS, *_STAGE_3_HABITS)
    def sharding(self) -> None:
        old, new = (kind and kind.rstrip("123") for kind in (mesh_of(self.old).sharding, self.mesh.sharding))
        if self._leaves_preset():
            old = None
        if new != "fsdp" and old == "fsdp":
            self._leave_fsdp()
        if new != "zero" and (old == "zero" or new == "fsdp"):  # a DeepSpeed file of stage 0 shards nothing
            self._leave_deepspeed()
        if new == "zero":
            self._zero()
        elif new == "fsdp":
            if old != new:
                self.enter_fsdp()
            self._fsdp()

    def _leaves_preset(self) -> bool:
        """TRL's ready-made accelerate files cannot be edited, so the plain one takes the place of one that shards."""
        if is_preset := self.main.get("accelerate_config") in TRL_PRESETS:
            self.main.set("accelerate_config", "multi_gpu")
        return is_preset

    @writes()
    def processes(self) -> None:
        if "num_processes" in self.main:
            self.main.set("num_processes", self.mesh.gpus)
        if "" not in self.accelerate:
            return
        self.accelerate.set("num_processes", self.mesh.gpus)
        self.accelerate.set("num_machines", math.ceil(self.mesh.gpus / self.new.gpus_per_node), default=1)
        if self.accelerate.get("distributed_type", "NO") in ("NO", False, "MULTI_GPU"):
            self.accelerate.set("distributed_type", "MULTI_GPU" if self.mesh.gpus > 1 else "NO")

    @writes()
    def batch_in_companions(self) -> None:
        """Trainer stops if a number in DeepSpeed's file differs from its own."""
        batch, accumulate = self.settings["batch"], self.settings["accumulate"]
        for key, value in zip(
            _FROM_TRAINER, (batch * accumulate * self.mesh.replicas, batch, accumulate), strict=False
        ):
            for section in (self.deepspeed, self.accelerate.within("deepspeed_config")):
                if section.get(key, "auto") != "auto":
                    section.set(key, value)

    @writes("fsdp_sync_each_batch")
    def gradient_sync(self) -> None:
        if self.mesh.sharding == "fsdp":
            key = "accelerator_config.gradient_accumulation_kwargs.sync_each_batch"
            self.main.switch(key, self.settings["fsdp_sync_each_batch"], "gradient_accumulation_steps")

    def precision_in_companions(self, half: str | None) -> None:
        """Make the other files agree on bf16 or fp16, where they state it."""
        if "mixed_precision" in self.accelerate:
            self.accelerate.set("mixed_precision", half or "no")
        for name in ("bf16", "fp16") if "" in self.deepspeed else ():
            if self.deepspeed.get(f"{name}.enabled") != "auto":
                self.deepspeed.switch(f"{name}.enabled", name == half)

    def enter_fsdp(self) -> None:
        # Otherwise every process loads the whole model. Quantized weights cannot be sent from the first to the others.
        loading = {} if self.new.quant else {"cpu_ram_efficient_loading": True}
        if self.mesh.replicate > 1:  # only accelerate's file can say so
            self.enter_fsdp_through_accelerate(loading)
            return
        self.main.set("fsdp", True)
        self.main.set("fsdp_config", {"version": 2, **loading}, "fsdp")

    def enter_fsdp_through_accelerate(self, settings: dict[str, Any]) -> None:
        if "" not in self.accelerate:
            mixed = next((name for name in ("bf16", "fp16") if self.main.get(name)), None)
            self.accelerate.set("", {"compute_environment": "LOCAL_MACHINE", "mixed_precision": mixed or "no"})
        self.accelerate.set("distributed_type", "FSDP")
        settings = {
            "version": 2,
            "auto_wrap_policy": "TRANSFORMER_BASED_WRAP",
            "reshard_after_forward": True,
        } | settings
        self.accelerate.set(
            "fsdp_config", {f"fsdp_{key}": value for key, value in settings.items()}, "distributed_type"
        )

    def _leave_fsdp(self) -> None:
        self.main.remove("fsdp", "fsdp_config", "fsdp_version")
        Section(self.files, "fsdp").remove("")
        self._leave_in_accelerate("FSDP", "fsdp_config", "parallelism_config")

    def _leave_deepspeed(self) -> None:
        self.main.remove("deepspeed")
        Section(self.files, "deepspeed").remove("")
        self._leave_in_accelerate("DEEPSPEED", "deepspeed_config")

    def _leave_in_accelerate(self, kind: str, *keys: str) -> None:
        if self.accelerate.get("distributed_type") == kind:
            self.accelerate.set("distributed_type", "MULTI_GPU")
            self.accelerate.remove(*keys)

    def _fsdp(self) -> None:
        is_accelerates = self.accelerate.get("distributed_type") == "FSDP" and not self.main.get("fsdp_config")
        section = self.accelerate.within("fsdp_config") if is_accelerates else self.fsdp_config
        has_prefix = is_accelerates or any(
            key.startswith("fsdp_") and key != "fsdp_version" for key in self._keys(section)
        )

        def spelled(*names: str) -> str:
            prefixes = ("fsdp_", "") if has_prefix else ("", "fsdp_")
            return section.spelling(*(prefix + name for name in names for prefix in prefixes))

        offload = spelled(
            "offload_params" if is_accelerates else self.fsdp_offload_key, "offload_params", "cpu_offload"
        )
        if not (self._in_option_list() and offload not in section):
            section.switch(offload, self.offloaded_state)
        key = spelled("reshard_after_forward", "sharding_strategy")
        if isinstance(stated := section.get(key), str) and stated.lower() in _FSDP1_STRATEGIES:
            section.set(key, self._fsdp1_strategy().upper() if stated.isupper() else self._fsdp1_strategy())
        elif self.changes("keep_gathered") and (key in section or not self._in_option_list()):
            section.set(key, not self.new.keep_gathered, default=True)
        self._write_option_list(has_offload=bool(self.offloaded_state) and offload not in section)
        if is_accelerates and (self.mesh.replicate > 1 or "parallelism_config" in self.accelerate):
            for name, size in (("dp_replicate", self.mesh.replicate), ("dp_shard", self.mesh.shard)):
                self.accelerate.set(f"parallelism_config.parallelism_config_{name}_size", size)

    @staticmethod
    def _keys(section: Section) -> list[str]:
        content = section.get("")
        return list(map(str, content)) if isinstance(content, dict) else []

    def _in_option_list(self) -> bool:
        """Return whether the main file has the older kind of `fsdp`, such as `full_shard auto_wrap offload`."""
        return bool(self.main.get("fsdp")) and isinstance(self.main.get("fsdp"), str | list)

    def _fsdp1_strategy(self) -> str:
        return _FSDP1_STRATEGIES[2 * (self.mesh.replicate > 1) + self.new.keep_gathered]

    def _write_option_list(self, *, has_offload: bool) -> None:
        if not self._in_option_list():
            return
        stated = self.main.get("fsdp")
        words = [
            self._fsdp1_strategy() if word in _FSDP1_STRATEGIES else word
            for word in (stated.split() if isinstance(stated, str) else stated)
            if word != "offload" or self.offloaded_state
        ]
        words += ["offload"] if has_offload and "offload" not in words else []
        self.main.set("fsdp", " ".join(words) if isinstance(stated, str) else words)

    def _zero(self) -> None:
        stage = int(str(self.mesh.sharding)[-1])
        if "" not in self.deepspeed and self.accelerate.get("distributed_type") == "DEEPSPEED":
            self._zero_in_accelerate(stage)
            return
        if "" not in self.deepspeed:
            self.main.set("deepspeed", NEW_FILES["deepspeed"])
            automatic = {name: {"enabled": "auto"} for name in ("bf16", "fp16")}
            self.deepspeed.set("", dict.fromkeys(_FROM_TRAINER, "auto") | automatic)
        zero = self.deepspeed.within("zero_optimization")
        if stage == 3 and zero.get("stage") != 3:  # or Trainer saves shards, and no model
            saving = "gather_16bit_weights_on_model_save"
            zero.set("stage", stage)
            zero.set(zero.spelling(f"stage3_{saving}", saving), True)
        zero.set("stage", stage)
        for part, key in _OFFLOAD_KEYS.items():
            if part not in self.offloaded_state and zero.get(f"{key}.device", "none") != "none":
                zero.remove(key)
            elif part in self.offloaded_state and zero.get(f"{key}.device", "none") == "none":
                zero.set(f"{key}.device", "cpu")
                zero.set(f"{key}.pin_memory", True)
        for name in filter(self.differs, (*_ZERO_HABITS, *_STAGE_3_HABITS)):
            key = zero.spelling(f"stage3_{name}", name) if name in _STAGE_3_HABITS else name
            zero.set(key, REMOVED if self.settings[name] is None else self.settings[name])

    def _zero_in_accelerate(self, stage: int) -> None:
        section = self.accelerate.within("deepspeed_config")
        if stage == 3 and section.get("zero_stage") != 3:
            section.switch("zero3_init_flag", True)
            section.switch("zero3_save_16bit_model", True)
        section.set("zero_stage", stage)
        for part, key in _OFFLOAD_KEYS.items():
            if (part in self.offloaded_state) == (section.get(f"{key}_device", "none") == "none"):
                section.set(f"{key}_device", "cpu" if part in self.offloaded_state else "none")
