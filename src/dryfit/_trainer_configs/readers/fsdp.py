"""Reads FSDP's settings and the parallel degrees, as Trainer, axolotl and accelerate spell them."""

from dryfit._trainer_configs.draft import Draft
from dryfit._trainer_configs.keys import Keys

# Each of FSDP1's strategies, in the order of accelerate's numbers for them.
_STRATEGIES = ("full_shard", "shard_grad_op", "no_shard", "hybrid_shard", "hybrid_shard_zero2")
_LIST_WORDS = (*_STRATEGIES, "offload", "auto_wrap")


def read_trainer_fsdp(keys: Keys, draft: Draft, *, is_on: bool = False) -> None:
    """Read a main file's `fsdp`, which is a switch or FSDP1's list, and its `fsdp_config` if that is inline."""
    value = keys.raw("fsdp")
    is_switch = value is None or str(value).lower() in ("true", "false")
    words = [] if is_switch else " ".join(keys.names("fsdp")).lower().split()
    if not set(words) <= set(_LIST_WORDS):
        raise keys.fault("fsdp", should=f"be true, or list some of {', '.join(_LIST_WORDS)}")
    version = keys.count("fsdp_version", most=2)
    if not (is_on or words or (is_switch and keys.switch("fsdp"))):
        if keys.raw("fsdp_config"):
            draft.warnings.append("fsdp_config has no effect without fsdp")
        return
    is_file = named_file(keys, "fsdp_config") is not None
    settings = Keys(keys.label, {}) if is_file else keys.table("fsdp_config")
    # axolotl's list and strategies meant FSDP1 for as long as it took them.
    is_old = draft.trainer == "axolotl" and (words or settings.has(*_spellings("sharding_strategy")))
    draft.sharding = "fsdp"
    draft.set_habits(fsdp_version=version or (1 if is_old else 2))
    for word in words:
        _apply(word, draft)
    read_fsdp(settings, draft)


def named_file(keys: Keys, name: str) -> str | None:
    """Return the path that a key holds in place of its table."""
    value = keys.values.get(name)
    return keys.text(name) if isinstance(value, str) and not value.lstrip().startswith("{") else None


def read_fsdp(keys: Keys, draft: Draft) -> None:
    """Read the settings, whose keys may start with fsdp_."""
    draft.set_habits(
        fsdp_version=keys.count(*_spellings("version"), most=2),
        fsdp_pin_memory=keys.switch(*_spellings("cpu_offload_pin_memory")),
    )
    for names in (_spellings("sharding_strategy"), _spellings("reshard_after_forward")):
        _apply(_strategy(keys, names), draft)
    if keys.switch(*_spellings("offload_params", "cpu_offload")):
        _apply("offload", draft)
    if keys.switch(*_spellings("activation_checkpointing")):
        draft.set(checkpointing=True, recompute="none")
    policy = _spellings("auto_wrap_policy")
    if (keys.text(*policy) or "TRANSFORMER_BASED_WRAP").upper() != "TRANSFORMER_BASED_WRAP":
        draft.not_modelled(keys, *policy, instead="each block is one unit, and larger units would take more memory")


def read_parallelism_config(keys: Keys, draft: Draft) -> None:
    def spellings(name: str) -> tuple[str, str]:
        return name, f"parallelism_config_{name}"

    context, by_heads = keys.count(*spellings("cp_size")) or 1, keys.count(*spellings("sp_size")) or 1
    draft.set_degrees(
        ddp=keys.count(*spellings("dp_replicate_size")),
        shard=keys.count(*spellings("dp_shard_size")) if draft.sharding else None,
        tensor=keys.count(*spellings("tp_size")),
        context=context * by_heads if context * by_heads > 1 else None,
    )
    exchange = keys.choice({"allgather": "gather", "alltoall": "ring"}, *spellings("cp_comm_strategy"))
    draft.set_habits(context_exchange="all-to-all" if by_heads > 1 else exchange)


def _spellings(*names: str) -> list[str]:
    return [*names, *(f"fsdp_{name}" for name in names)]


def _strategy(keys: Keys, names: list[str]) -> str | None:
    """Return FSDP1's name for the strategy. FSDP2 has a switch instead, and old accelerate files have a number."""
    meanings = {name: name for name in _STRATEGIES} | {str(n): name for n, name in enumerate(_STRATEGIES, 1)}
    meanings |= {"yes": "full_shard", "true": "full_shard", "no": "shard_grad_op", "false": "shard_grad_op"}
    return keys.choice(meanings, *names)


def _apply(word: str | None, draft: Draft) -> None:
    if word == "offload":
        draft.offload("optimizer", "weights")
    elif word == "no_shard":
        draft.sharding = None
    elif word in _STRATEGIES:
        draft.set(keep_gathered=word in ("shard_grad_op", "hybrid_shard_zero2"))
        draft.is_hybrid |= word.startswith("hybrid")
