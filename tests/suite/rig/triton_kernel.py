"""Compiles a Triton kernel into the current folder, for the compute capability given, such as 90.

It writes axpy.cubin and axpy.ptx, and prints the threads and the shared memory of a block.
"""

import sys
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

WARP = 32


@triton.jit
def axpy(a, x, y, count):
    index = tl.program_id(0) * 256 + tl.arange(0, 256)
    inside = index < count
    tl.store(y + index, a * tl.load(x + index, inside) + tl.load(y + index, inside), inside)


source = ASTSource(axpy, {"a": "fp32", "x": "*fp32", "y": "*fp32", "count": "i32"})
kernel = triton.compile(source, target=GPUTarget("cuda", int(sys.argv[1]), WARP))
Path("axpy.cubin").write_bytes(kernel.asm["cubin"])
Path("axpy.ptx").write_text(kernel.asm["ptx"])
print(kernel.metadata.num_warps * WARP, kernel.metadata.shared)
