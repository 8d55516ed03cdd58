"""Trains as the plan says. Start it with launch.sh.

job.json describes the model and the data, and trainer_args.json holds Trainer's arguments. Choose the learning rate
there: the one that dryfit wrote is only a common starting point.
"""

import argparse
import json
import math
import os
import re
import sys
from pathlib import Path
from typing import Any

import accelerate
import torch
import transformers
from checkpoints import Checkpoints
from chunked_loss import use_chunked_loss
from measuring import Measuring
from packing import PackedRows, RandomRows

JOB = json.loads(Path("job.json").read_text(encoding="utf-8"))
USES_FSDP = "fsdp" in (JOB["parallel"] or "")
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


def source(name: str) -> Any:
    """Return the checkpoint, the tokenizer or the data. On a rented machine, sky.yaml says where a local one went."""
    uploaded = os.environ.get(f"JOB_{name.upper()}")
    return str(Path(uploaded).expanduser()) if uploaded else JOB[name]


def say(message: str) -> None:
    accelerate.PartialState().print(message, flush=True)


def model_config() -> Any:
    if JOB["config"] is None:
        sys.exit("Build your model in train.py's model(), and your data in its dataset().")
    if JOB["checkpoint"]:
        return transformers.AutoConfig.from_pretrained(source("checkpoint"), revision=JOB["revision"])
    return transformers.AutoConfig.for_model(**JOB["config"])


def quantization(stored_as: str | None, compute_dtype: torch.dtype) -> dict[str, Any]:
    if JOB["quant"] in ("nf4", "nf4-double"):
        config = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=JOB["quant"] == "nf4-double",
            bnb_4bit_compute_dtype=compute_dtype,
            bnb_4bit_quant_storage=compute_dtype if USES_FSDP else torch.uint8,  # FSDP shards only floats
        )
    elif JOB["quant"] == "int8":
        config = transformers.BitsAndBytesConfig(load_in_8bit=True)
    elif JOB["quant"] == "fp8":
        config = transformers.FineGrainedFP8Config()
    elif stored_as == "mxfp4":  # neither this nor the next can be trained through while it is packed
        config = transformers.Mxfp4Config(dequantize=True)
    elif stored_as == "compressed-tensors":
        config = transformers.CompressedTensorsConfig(dequantize=True)
        if not hasattr(config, "dequantize"):  # before transformers 5.15
            config.run_compressed = False
    else:
        return {}
    return {"quantization_config": config}


def as_if_loaded(built: Any, dtype: torch.dtype) -> Any:
    """Give a model that was built from its config the ties and the fp32 modules that from_pretrained would."""
    for name in JOB["untied"]:
        owner, _, attribute = name.rpartition(".")
        setattr(built.get_submodule(owner), attribute, torch.nn.Parameter(built.get_parameter(name).detach().clone()))
    kept_wide = built._get_dtype_plan(dtype) if hasattr(built, "_get_dtype_plan") else built.dtype_plan
    for name, tensor in built.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and any(re.search(glob.replace("*", ".*"), name) for glob in kept_wide):
            tensor.data = tensor.data.float()
    return built


def base_model(arguments: Any) -> Any:
    config, model_class = model_config(), getattr(transformers, JOB["model_class"])
    stored = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", {}
    )
    is_quantized = bool(JOB["quant"] or stored)
    compute_dtype = DTYPES.get(JOB["precision"].removeprefix("amp-"), torch.float32)
    # FSDP casts weights to the compute dtype as it gathers them, which would scramble packed ones of another dtype.
    dtype = compute_dtype if USES_FSDP and is_quantized else DTYPES.get(JOB["precision"], torch.float32)
    for part in filter(None, (config, *(getattr(config, name, None) for name in config.sub_configs))):
        part.dtype = dtype  # an older _from_config leaves inner models their own
    options = {"dtype": dtype, "attn_implementation": JOB["attention"]}
    device = torch.device("cpu") if USES_FSDP else arguments.device  # under FSDP no GPU may hold the whole model
    if USES_FSDP and not is_quantized and arguments.process_index > 0:  # the first process sends it its shards
        with accelerate.init_empty_weights(include_buffers=False):
            empty = model_class._from_config(config, **options)
        empty.tie_weights()
        return as_if_loaded(empty, dtype)
    if not JOB["checkpoint"]:
        with device:
            return as_if_loaded(model_class._from_config(config, **options), dtype)
    options |= {"revision": JOB["revision"], "use_safetensors": True, "device_map": {"": device}}
    options |= quantization(stored and stored.get("quant_method"), compute_dtype)
    return model_class.from_pretrained(source("checkpoint"), **options)


