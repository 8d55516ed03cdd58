"""Reads the modules that a sentence-transformers folder lists, with the settings of each."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from posixpath import join, normpath
from typing import Any

from dryfit._base.errors import ModelError
from dryfit._models.headers import WEIGHTS_FILE, read_headers
from dryfit._models.model_spec import ModelSpec
from dryfit._models.repository import Repository

MODULES_FILE = "modules.json"
MAX_MODULES = 64

_RENAMED = {
    "MLMTransformer": "Transformer",
    "CLIPModel": "Transformer",
    "Asym": "Router",
    "IDF": "SparseStaticEmbedding",
}
_FORMER_TASKS = {"MLMTransformer": "fill-mask"}
_OLD_FAMILIES = ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
# Each module that dryfit knows, with the names that its settings have been saved under.
_SETTINGS_FILES = {
    "Transformer": tuple(f"sentence_{family}_config.json" for family in _OLD_FAMILIES),
    "Router": ("router_config.json", "config.json"),
    "CNN": ("cnn_config.json",),
    "LSTM": ("lstm_config.json",),
    "WordEmbeddings": ("wordembedding_config.json",),
    "StaticEmbedding": (),
    "MultiVectorMask": (),
} | dict.fromkeys(
    (
        *("Pooling", "Dense", "Normalize", "LayerNorm", "Dropout", "WeightedLayerPooling", "WordWeights"),
        *("SpladePooling", "SparseAutoEncoder", "SparseStaticEmbedding", "LogitScore"),
    ),
    ("config.json",),
)
_NEED_NO_SETTINGS = ("Transformer", "StaticEmbedding", "MultiVectorMask", "Normalize", "Dropout")
# The size of these modules' tables is stated nowhere but in their weights, under one of these names.
_TABLES = {
    "StaticEmbedding": ("embedding.weight", "embeddings"),
    "WordEmbeddings": ("emb_layer.weight",),
    "SparseStaticEmbedding": ("weight",),
}


@dataclass(frozen=True)
class SentenceModule:
    """One module of the chain. `folder` is relative, and `kind` is today's name of its class."""

    name: str
    kind: str
    folder: str
    settings: Mapping[str, Any]
    transformer: ModelSpec | None = None
    routes: Mapping[str, list["SentenceModule"]] = field(default_factory=dict)


def read_modules(repository: Repository, root_model: Callable[[], ModelSpec]) -> list[SentenceModule]:
    """Return the modules in the order in which they run. `root_model` gives the folder's top-level transformer."""
    listed, label = repository.json(MODULES_FILE), repository.label(MODULES_FILE)
    if not (isinstance(listed, list) and listed and all(_has_text(entry, "path", "type") for entry in listed)):
        raise ModelError(f"{label} is not a list of modules, each with a path and a type. Correct it, or remove it.")
    _check_count(label, len(listed))
    names = [str(entry.get("name", index)).replace(".", "_") for index, entry in enumerate(listed)]
    if len(set(names)) < len(names):
        raise ModelError(f"{label} gives two modules the same name. Correct it.")
    reader = _Reader(repository, root_model)
    return [reader.module(name, entry["type"], entry["path"]) for name, entry in zip(names, listed, strict=True)]


def transformer_in(spec: ModelSpec) -> ModelSpec:
    """Return the transformer at the top of a sentence-transformers folder. Any other spec is returned as it is."""
    modules = spec.content if spec.kind == "sentence" else ()
    return next((module.transformer for module in modules if module.transformer and not module.folder), spec)


def _has_text(entry: Any, *keys: str) -> bool:
    return isinstance(entry, dict) and all(isinstance(entry.get(key), str) for key in keys)


def _check_count(label: str, count: int) -> None:
    if count > MAX_MODULES:
        raise ModelError(f"{label} lists {count:,} modules, over the limit of {MAX_MODULES}. Correct it.")


