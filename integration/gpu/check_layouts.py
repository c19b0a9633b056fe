"""Checks the test driver's `ldmatrix` and `mma` against the fragment layouts in `tensor-layouts`.

The kernels and the test driver share one reading of NVIDIA's PTX ISA, so a mistake in it could pass
every other test. That package has its layouts from NVIDIA's CUTLASS.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from numpy.testing import assert_array_equal
from numpy.typing import NDArray
from tensor_layouts import Layout, atoms_nv

# As layouts.cpp has it.
HALVES = ["row", "a", "b", "loaded", "transposed"]
LANE = np.dtype([*((name, np.float16, 8) for name in HALVES), ("sums", np.float32, 4)])


def places(layout: Layout, count: int, bits: int = 1) -> NDArray[np.intp]:
    """Where each lane's values lie in a matrix whose layout counts so many bits for a value."""
    return np.array([[layout(lane, i * bits) // bits for i in range(count)] for lane in range(32)])


def run(lanes: NDArray[np.void]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        source, library = Path(__file__).with_name("layouts.cpp"), f"{folder}/layouts.so"
        flags = ["-std=c++20", "-shared", "-fPIC", "-mavx2", "-mfma", "-mf16c"]
        subprocess.run(["g++", *flags, source, "-o", library], check=True)
        run_lanes = ctypes.CDLL(library).run_lanes
        run_lanes.restype = ctypes.c_bool
        assert run_lanes(ctypes.c_void_p(lanes.ctypes.data))


def main() -> None:
    random, lanes = np.random.default_rng(1), np.zeros(32, LANE)
    # Small integers make every sum exact. The layouts count down each column in turn.
    a, b, c = (random.integers(-9, 10, shape) for shape in [(16, 16), (8, 16), (16, 8)])
    mma, loads = atoms_nv.SM80_16x8x16_F32F16F16F32_TN, atoms_nv.SM75_U32x4_LDSM_N
    lanes["a"] = a.ravel("F")[places(mma.a_layout, 8)]
    lanes["b"][:, :4] = b.ravel("F")[places(mma.b_layout, 4)]
    lanes["sums"] = c.ravel("F")[places(mma.c_layout, 4)]
    lanes["row"] = places(loads.src_layout_bits, 8, 16)
    run(lanes)

    assert_array_equal(lanes["sums"], (a @ b.T + c).ravel("F")[places(mma.c_layout, 4)], "mma")
    for name, atom in [("loaded", loads), ("transposed", atoms_nv.SM75_U16x8_LDSM_T)]:
        assert_array_equal(lanes["row"], places(atom.src_layout_bits, 8, 16), atom.ptx)
        assert_array_equal(lanes[name], places(atom.dst_layout_bits, 8, 16), atom.ptx)

    # On sm_75, instructions.cuh makes that mma of two, each on half of the registers.
    half = atoms_nv.SM75_16x8x8_F32F16F16F32_TN
    assert_array_equal(places(half.c_layout, 4), places(mma.c_layout, 4), half.ptx)
    for part, whole, rows in [(half.a_layout, mma.a_layout, 16), (half.b_layout, mma.b_layout, 8)]:
        first = places(part, rows // 4)
        assert_array_equal(np.hstack([first, first + 8 * rows]), places(whole, rows // 2), half.ptx)
    print("the test driver's fragments have CUTLASS's layouts")


if __name__ == "__main__":
    main()
