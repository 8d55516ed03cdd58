"""Builds the chain of modules in a sentence-transformers folder, with its inputs and its loss."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from posixpath import join
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from dryfit._base.errors import ModelError, WorkloadError, summarize
from dryfit._capture.config_settings import context_length
from dryfit._capture.examples import filled
from dryfit._capture.huggingface_inputs import MAX_DEFAULT_SEQ, example_for
from dryfit._capture.source import Building, Example, Source
from dryfit._capture.sources import sentence_layers
from dryfit._capture.sources.sentence_backbone import Transformer, as_loaded
from dryfit._capture.sources.sentence_layers import SENTENCE, TOKENS, Features
from dryfit._capture.stand_in import main_dtype
from dryfit._models.model_spec import ModelSpec
from dryfit._models.sentence_folder import SentenceModule
from dryfit._workload.workload import Workload

_SIMILARITY_SCALE = 20
_PAIRS = (
    "A sample is a pair of texts of --seq tokens each, and the loss is cross-entropy with the rest of the batch as "
    "negatives (MultipleNegativesRankingLoss). A third text in each sample needs half as much again in activations"
)
_SCORES = "A sample is a query and a passage in one sequence, and the loss is binary cross-entropy on its score"


class Router(nn.Module):
    """Sends queries and documents through modules of their own."""

    def __init__(self, routes: Mapping[str, Sequence[nn.Module]], default: Any) -> None:
        super().__init__()
        self.sub_modules = nn.ModuleDict({route: nn.Sequential(*modules) for route, modules in routes.items()})
        self.default = default if default in routes else next(iter(routes))

    def forward(self, features: Features) -> Any:
        return self.sub_modules[features["task"] if features["task"] in self.sub_modules else self.default](features)


class SentenceTransformer(nn.Sequential):
    def forward(self, kept: Features | None = None, **inputs: Any) -> Features:  # type: ignore[override]
        """Embed or score a batch. The library writes its features into the batch, which `kept` stands for."""
        features = self._features(inputs)
        if kept is not None:
            kept.update(features)
        return features

    def _features(self, inputs: Features) -> Features:
        """Run the modules. In training, the batch's first half holds the queries and its second their documents."""
        if not (self.training and any(isinstance(module, Router) for module in self)):
            return super().forward(inputs | {"task": "document"})  # type: ignore[no-any-return]
        halves = [{name: tensor.chunk(2)[half] for name, tensor in inputs.items()} for half in (0, 1)]
        queries = super().forward(halves[0] | {"task": "query"})
        documents = super().forward(halves[1] | {"task": "document"})
        compared = SENTENCE if SENTENCE in documents else TOKENS
        return {compared: torch.cat([queries[compared], documents[compared]])}


def load_sentence_transformer(
    spec: ModelSpec, building: Building, load_transformer: Callable[[ModelSpec], Source]
) -> Source:
    builder = _Builder(spec, building, load_transformer)
    model = SentenceTransformer()
    for name, module in zip((each.name for each in spec.content), builder.chain(spec.content), strict=True):
        model.add_module(name, module)
    chain = " > ".join(module.kind for module in spec.content)
    notes = [f"The model is what sentence-transformers loads from modules.json: {chain}", *builder.assumptions]
    source = Source(model, partial(_example, model), _loss, notes, list(spec.warnings))
    for transformer in builder.transformers:
        source.include(transformer)
        source.facts |= transformer.facts
    return source


@dataclass
class _Builder:
    spec: ModelSpec
    building: Building
    load_transformer: Callable[[ModelSpec], Source]
    assumptions: list[str] = field(default_factory=list)
    transformers: list[Source] = field(default_factory=list)
    built: dict[tuple[str, str], nn.Module] = field(default_factory=dict)  # routes may share a module

    def chain(self, described: Sequence[SentenceModule]) -> Iterator[nn.Module]:
        """Yield the modules. Those after the first take its dtype, as the library casts them."""
        dtype = None
        for each in described:
            if (each.kind, each.folder) not in self.built or not each.folder:
                self.built[each.kind, each.folder] = self._module(each)
            module = self.built[each.kind, each.folder]
            yield module.to(dtype) if dtype and not isinstance(module, Transformer | Router) else module
            dtype = dtype or main_dtype(module)

    def _module(self, described: SentenceModule) -> nn.Module:
        if described.kind == "Transformer":
            source = self.load_transformer(as_loaded(described))
            self.transformers.append(source)
            return Transformer(source.model, described.settings)
        if described.kind == "Router":
            routes = {route: list(self.chain(modules)) for route, modules in described.routes.items()}
            return Router(routes, (described.settings.get("parameters") or {}).get("default_route"))
        if described.kind == "MultiVectorMask":  # it only edits the mask
            return nn.Identity()
        try:
            with self.building():
                layer: nn.Module = getattr(sentence_layers, described.kind)(described.settings)
        except Exception as error:
            cause = f"{error} is not given" if isinstance(error, KeyError) else summarize(error)
            place = join(self.spec.name, described.folder)
            raise ModelError(
                f"The settings in {place} make no {described.kind} module: {cause}. Correct them."
            ) from error
        if any(not parameter.is_meta for parameter in layer.parameters()):
            self.assumptions.append(f"The weights of the {described.kind} module are random")
        return layer