def model(arguments: Any) -> Any:
    built = base_model(arguments)
    if JOB["lora"]:
        import peft

        targets = "all-linear" if "all-linear" in JOB["lora_targets"] else JOB["lora_targets"]
        task = "CAUSAL_LM" if JOB["model_class"].endswith(("ForCausalLM", "LMHeadModel")) else None
        built = peft.get_peft_model(built, peft.LoraConfig(r=JOB["lora"], target_modules=targets, task_type=task))
        built.active_peft_config.base_model_name_or_path = JOB["checkpoint"]  # and not where it was uploaded
        built.active_peft_config.revision = JOB["revision"]
    if JOB["chunked_loss"]:
        use_chunked_loss(built)
    return built


def dataset(arguments: Any, is_smoke_run: bool) -> Any:
    """Return this process's rows. A data set that has a length is instead shared among the processes by Trainer."""
    if not (JOB["data"] or (is_smoke_run and JOB["smoke"])):
        sys.exit("There is no data. Plan again with --data, or put yours in train.py's dataset().")
    vocabulary = model_config().get_text_config().vocab_size
    if not JOB["data"]:
        return RandomRows(vocabulary, JOB["seq"], arguments.process_index)
    tokenizer = None
    if JOB["tokenizer"]:
        revision = JOB["revision"] if JOB["tokenizer"] == JOB["checkpoint"] else None
        tokenizer = transformers.AutoTokenizer.from_pretrained(source("tokenizer"), revision=revision)
    with arguments.main_process_first(desc="reading the data"):
        return PackedRows(source("data"), JOB["data_suffix"], tokenizer, vocabulary, JOB["seq"], arguments)


class Trainer(transformers.Trainer):
    def get_train_dataloader(self) -> Any:
        if not isinstance(self.train_dataset, PackedRows | RandomRows):
            return super().get_train_dataloader()
        # Trainer would tokenize for all GPUs in one process. Here each has a worker, which runs a step ahead.
        has_gpu = self.args.device.type != "cpu"
        ahead = {"num_workers": 1, "prefetch_factor": self.args.gradient_accumulation_steps + 1, "pin_memory": True}
        return torch.utils.data.DataLoader(
            self.train_dataset,
            self.args.per_device_train_batch_size,
            generator=torch.Generator(),  # drawing from the global one would change dropout after a resume
            **(ahead if has_gpu else {}),
        )

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        if USES_FSDP and self.args.use_cpu:  # accelerate would fall back to DDP, which rehearses nothing
            state = self.accelerator.state
            state.distributed_type = accelerate.PartialState().distributed_type = accelerate.DistributedType.FSDP
            state.fsdp_plugin = accelerate.FullyShardedDataParallelPlugin()
            if state.mixed_precision != "no":
                state.fsdp_plugin.set_mixed_precision(state.mixed_precision)
            self.is_fsdp_enabled = True

    def create_optimizer(self, *args: Any, **kwargs: Any) -> Any:
        optimizer = super().create_optimizer(*args, **kwargs)
        if manager := getattr(optimizer, "mng", None):  # bitsandbytes' own
            # Trainer has asked for 32-bit state for the embeddings, 6 bytes more for each weight than the plan counts.
            manager.module_weight_config_triple.clear()
        return optimizer

    def save_final_model(self) -> None:
        if self.is_fsdp_enabled:  # with a sharded state dict, save_model writes nothing
            self.accelerator.state.fsdp_plugin.set_state_dict_type("FULL_STATE_DICT")
        if hasattr(self.model, "config"):
            self.model.config.use_cache = True  # Trainer turned it off, which would slow generation
        self.save_model()
        self.save_state()


