"""MXFP4, IQ2_XXS and IQ3_XXS, here and in llama.cpp.

Speed is measured on random blocks in the shape of SmolLM2-1.7B, with every matrix in the one type.
Perplexity is that of the model's own weights, which llama.cpp quantises to IQ3_XXS the first time.
Needs grpcurl on the PATH. LLAMA_BUILD may name a build of llama.cpp to use.
"""

from pathlib import Path

import harness
import peer_setup
import perplexity
import resident

KINDS = ["MXFP4", "IQ2_XXS", "IQ3_XXS"]
PARTS = ["speed", "perplexity"]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", choices=PARTS)
    parser.add_argument("--kinds", nargs="+", default=KINDS, help="to measure the speed of")
    parser.add_argument("--rounds", type=int, default=3, choices=range(1, len(resident.OPENINGS)))
    parser.add_argument("--cpu-kernels", default=resident.USUAL.cpu_kernels)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/GPL-3"))
    args = parser.parse_args()

    setting = resident.Setting(cpu_kernels=args.cpu_kernels)
    if args.only != "perplexity":
        for kind in args.kinds:
            model = peer_setup.random_blocks(args.binary, kind)
            resident.report(kind, resident.compare(args.binary, model, args.rounds, setting))
    if args.only != "speed":
        perplexity.compare(args.binary, "IQ3_XXS", args.text, 1024)


if __name__ == "__main__":
    main()
