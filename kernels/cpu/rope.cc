#include "kernels/cpu/rope.h"

#include <algorithm>
#include <cmath>

#include "kernels/cpu/element.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/rope.cc"
#include <hwy/foreach_target.h>

#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace tessera::kernels::HWY_NAMESPACE {
namespace {

template <typename T>
void Rotate(RotatedHeads<T> in, float direction, T* y) {
  const int64_t width = in.heads * in.head_dim;
  ForEachChunk(in.half, [&](auto at) HWY_ATTR {
    const Floats c = at.Load(in.cos);
    const Floats s = at.Load(in.sin) * Splat(direction);
    for (int64_t head = 0; head < width; head += in.head_dim) {
      const Floats low = at.Load(in.x + head);
      const Floats high = at.Load(in.x + head + in.half);
      at.Store(hn::NegMulAdd(high, s, low * c), y + head);
      at.Store(hn::MulAdd(low, s, high * c), y + head + in.half);
    }
  });
  for (int64_t head = 0; head < width && 2 * in.half < in.head_dim; head += in.head_dim) {
    std::copy(in.x + head + 2 * in.half, in.x + head + in.head_dim, y + head + 2 * in.half);
  }
}

// Calls `body` with a chunk, the offsets in a head of the two runs of features that rotate with
// each other, and the cosines and sines. The features that pass through rotate by an angle of 0.
template <typename T, typename Body>
HWY_INLINE void ForEachPair(const RotatedHeads<T>& in, const Body& body) {
  ForEachChunk(in.half,
               [&](auto at) HWY_ATTR { body(at, 0, in.half, at.Load(in.cos), at.Load(in.sin)); });
  const int64_t rest = in.head_dim / 2 - in.half;
  ForEachChunk(rest, [&](auto at) HWY_ATTR {
    body(at, 2 * in.half, 2 * in.half + rest, Splat(1), Splat(0));
  });
}

template <typename T>
void NormAndRotate(NormedHeads<T> in, T* y) {
  const int64_t width = in.rope.head_dim;
  for (int64_t head = 0; head < in.rope.heads; ++head) {
    const T* const x = in.rope.x + head * width;
    const T* const weight = in.weight + (in.spans_heads ? head * width : 0);
    if (!in.spans_heads || y == nullptr) {
      Floats squares = Splat(0);
      ForEachChunk(
          width, [&](auto at) HWY_ATTR { squares = hn::MulAdd(at.Load(x), at.Load(x), squares); });
      const float sum = Sum(squares);
      in.scales[head] =
          in.spans_heads ? sum : 1 / std::sqrt(sum / static_cast<float>(width) + in.epsilon);
    }
    if (y == nullptr) continue;
    const Floats scale = Splat(in.scales[head]);
    ForEachPair(in.rope, [&](auto at, int64_t first, int64_t second, Floats c, Floats s) HWY_ATTR {
      const Floats low = at.Load(x + first) * scale * at.Load(weight + first);
      const Floats high = at.Load(x + second) * scale * at.Load(weight + second);
      at.Store(hn::NegMulAdd(high, s, low * c), y + head * width + first);
      at.Store(hn::MulAdd(low, s, high * c), y + head * width + second);
    });
  }
}

// With g the gradient rotated back, and h = g * weight: dx = scale * (h - x * scale^2 * mean(h *
// x)).
template <typename T>
void NormAndRotateBackward(NormedHeads<T> in, const T* dy, float* dots, T* dx, float* dweight) {
  const int64_t width = in.rope.head_dim;
  for (int64_t head = 0; head < in.rope.heads; ++head, dy += width) {
    const T* const x = in.rope.x + head * width;
    const int64_t own = in.spans_heads ? head * width : 0;
    const auto for_each_gradient = [&](const auto& body) HWY_ATTR {
      ForEachPair(in.rope,
                  [&](auto at, int64_t first, int64_t second, Floats c, Floats s) HWY_ATTR {
                    const Floats low = at.Load(dy + first);
                    const Floats high = at.Load(dy + second);
                    body(at, first, hn::MulAdd(high, s, low * c));
                    body(at, second, hn::NegMulAdd(low, s, high * c));
                  });
    };
    Floats dot = Splat(0);
    if (!in.spans_heads || dx == nullptr) {
      for_each_gradient([&](auto at, int64_t i, Floats g) HWY_ATTR {
        dot = hn::MulAdd(g * at.Load(in.weight + own + i), at.Load(x + i), dot);
      });
    }
    if (dx == nullptr) {
      dots[head] = Sum(dot);
      continue;
    }
    const float mean = in.spans_heads ? dots[head] : Sum(dot) / static_cast<float>(width);
    const Floats scale = Splat(in.scales[head]);
    const Floats along = Splat(mean) * scale;
    for_each_gradient([&](auto at, int64_t i, Floats g) HWY_ATTR {
      const Floats normed = at.Load(x + i) * scale;
      at.Store(hn::MulAdd(g, normed, at.Load(dweight + own + i)), dweight + own + i);
      at.Store(hn::NegMulAdd(normed, along, g * at.Load(in.weight + own + i)) * scale,
               dx + head * width + i);
    });
  }
}

}  // namespace
}  // namespace tessera::kernels::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace tessera::kernels {

template <typename T>
void Rope(const RotatedHeads<T>& in, float direction, T* y) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(Rotate<T>)(in, direction, y);
}

template <typename T>
void NormRope(const NormedHeads<T>& in, T* y) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(NormAndRotate<T>)(in, y);
}

template <typename T>
void NormRopeBackward(const NormedHeads<T>& in, const T* dy, float* dots, T* dx, float* dweight) {
  HWY_EXPORT_AND_DYNAMIC_DISPATCH_T(NormAndRotateBackward<T>)(in, dy, dots, dx, dweight);
}

template decltype(Rope<float>) Rope<float>;
template decltype(Rope<BFloat16>) Rope<BFloat16>;
template decltype(NormRope<float>) NormRope<float>;
template decltype(NormRope<BFloat16>) NormRope<BFloat16>;
template decltype(NormRopeBackward<float>) NormRopeBackward<float>;
template decltype(NormRopeBackward<BFloat16>) NormRopeBackward<BFloat16>;

}  // namespace tessera::kernels
#endif
