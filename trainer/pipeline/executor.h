// Runs one rank's part of any pipeline schedule. It knows no model.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

#include "autograd/differentiable.h"
#include "parallel/group.h"
#include "trainer/pipeline/schedule.h"

namespace tessera {

struct ChunkOutput {
  Tensors activations;  // For the next chunk.
  at::Tensor loss;      // A scalar whose gradient backward adds, or undefined.
};

// The first chunk gets no inputs.
using ChunkForward = std::function<ChunkOutput(int chunk, int micro_batch, const Tensors& inputs)>;

// A collective of `pipeline`, whose members are the timetable's ranks. Activations are on `device`.
void RunSchedule(const PipelineSchedule& schedule, const Group& pipeline, at::Device device,
                 const ChunkForward& forward);

}  // namespace tessera
