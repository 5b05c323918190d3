#!/usr/bin/env python3
"""Passes tensors between PyTorch and the crate, under each of PyTorch's allocators. It needs a GPU.

Usage: cargo build --release -p with_pytorch && with_pytorch.py target/release/libwith_pytorch.so
"""

import ctypes
import os
import subprocess
import sys
import time
from ctypes import c_bool, c_char_p, c_size_t, c_uint64, c_void_p, py_object, pythonapi

ALLOCATORS = ["backend:native", "expandable_segments:True", "backend:cudaMallocAsync"]
LEN = 1 << 16
FRESH, USED = b"dltensor_versioned", b"used_dltensor_versioned"
Release = ctypes.CFUNCTYPE(None)


def declare(function, result, *parameters):
    function.restype, function.argtypes = result, parameters
    return function


def eventually(condition):
    end = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < end, "something was never freed"
        time.sleep(0.001)


def check(path):
    import torch

    library = ctypes.CDLL(path)
    add_one_at = declare(library.add_one_at, c_bool, c_uint64, c_size_t, Release, c_void_p)
    add_one_to_dlpack = declare(library.add_one_to_dlpack, c_bool, c_void_p, c_void_p)
    ones_as_dlpack = declare(library.ones_as_dlpack, c_void_p, c_size_t, c_void_p)
    bytes_in_buffers = declare(library.bytes_in_buffers, c_size_t)
    capsule_new = declare(pythonapi.PyCapsule_New, py_object, c_void_p, c_char_p, c_void_p)
    capsule_pointer = declare(pythonapi.PyCapsule_GetPointer, c_void_p, py_object, c_char_p)
    capsule_rename = declare(pythonapi.PyCapsule_SetName, ctypes.c_int, py_object, c_char_p)
    assert declare(library.open_library, c_bool)()

    lent = []
    release = Release(lambda: lent.clear())

    def by_address(tensor, stream):
        lent.append(tensor)
        return add_one_at(tensor.data_ptr(), tensor.numel(), release, stream.cuda_stream)

    def by_dlpack(tensor, stream):
        # The stream -1 asks PyTorch to order nothing itself.
        capsule = tensor.__dlpack__(max_version=(1, 0), stream=-1)
        pointer = capsule_pointer(capsule, FRESH)
        capsule_rename(capsule, USED)
        return add_one_to_dlpack(pointer, stream.cuda_stream)

    # A first use loads its kernel, which waits for the device.
    torch.cuda._sleep(1)
    assert torch.zeros(LEN, device="cuda").fill_(2).clone().eq(2).all()

    for stream in [torch.cuda.default_stream(), torch.cuda.Stream()]:
        with torch.cuda.stream(stream):
            for add_one in [by_address, by_dlpack]:
                before = torch.cuda.memory_allocated()
                tensor = torch.zeros(2, LEN, device="cuda")
                torch.cuda._sleep(400_000_000)
                tensor.fill_(2)
                assert add_one(tensor[1], stream)
                result = tensor.clone()
                del tensor
                assert not stream.query(), "a call waited for the device"
                assert torch.cuda.memory_allocated() >= before + 4 * 4 * LEN, "it was freed too early"
                assert result[0].eq(2).all() and result[1].eq(3).all()
                del result
                eventually(lambda: torch.cuda.memory_allocated() == before)

            assert not by_dlpack(torch.zeros(4, 4, device="cuda").t(), stream)
            ones = torch.from_dlpack(capsule_new(ones_as_dlpack(LEN, stream.cuda_stream), FRESH, None))
            assert ones.eq(1).all() and bytes_in_buffers() == 4 * LEN
            del ones
            eventually(lambda: bytes_in_buffers() == 0)


def main():
    if len(sys.argv) != 2:
        return __doc__
    if allocator := os.environ.get("PYTORCH_CUDA_ALLOC_CONF"):
        check(os.path.abspath(sys.argv[1]))
        print(f"{allocator}: ok")
        return 0
    start = lambda it: subprocess.Popen([sys.executable, *sys.argv], env={**os.environ, "PYTORCH_CUDA_ALLOC_CONF": it})
    return int(any([child.wait() for child in list(map(start, ALLOCATORS))]))


if __name__ == "__main__":
    sys.exit(main())