def parse_arguments() -> tuple[Any, argparse.Namespace]:
    own = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    own.add_argument("--smoke", action=argparse.BooleanOptionalAction, default=JOB["smoke"])
    own.add_argument("--check", action="store_true")
    flags, others = own.parse_known_args()
    defaults = json.loads(Path("trainer_args.json").read_text(encoding="utf-8"))
    if not hasattr(transformers.TrainingArguments, "activation_checkpointing"):  # it has its older name
        defaults = {key.replace("activation_check", "gradient_check"): value for key, value in defaults.items()}
    if flags.smoke:
        defaults |= {"max_steps": JOB["smoke_steps"], "save_strategy": "no", "logging_steps": 1}
    if flags.check:  # it must run where there is no GPU
        defaults |= {"use_cpu": True, "bf16": False, "fp16": False, "tf32": None, "deepspeed": None}
    parser = transformers.HfArgumentParser(transformers.TrainingArguments)
    parser.set_defaults(**defaults)
    (arguments,) = parser.parse_args_into_dataclasses(others)
    if flags.smoke:  # so that it can never be taken for the result
        arguments.output_dir = str(Path(arguments.output_dir, "smoke"))
    return arguments, flags


def check_machine(arguments: Any) -> None:
    if arguments.device.type == "cpu" and not arguments.use_cpu:
        sys.exit("torch finds no GPU. Run setup.sh, or add --use_cpu to rehearse without one.")
    if arguments.n_gpu > 1 or arguments.world_size != JOB["gpus"]:
        sys.exit(
            f"The plan is for {JOB['gpus']} GPUs. Start it with launch.sh, with no others in CUDA_VISIBLE_DEVICES."
        )


def steps_of_one_pass(rows: PackedRows, arguments: Any) -> int:
    tokens = sum(accelerate.utils.gather_object([rows.count_tokens()]))
    step_rows = arguments.per_device_train_batch_size * arguments.gradient_accumulation_steps * arguments.world_size
    return math.ceil(tokens / (step_rows * JOB["seq"]))


def train(arguments: Any, rows: Any, checkpoints: Checkpoints | None) -> None:
    if arguments.max_steps < 0 and isinstance(rows, PackedRows):
        arguments.max_steps = steps_of_one_pass(rows, arguments)
    transformers.set_seed(arguments.seed)
    built = model(arguments)
    trained = sum(parameter.numel() for parameter in built.parameters() if parameter.requires_grad)
    if trained != JOB["trained_parameters"]:
        say(f"WARNING: {trained:,} parameters are trained, and the plan is for {JOB['trained_parameters']:,}.")
    say(f"Training for {arguments.max_steps} steps, at a learning rate of {arguments.learning_rate:g}.")
    callbacks = [Measuring(JOB["predicted"], JOB["smoke_steps"]), *([checkpoints] if checkpoints else [])]
    tokenizer = getattr(rows, "tokenizer", None)
    trainer = Trainer(built, arguments, train_dataset=rows, processing_class=tokenizer, callbacks=callbacks)
    trainer.train(resume_from_checkpoint=checkpoints.last_complete() if checkpoints else None)
    trainer.save_final_model()


def main() -> None:
    arguments, flags = parse_arguments()
    if not flags.check:
        check_machine(arguments)
    if JOB["config"] is not None and not JOB["checkpoint"]:
        say("WARNING: There is no checkpoint, so training starts from RANDOM WEIGHTS.")
    if flags.smoke:
        say("This is a smoke run: it measures memory and step time, and what it saves is of no use.")
    # What can fail quickly comes before the weights are downloaded.
    rows = dataset(arguments, flags.smoke)
    if isinstance(rows, PackedRows):
        say(f"The data begins: {rows.preview()!r}")
    checkpoints = None if flags.smoke else Checkpoints(arguments, JOB["id"], source("bucket"))
    if flags.check:
        say("The job can start.")
        return
    if checkpoints is None or not checkpoints.has_finished():
        train(arguments, rows, checkpoints)
    accelerate.PartialState().wait_for_everyone()
    accelerate.PartialState().destroy_process_group()
    if checkpoints is not None and os.environ.get("RANK", "0") == "0":
        checkpoints.keep_final_model(patience_hours=max(JOB["predicted"]["hours"] or 0, 1))


if __name__ == "__main__":
    main()