@dataclass
class _Reader:
    repository: Repository
    root_model: Callable[[], ModelSpec]

    def module(self, name: str, type_name: str, path: str, *, is_routed: bool = False) -> SentenceModule:
        package, stated = type_name.partition(".")[0], type_name.rpartition(".")[2]
        kind, folder = _RENAMED.get(stated, stated), "" if normpath(path) == "." else normpath(path)
        if package != "sentence_transformers" or kind not in _SETTINGS_FILES or (kind == "Router" and is_routed):
            raise ModelError(
                f"{self.repository.label(MODULES_FILE)} leads to a module of type {type_name!r}, which dryfit does not "
                "know and will not import. If you trust it, build the model in file.py:factory; "
                "or pass the transformer's config.json to size that alone."
            )
        module = SentenceModule(name, kind, folder, self._settings(kind, folder))
        if kind == "Transformer":
            return self._with_transformer(module, _FORMER_TASKS.get(stated, "feature-extraction"))
        if kind in _TABLES:
            return replace(module, settings={**module.settings, "table_shape": self._table_shape(kind, folder)})
        return replace(module, routes=self._routes(module)) if kind == "Router" else module

    def _settings(self, kind: str, folder: str) -> dict[str, Any]:
        for name in _SETTINGS_FILES[kind]:
            if (settings := self.repository.settings(join(folder, name))) is not None:
                return settings
        if kind in _NEED_NO_SETTINGS:
            return {}
        raise self._missing(join(folder, _SETTINGS_FILES[kind][0]), kind)

    def _missing(self, name: str, kind: str) -> ModelError:
        return ModelError(f"{self.repository.label(name)} is missing, and the {kind} module needs it. Fetch it again.")

    def _with_transformer(self, module: SentenceModule, task: str) -> SentenceModule:
        config = self.repository.settings(join(module.folder, "config.json"))
        if not module.folder:
            transformer = self.root_model()
        elif config is None:
            raise self._missing(join(module.folder, "config.json"), module.kind)
        else:
            headers = read_headers(self.repository, join(module.folder, WEIGHTS_FILE))
            is_on_disk = isinstance(headers.place, Path) and headers.tensors
            checkpoint = str(Path(headers.place, module.folder)) if is_on_disk else None
            transformer = ModelSpec(self.repository.label(module.folder), "config", config, checkpoint, headers=headers)
        settings = {"transformer_task": task, **module.settings}
        if settings.get("max_seq_length") is None:  # newer releases keep it with the tokenizer
            tokenizer = self.repository.settings(join(module.folder, "tokenizer_config.json")) or {}
            settings["max_seq_length"] = tokenizer.get("model_max_length")
        return replace(module, settings=settings, transformer=transformer)

    def _table_shape(self, kind: str, folder: str) -> list[int]:
        name = join(folder, WEIGHTS_FILE)
        headers = read_headers(self.repository, name)
        if headers.problems and not headers.tensors:
            raise ModelError(headers.problems[0])
        shapes = {key: tensor.shape for key, tensor in headers.tensors.items()}
        for key in _TABLES[kind]:
            if key in shapes:  # model2vec may store fewer rows than tokens, which are then written out
                return [*shapes.get("mapping", shapes[key])[:1], *shapes[key][1:]]
        raise ModelError(
            f"The size of the {kind} module's table is not known without {self.repository.label(name)}. "
            "Fetch that file, or save the model again as safetensors."
        )

    def _routes(self, router: SentenceModule) -> dict[str, list[SentenceModule]]:
        types, structure = router.settings.get("types"), router.settings.get("structure")
        label = self.repository.label(join(router.folder, _SETTINGS_FILES["Router"][0]))
        routes = list(structure.values()) if isinstance(structure, dict) else []
        if not (routes and all(isinstance(ids, list) and _has_text(types, *map(str, ids)) for ids in routes)):
            raise ModelError(f"{label} does not give the modules of each route and their types. Correct it.")
        _check_count(label, sum(map(len, routes)))
        return {
            route: [self.module(str(i), types[str(i)], join(router.folder, str(i)), is_routed=True) for i in ids]  # type: ignore[index]
            for route, ids in structure.items()  # type: ignore[union-attr]
        }
