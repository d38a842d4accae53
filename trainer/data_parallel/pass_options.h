// Options for how the gradients of one pass through the data-parallel engine are reduced.
#pragma once

namespace tessera {

struct PassOptions {
  // If false, the gradients are not all-reduced over the replicas or added to `.grad`. They
  // accumulate with those of the next pass over the same units, as under DDP's no_sync.
  bool sync = true;
  // If false, the gradients accumulate unsharded, without any collective. That costs the memory of
  // whole gradients, and saves a reduce-scatter. It also turns `sync` off.
  bool scatter = true;
  // Divides by the number of data-parallel ranks, as PyTorch's DDP does.
  bool average = false;
  // Leaves `.grad` untouched, rather than adding zeros, for a parameter that no rank used. It costs
  // a collective.
  bool skip_unused = false;
};

}  // namespace tessera
