"""Run as a program, since TVM and torch each bring an LLVM. Saves what TVM's loaders read and what its writer plans."""

import json
import sys
from pathlib import Path

import numpy as np
import tvm
from tvm.contrib import tvmjs


def main(results, *caches):
    for cache in map(Path, caches):
        tensors, _ = tvmjs.load_tensor_cache(str(cache), tvm.cpu())
        old, _ = tvmjs.load_tensor_cache(str(cache / "ndarray-cache.json"), tvm.cpu())
        tvm.get_global_func("vm.builtin.tensor_cache.clear")()
        tvm.get_global_func("vm.builtin.tensor_cache.load")(str(cache), 1, 0)
        native = {name: tvm.get_global_func("vm.builtin.tensor_cache.get")(name) for name in tensors}
        for loader, loaded in (("python", tensors), ("old-name", old), ("c++", native)):
            np.savez(f"{results}/{cache.name}-{loader}", **{name: tensor.numpy() for name, tensor in loaded.items()})
        order = json.loads(Path(f"{results}/{cache.name}-order.json").read_text())
        format = "raw" if "param_0" in tensors else "f32-to-bf16"
        arrays = {name: tensors[name].numpy() for name in order}
        tvmjs.dump_tensor_cache(arrays, f"{results}/{cache.name}", format, shard_cap_mb=1 / 256, show_progress=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
