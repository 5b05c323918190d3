"""Rank 1 of two, on PyTorch's NCCL. Usage: with_pytorch.py makes|takes ID_FILE"""

import ctypes
import sys
import time
from pathlib import Path

import torch
from torch.cuda import nccl


class UniqueId(ctypes.Structure):
    _fields_ = [("bytes", ctypes.c_ubyte * 128)]


def read_id(path: Path) -> bytes:
    while not path.exists() or len(path.read_bytes()) < 128:
        time.sleep(0.001)
    return path.read_bytes()


def main(role: str, path: Path) -> None:
    torch.zeros(1, device="cuda")
    if role == "makes":
        path.write_bytes(nccl.unique_id())
    # PyTorch has loaded the library. Its own `init_rank` does not work on every Python.
    library = ctypes.CDLL("libnccl.so.2")
    comm = ctypes.c_void_p()
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    if library.ncclCommInitRank(ctypes.byref(comm), 2, UniqueId.from_buffer_copy(read_id(path)), 1):
        sys.exit("could not join")

    def call(name: str, tensor: torch.Tensor, operation_or_root: int) -> list[float]:
        float32, pointer, count = 7, ctypes.c_void_p(tensor.data_ptr()), ctypes.c_size_t(tensor.numel())
        assert getattr(library, name)(pointer, pointer, count, float32, operation_or_root, comm, stream) == 0
        return tensor.tolist()

    for step in range(3):
        assert call("ncclAllReduce", torch.tensor([10.0, step], device="cuda"), 0) == [11, 2 * step]
    assert call("ncclBroadcast", torch.zeros(2, device="cuda"), 0) == [3, 4]
    call("ncclBroadcast", torch.tensor([5.0, 6.0], device="cuda"), 1)
    library.ncclCommDestroy(comm)


main(sys.argv[1], Path(sys.argv[2]))
