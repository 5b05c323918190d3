#!/usr/bin/env python3
"""Times PyTorch's loading of a safetensors file to the GPU, and prints one JSON row.

The speed benchmark's workload `checkpoint` writes such a file to the path in
CUDA_AWAIT_BENCH_CHECKPOINT.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

ROUNDS = 3


def load(path: Path) -> int:
    """Loads every tensor, waits for the device, and returns how many bytes they hold."""
    tensors: dict[str, torch.Tensor] = load_file(path, device="cuda")
    torch.cuda.synchronize()
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path, help="a safetensors file")
    path: Path = parser.parse_args().path
    if not path.is_file():
        parser.error(f"no file {path}")

    load(path)  # Opens the device, and fills the page cache and PyTorch's allocator.
    start = time.perf_counter()
    loaded = sum(load(path) for _ in range(ROUNDS))
    rate = loaded / 1e9 / (time.perf_counter() - start)
    print(json.dumps({"workload": "checkpoint", "way": "pytorch", "gb_per_s": round(rate, 3)}))


if __name__ == "__main__":
    main()
