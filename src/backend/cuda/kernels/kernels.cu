// Every kernel, as one module. After a change, run compile.py to renew the PTX that the binary embeds.
//
// Each kernel takes one struct, which ../kernels.rs mirrors. Nothing is fused unless it says fmaf.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;

#define DEVICE static __device__ __forceinline__
#define KERNEL extern "C" __global__ void

// The test driver brings its own version of each instruction.
#ifdef __CUDA_ARCH__
#include "instructions.cuh"
#endif

#include "reduce.cuh"
#include "rowwise.cuh"
#include "streams.cuh"

#include "weights.cuh"
#include "decoder.cuh"
#include "product.cuh"
#include "dots.cuh"
#include "heads.cuh"

#include "pages.cuh"
#include "stages.cuh"
#include "softmax.cuh"
#include "attention.cuh"
#include "entries.cuh"
#include "convolution.cuh"
#include "recurrent.cuh"
#include "stream_weights.cuh"
