"""Copies a GGUF model, with every matrix replaced by random blocks of one type.

It takes seconds, where quantising to two bits takes many minutes. The kernels do the same work.
"""

import argparse
from pathlib import Path

import gguf
import numpy

DISTINCT_BLOCKS = 1 << 16
RMS = 0.02


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("kind", help="MXFP4, or a type whose blocks open with their one f16 scale")
    args = parser.parse_args()

    kind, random = gguf.GGMLQuantizationType[args.kind], numpy.random.default_rng(0)
    block_values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = random.integers(0, 256, (DISTINCT_BLOCKS, block_bytes), dtype=numpy.uint8)
    if args.kind == "MXFP4":
        blocks[:, 0] = 119 + blocks[:, 0] % 2
    else:
        blocks[:, :2] = numpy.array([1], "<f2").view(numpy.uint8)
        scale = RMS / gguf.dequantize(blocks, kind).std()
        blocks[:, :2] = numpy.array([scale], "<f2").view(numpy.uint8)

    reader = gguf.GGUFReader(args.source)
    writer = gguf.GGUFWriter(args.output, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, field.contents(), *field.types)
    for tensor in reader.tensors:
        if len(tensor.shape) == 1:
            writer.add_tensor(tensor.name, tensor.data)
            continue
        picks = random.integers(0, DISTINCT_BLOCKS, tensor.n_elements // block_values)
        rows = blocks[picks].reshape(int(tensor.shape[1]), -1)
        writer.add_tensor(tensor.name, rows, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    main()
