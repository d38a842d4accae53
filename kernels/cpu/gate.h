// Gating. kernels/gating.h has the formulas. All matrices have one dtype and a column stride of 1.
#pragma once

#include "kernels/gating.h"
#include "kernels/matrix.h"

namespace tessera::kernels {

void Gate(const GatedRows& in, const Matrix& y);

void GateBackward(const GatedRows& in, const Matrix& dy, const Matrix& dgate,
                  const Matrix& dvalues);

}  // namespace tessera::kernels
