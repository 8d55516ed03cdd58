"""Records which measurements a fit read, and compares a folder of measurements with such a record."""

import hashlib
from importlib.metadata import version
from pathlib import Path

FILES = (
    *("timm_train.csv", "timm_infer_eager.csv", "timm_infer_compiled.csv", "lambda_pytorch_train.csv"),
    *("neusight_models.csv", "neusight_model_configs.json", "llm_train.csv", "hf_finetune.csv", "hf_generate.csv"),
    *("ops_gemm_bf16_fp8.csv", "ops_attention_bf16.csv", "ops_collectives.csv"),
    *("ops_matmul_fp32.csv", "ops_conv_fp32.csv", "ops_vector_fp32.csv"),
)
_TRACED_LIBRARIES = ("torch", "transformers", "timm", "torchvision", "peft")


def path_of(measurements: Path, name: str) -> Path:
    """Return the path of a file that the fit reads. Going through here keeps any from being left out of the record."""
    if name not in FILES:
        raise ValueError(f"Add {name} to FILES in {__file__}, so that its hash is stored with the constants.")
    return measurements / "speed" / name


def hashes_of(measurements: Path) -> dict[str, str | None]:
    """Return each file's SHA-256, or None where it is missing."""
    paths = {name: path_of(measurements, name) for name in FILES}
    return {name: hashlib.sha256(p.read_bytes()).hexdigest() if p.is_file() else None for name, p in paths.items()}


def data_record(measurements: Path) -> dict:
    """Return what decides a fit besides the source: the measurements, and the libraries that build their models."""
    libraries = {name: version(name) for name in _TRACED_LIBRARIES}
    return {"sha256": hashes_of(measurements), "hashed_at_fit": True, "libraries": libraries}


def differences(measurements: Path, record: dict) -> list[str]:
    """Return a line for each file that is not the one in the record."""
    return [
        f"{name} {'differs' if found else 'is missing'}"
        for name, found in hashes_of(measurements).items()
        if found is None or found != record["sha256"].get(name)
    ]
