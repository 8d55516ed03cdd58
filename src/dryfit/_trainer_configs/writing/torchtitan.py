"""Writes the keys of torchtitan's TOML."""

from dryfit._trainer_configs.writing.writer import Writer, writes

_SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe", "interleaved": "Interleaved1F1B"}
_FLOAT8, _MXFP8 = "quantize.linear.float8", "quantize.linear.mx"


class TorchtitanWriter(Writer):
    @writes("seq")
    def length(self) -> None:
        self.main.set("training.seq_len", self.new.seq)

    @writes("batch", "accumulate", "parallel")
    def batch(self) -> None:
        """A pipeline cuts the local batch into its micro-batches. Otherwise the global batch sets the accumulation."""
        training, batch, count = self.main.within("training"), self.settings["batch"], self.settings["accumulate"]
        local_batch = batch * count if self.mesh.pipeline > 1 else batch
        training.set(training.spelling("local_batch_size", "batch_size"), local_batch)
        if local_batch < batch * count or training.get("global_batch_size", -1) > 0:
            training.set("global_batch_size", batch * count * self.mesh.replicas)
        if self.mesh.pipeline > 1:
            self._set_parallelism("pipeline_parallel_microbatch_size", batch, 1)

    @writes()
    def degrees(self) -> None:
        self._set_parallelism("data_parallel_replicate_degree", self.mesh.replicate, 1)
        if self.main.get(self._key("data_parallel_shard_degree"), -1) != -1:  # which takes the GPUs that are left
            self._set_parallelism("data_parallel_shard_degree", self.mesh.shard, -1)
        for kind in ("tensor", "context", "pipeline", "expert"):
            self._set_parallelism(f"{kind}_parallel_degree", getattr(self.mesh, kind), 1)
        if self.new.schedule and self.changes("schedule"):
            self._set_parallelism("pipeline_parallel_schedule", _SCHEDULES[self.new.schedule], "1F1B")

    def _key(self, name: str) -> str:
        """Earlier releases had the degrees in two other tables."""
        return self.main.spelling(*(f"{table}.{name}" for table in ("parallelism", "training", "experimental")))

    def _set_parallelism(self, name: str, value: object, default: object) -> None:
        self.main.set(self._key(name), value, default=default)

    @writes("keep_gathered", "parallel")
    def resharding(self) -> None:
        """By default it keeps the weights gathered in a pipeline, and only there."""
        policies = {True: "never", False: "always", self.mesh.pipeline > 1: "default"}
        if self.main.get(key := "parallelism.fsdp_reshard_after_forward") != (
            "never" if self.new.keep_gathered else "always"
        ):
            self.main.set(key, policies[self.new.keep_gathered], default="default")

    @writes("offload")
    def offload(self) -> None:
        self.main.switch("training.enable_cpu_offload", "optimizer" in self.new.offload)

    @writes("checkpointing", "recompute")
    def recomputation(self) -> None:
        mode = "full" if self.new.checkpointing else "selective" if self.new.recompute else "none"
        self.main.set("activation_checkpoint.mode", mode)
        if self.new.recompute:
            self.main.set("activation_checkpoint.selective_ac_option", self.new.recompute.partition("=")[2] or "op")

    @writes("compile", "loss_kernel")
    def compilation(self) -> None:
        is_compiled = {"model": self.new.compile, "loss": self.settings["loss_kernel"] == "compiled"}
        components = [name for name, is_on in is_compiled.items() if is_on]
        self.main.switch("compile.enable", components)
        if components and set(components) != set(self.main.get("compile.components", is_compiled)):
            self.main.set("compile.components", components)

    @writes("precision")
    def precision(self) -> None:
        self.main.set("training.dtype", self.new.dtypes.master, default="float32")
        self.main.set("training.mixed_precision_param", self.new.compute_dtype, default="bfloat16")

    @writes("optimizer")
    def optimizer(self) -> None:
        self.main.set("optimizer.name", "Adam" if self.new.optimizer == "adam" else "AdamW")
        kind = "fused" if self.new.optimizer == "adamw-fused" else "foreach"
        self.main.set("optimizer.implementation", kind, default="fused")

    @writes("fp8")
    def fp8(self) -> None:
        others = [
            name for name in self.main.get("model.converters", []) if name not in (_FLOAT8, _MXFP8, "float8", "mx")
        ]
        wanted = [_MXFP8 if self.new.fp8 == "mxfp8" else _FLOAT8] if self.new.fp8 else []
        self.main.set("model.converters", others + wanted, default=[])
        if self.new.fp8 in ("tensorwise", "rowwise"):
            self.main.set(f"{_FLOAT8}.recipe_name", self.new.fp8, default="tensorwise")