def describe_sentence_transformer(source: Source) -> None:
    """Give the library's own model, which takes one dict of features, its inputs and its loss."""
    model: Any = source.model
    is_scored = type(model).__name__ == "CrossEncoder"

    def example(workload: Workload) -> Example:
        is_training = workload.mode == "train"
        length = workload.seq or min(model.max_seq_length or MAX_DEFAULT_SEQ, MAX_DEFAULT_SEQ)
        shape = workload.micro_batch * (2 if is_training and not is_scored else 1), length
        features = {"input_ids": filled(shape, 3), "attention_mask": filled(shape, 1)}
        notes = [_SCORES if is_scored else _PAIRS] if is_training and source.loss is _loss else []
        return Example((features,), resolved={"seq": length}, assumptions=notes)

    source.example, source.loss = example, source.loss or _loss


def _example(model: SentenceTransformer, workload: Workload) -> Example:
    if workload.mode == "generate":
        raise WorkloadError(
            f"{workload.model} is a sentence-transformers model, which does not generate. "
            "Use --mode infer, or pass its config.json for the transformer alone."
        )
    backbones = [module for module in model.modules() if isinstance(module, Transformer)]
    is_scored = any(backbone.is_cross_encoder for backbone in backbones)
    pairs_itself = is_scored or any(backbone.has_two_towers for backbone in backbones)
    rows = workload.micro_batch * (2 if workload.mode == "train" and not pairs_itself else 1)
    if backbones:
        example = _example_for(backbones[-1], workload.model_copy(update={"batch": rows}))
    elif workload.image or workload.input:
        raise WorkloadError(f"{workload.model} takes only tokens, so --image and --input do not apply. Use --seq.")
    else:
        length = workload.seq or MAX_DEFAULT_SEQ
        example = Example(kwargs={"input_ids": filled((rows, length), 0)}, resolved={"seq": length})
    if workload.mode == "train":
        example.kwargs["kept"] = {}
        example.assumptions.append(_SCORES if is_scored else _PAIRS)
    if any(isinstance(module, Router) for module in model) and workload.mode != "train":
        example.assumptions.append("The texts take the route for documents")
    return example


def _example_for(backbone: Transformer, workload: Workload) -> Example:
    limit = backbone.max_seq_length
    if limit and workload.seq is None and not workload.input and backbone.model.main_input_name == "input_ids":
        longest = min(limit, context_length(backbone.model) or MAX_DEFAULT_SEQ, MAX_DEFAULT_SEQ)
        workload = workload.model_copy(update={"seq": longest})
    example = example_for(backbone.model, workload, with_labels=False)
    if limit and (workload.seq or 0) > limit:
        note = f"sentence-transformers cuts texts at {limit} tokens unless max_seq_length is raised"
        return replace(example, assumptions=[*example.assumptions, note])
    return example


def _loss(features: Features) -> Tensor:
    if "scores" in features:
        return functional.binary_cross_entropy_with_logits(features["scores"], torch.ones_like(features["scores"]))
    embeddings = features[SENTENCE if SENTENCE in features else TOKENS]
    queries, documents = functional.normalize(embeddings, dim=-1).chunk(2)
    if embeddings.dim() == 2:
        scores = queries @ documents.T
    else:  # a vector for each token, compared by MaxSim
        scores = torch.einsum("qid,pjd->qpij", queries, documents).max(-1).values.sum(-1)
    loss = functional.cross_entropy(scores * _SIMILARITY_SCALE, torch.arange(len(scores), device=scores.device))
    return sum(features.get("reconstruction_errors", ()), loss)  # type: ignore[no-any-return]
