"""Follows each layer of a GGUF model with copies whose norms are zero.

They add nothing to the residual, so the model gives the same answers for many times the work.
"""

import argparse
from pathlib import Path

import gguf
import numpy


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("copies", type=int)
    args = parser.parse_args()

    reader = gguf.GGUFReader(args.source)
    family = reader.fields["general.architecture"].contents()
    layers, times = reader.fields[f"{family}.block_count"].contents(), 1 + args.copies
    writer = gguf.GGUFWriter(args.output, family)
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            value = layers * times if name.endswith(".block_count") else field.contents()
            writer.add_key_value(name, value, *field.types)

    tensors = [(it.name, it.data, it.tensor_type) for it in reader.tensors if "blk." not in it.name]
    for layer in range(layers * times):
        prefix = f"blk.{layer // times}."
        for tensor in (it for it in reader.tensors if it.name.startswith(prefix)):
            is_zero = layer % times > 0 and "_norm." in tensor.name
            data = numpy.zeros_like(tensor.data) if is_zero else tensor.data
            tensors.append((tensor.name.replace(prefix, f"blk.{layer}."), data, tensor.tensor_type))
    for name, data, kind in tensors:
        writer.add_tensor_info(name, data.shape, data.dtype, data.nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for _, data, _ in tensors:
        writer.write_tensor_data(data)
    writer.close()


if __name__ == "__main__":
    main()
