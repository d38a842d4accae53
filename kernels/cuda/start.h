// The host side of each kernel: Start picks the kernel's variant and grid, and launches it.
#pragma once

#include "kernels/cuda/kernels.h"

// The tests compile the same sources for a CPU, into a namespace of their own.
#ifndef TESSERA_GPU_TARGET
#define TESSERA_GPU_TARGET native
#endif

namespace tessera::gpu::TESSERA_GPU_TARGET {

using Stream = void*;  // A cudaStream_t.

void Start(const Accumulate& k, Stream stream);
void Start(const AdamW& k, Stream stream);
void Start(const Amax& k, Stream stream);
void Start(const ChunkDecays& k, Stream stream);
void Start(const ChunkDecaysBackward& k, Stream stream);
void Start(const ColumnSums& k, Stream stream);
void Start(const Convolution& k, Stream stream);
void Start(const ConvolutionBackward& k, Stream stream);
void Start(const CrossEntropy& k, Stream stream);
void Start(const DeltaScan& k, Stream stream);
void Start(const Descent& k, Stream stream);
void Start(const Draw& k, Stream stream);
void Start(const EmbeddingBackward& k, Stream stream);
void Start(const Fp8Scales& k, Stream stream);
void Start(const Gate& k, Stream stream);
void Start(const GateBackward& k, Stream stream);
void Start(const GatherRows& k, Stream stream);
void Start(const JoinChunks& k, Stream stream);
void Start(const LineAttention& k, Stream stream);
void Start(const LineAttentionBackward& k, Stream stream);
void Start(const Momentum& k, Stream stream);
void Start(const Norm& k, Stream stream);
void Start(const NormBackward& k, Stream stream);
void Start(const NormRope& k, Stream stream);
void Start(const NormRopeBackward& k, Stream stream);
void Start(const Quantize& k, Stream stream);
void Start(const Rope& k, Stream stream);
void Start(const Route& k, Stream stream);
void Start(const RouteBackward& k, Stream stream);
void Start(const RowDots& k, Stream stream);
void Start(const ScatterRows& k, Stream stream);
void Start(const SoftmaxStatistics& k, Stream stream);
void Start(const SoftmaxStatisticsBackward& k, Stream stream);
void Start(const SplitChunks& k, Stream stream);
void Start(const Transpose& k, Stream stream);

}  // namespace tessera::gpu::TESSERA_GPU_TARGET
