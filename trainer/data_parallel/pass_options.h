// What becomes of the gradients of one pass through the data-parallel engine.
#pragma once

namespace tessera {

struct PassOptions {
  // If false, the gradients are held back and join those of the next pass over the same units.
  bool sync = true;
  // If false, they are held back whole, before any collective. That takes their memory, and saves a
  // reduce-scatter. It implies no `sync`.
  bool scatter = true;
  // Divides by the number of data-parallel ranks, as PyTorch's DDP does.
  bool average = false;
  // Gives no gradient, rather than zeros, to a parameter that no rank used. It costs a collective.
  bool skip_unused = false;
};

}  // namespace tessera
