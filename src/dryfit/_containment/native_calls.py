"""The functions of other libraries that open files in C, C++ or Rust, by the module that defines them."""

from collections.abc import Callable
from typing import Any, NamedTuple

READ, REPLACE, UPDATE, FILL_FOLDER = "read", "replace", "update", "fill folder"


class NativeCall(NamedTuple):
    """A function that takes a path."""

    name: str
    parameters: str  # its first parameters, with a star before the path
    access: str | Callable[[dict[str, Any]], str]  # what it does to the file, or how its arguments tell that
    companions: tuple[str, ...] = ()  # the endings of further files that it changes


def _by_mode(arguments: dict[str, Any]) -> str:
    return {"r": READ, "rb": READ, "w": REPLACE, "wb": REPLACE}.get(arguments.get("mode") or "r", UPDATE)


def _by_sharing(arguments: dict[str, Any]) -> str:
    return UPDATE if arguments.get("shared") else READ


def _by_flag(arguments: dict[str, Any]) -> str:
    return READ if arguments.get("flags", "r").startswith("r") else UPDATE


def _calls(names: str, parameters: str, access: str) -> list[NativeCall]:
    return [NativeCall(name, parameters, access) for name in names.split()]


NATIVE_CALLS = {
    "torch": [
        NativeCall("_C.PyTorchFileWriter.__init__", "self *name", REPLACE),
        NativeCall("_C.PyTorchFileReader.__init__", "self *name", READ),
        *_calls("_C.ScriptModule.save _C.ScriptModule._save_for_mobile", "self *filename", REPLACE),
        NativeCall("_C.ScriptFunction.save", "self *filename", REPLACE),
        NativeCall("_C.import_ir_module", "unit *filename", READ),
        NativeCall("from_file", "*filename shared", _by_sharing),
        NativeCall("UntypedStorage.from_file", "*filename shared", _by_sharing),
        NativeCall("autograd.profiler.profile.export_chrome_trace", "self *path", REPLACE),
    ],
    "torchvision.io.image": [NativeCall("read_file", "*path", READ), NativeCall("write_file", "*filename", REPLACE)],
    "safetensors": [
        NativeCall("serialize_file", "tensor_dict *filename", REPLACE),
        NativeCall("safe_open", "*filename", READ),
    ],
    "tokenizers": [
        NativeCall("Tokenizer.save", "self *path", REPLACE),
        NativeCall("Tokenizer.from_file", "*path", READ),
        NativeCall("models.Model.save", "self *folder", FILL_FOLDER),
    ],
    "huggingface_hub.file_download": [NativeCall("xet_get", "*incomplete_path", UPDATE)],
    "pyarrow": [
        *(NativeCall(name, "*path mode", _by_mode) for name in ("memory_map", "OSFile")),
        *_calls("input_stream ipc.open_stream ipc.open_file", "*source", READ),
        NativeCall("output_stream", "*source", REPLACE),
        NativeCall("create_memory_map", "*path", REPLACE),
        *_calls("ipc.RecordBatchStreamWriter.__init__ ipc.RecordBatchFileWriter.__init__", "self *sink", REPLACE),
    ],
    "pyarrow.parquet.core": [
        NativeCall("ParquetWriter.__init__", "self *where", REPLACE),
        NativeCall("ParquetFile.__init__", "self *source", READ),
        NativeCall("read_table", "*source", READ),
        *_calls("read_schema read_metadata", "*where", READ),
    ],
    "pyarrow.feather": [NativeCall("write_feather", "df *dest", REPLACE), NativeCall("read_table", "*source", READ)],
    "pyarrow.csv": [NativeCall("write_csv", "data *output_file", REPLACE), NativeCall("read_csv", "*input_file", READ)],
    "pyarrow.dataset": [NativeCall("write_dataset", "data *base_dir", FILL_FOLDER)],
    "h5py": [NativeCall("File.__init__", "self *name mode", _by_mode)],
    "cv2": [*_calls("imwrite VideoWriter", "*filename", REPLACE), *_calls("imread VideoCapture", "*filename", READ)],
    "lmdb": [
        NativeCall(name, "*path", lambda given: READ if given.get("readonly") else UPDATE, ("/data.mdb",))
        for name in ("open", "Environment")
    ],
    "_dbm": [NativeCall("open", "*filename flags", _by_flag, (".db", ".dir", ".pag"))],
    "_gdbm": [NativeCall("open", "*filename flags", _by_flag)],
}
