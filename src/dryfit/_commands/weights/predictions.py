"""Compares the next-token predictions of the source and of unpacked caches. No other `weights` module needs torch."""

import copy
import math
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from dryfit._base.errors import DryfitError, ModelError, summarize
from dryfit._capture.sources.huggingface import without_kernel_names
from dryfit._commands.weights.checkpoint import WEIGHTS_KEY
from dryfit._commands.weights.source import SourceModel
from dryfit._report import units
from dryfit._report.progress import progress

_DEFAULT_WINDOW = 512
_UNLIMITED_CONTEXT = 2**63
_STRETCH_TOKENS = 64  # neighbouring tokens err alike, so the standard error is taken over stretches
_MAX_CHARACTERS_PER_TOKEN = 64
_DROP_TEXT = "Drop --text to compare the weights alone."
_LARGEST_LOSS = 700.0  # a float holds no more than about e to this power


class Predictions:
    """The source model's log-probabilities on a text, kept on disk so that only one model is in memory."""

    def __init__(self, source: SourceModel, text: str, tokens: int, window: int | None, scratch: Path) -> None:
        self._name, self._scratch = source.name, scratch
        with _in_transformers(source.name):
            config = _config_of(source.config)
            if source.place != source.folder:
                setattr(config, WEIGHTS_KEY, str(source.place.relative_to(source.folder)))
            vocab_size = int(config.get_text_config().vocab_size)
            context = int(getattr(config, "max_position_embeddings", None) or _UNLIMITED_CONTEXT)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                source.folder, config=config, trust_remote_code=False
            )
            ids = tokenizer(text[: tokens * _MAX_CHARACTERS_PER_TOKEN], add_special_tokens=False)["input_ids"][:tokens]
            # Models that are trained with a first token go wrong in a window without it.
            lead = [number for number in tokenizer("a")["input_ids"][:1] if number == tokenizer.bos_token_id]
        self.window = window or max(min(_DEFAULT_WINDOW, context), 2)
        if self.window > context:
            raise DryfitError(f"--window {self.window} is past the context of {source.name}. Use {context} or less.")
        step = self.window - len(lead)
        windows = (lead + ids[start : start + step] for start in range(0, len(ids), step))
        self._windows = [torch.tensor(window) for window in windows if len(window) > 1]
        self.tokens = sum(len(window) - 1 for window in self._windows)
        if not self.tokens:
            raise DryfitError(
                f"The text makes {len(ids)} tokens for {source.name}. Give a longer one, or its tokenizer."
            )
        if max(ids) >= vocab_size:
            raise ModelError(f"The tokenizer of {source.name} gives token {max(ids)}, past its vocabulary. Replace it.")
        if (needed_bytes := 4 * self.tokens * vocab_size) > shutil.disk_usage(scratch).free:
            needed = units.size(needed_bytes)
            raise DryfitError(
                f"{self.tokens:,} tokens need {needed} in {scratch.parent}. Lower --tokens, or set TMPDIR."
            )
        losses = []
        for path, log_probabilities, loss in self._run(source.folder, config, "the source"):
            np.save(path, log_probabilities.numpy())
            losses.append(loss)
        self.source_perplexity = _perplexity(losses)

    def compare(self, folder: Path, label: str) -> dict[str, float | None]:
        losses, divergences, agreements = [], [], []
        with _in_transformers(label):
            config = _config_of(transformers.PreTrainedConfig.get_config_dict(folder)[0])
        for path, log_probabilities, loss in self._run(folder, config, label):
            reference = torch.from_numpy(np.load(path))
            losses.append(loss)
            divergences.append((reference.exp() * (reference - log_probabilities)).sum(dim=1))
            agreements.append(reference.argmax(dim=1) == log_probabilities.argmax(dim=1))
        kl = torch.cat(divergences).double()
        means = torch.stack([stretch.mean() for stretch in kl.tensor_split(max(len(kl) // _STRETCH_TOKENS, 1))])
        return {
            "perplexity": _perplexity(losses),
            "kl": max(float(kl.mean()), 0.0),
            "kl_standard_error": float(means.std()) / math.sqrt(len(means)) if len(means) > 1 else None,
            "top_token_agreement": float(torch.cat(agreements).double().mean()),
        }

    def _run(self, folder: Path, config: Any, label: str) -> Iterator[tuple[Path, torch.Tensor, torch.Tensor]]:
        with _in_transformers(self._name):
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:  # which transformers fills with random numbers
            raise ModelError(f"As a causal language model, {self._name} lacks {min(missing)}. {_DROP_TEXT}")
        with progress(f"Running {label}", len(self._windows)) as advance:
            for number, ids in enumerate(self._windows):
                with _in_transformers(self._name), torch.inference_mode():
                    log_probabilities = model(ids[None], use_cache=False).logits[0, :-1].log_softmax(dim=1)
                if log_probabilities.isnan().any():
                    raise ModelError(f"Running {label} gives NaN. Check the weights of {self._name}.")
                yield self._scratch / f"{number}.npy", log_probabilities, -log_probabilities.gather(1, ids[1:, None])
                advance(1)


def _perplexity(losses: list[torch.Tensor]) -> float:
    return math.exp(min(float(torch.cat(losses).double().mean()), _LARGEST_LOSS))


def _config_of(settings: Mapping[str, Any]) -> Any:
    """Build a transformers config from a copy of the settings, since transformers modifies its argument."""
    return transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(
        without_kernel_names(copy.deepcopy(dict(settings)))
    )


@contextmanager
def _in_transformers(name: str) -> Iterator[None]:
    """Silence transformers' logs and progress bars, and turn its exceptions into a ModelError."""
    logging = transformers.utils.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    except Exception as error:  # transformers' errors have no common base
        raise ModelError(
            f"transformers cannot run {name} as a causal language model with a tokenizer ({summarize(error)}). "
            + _DROP_TEXT
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()
