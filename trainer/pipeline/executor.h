// Runs one rank's part of any pipeline schedule. The model is reached only through a callback.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "autograd/differentiable.h"
#include "parallel/group.h"
#include "trainer/pipeline/schedule.h"

namespace tessera {

struct ChunkOutput {
  Tensors activations;  // For the next chunk.
  at::Tensor loss;      // A scalar that backward also starts from, or undefined.
  // For a schedule with Action::kWeights: computes the gradients that backward has left.
  std::function<void()> weights;
};

// Runs the forward of one chunk on one micro-batch. `inputs` are the previous chunk's activations,
// and are empty for the first chunk.
using ChunkForward = std::function<ChunkOutput(int chunk, int micro_batch, const Tensors& inputs)>;

// A collective of `pipeline`, whose ranks are those of the schedule. Activations must be on
// `device`.
void RunSchedule(const PipelineSchedule& schedule, const Group& pipeline, at::Device device,
                 const ChunkForward& forward);

}  // namespace tessera
