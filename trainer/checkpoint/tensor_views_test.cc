#include "trainer/checkpoint/tensor_views.h"

#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <fstream>

#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/checkpoint/safetensors.h"

namespace tessera {
namespace {

class TensorViewsTest : public InTempFolder {
 protected:
  void SetUp() override {
    InTempFolder::SetUp();
    std::ofstream("a.safetensors")
        << SafetensorsHeader({{"x", at::kDouble, {3, 4, 5}}}) << BytesOf(values_);
    StoredTensors stored = OpenSafetensors("a.safetensors").value();
    stored.UseAbsolutePaths();
    x_ = stored.tensors.at("x");
  }

  // Reads every run of elements of a box that leaves out the first index of the last dim.
  static void ExpectValues(const StoredTensor& view, const at::Tensor& expected) {
    ASSERT_EQ(view.shape, expected.sizes().vec());
    Box box = Region::Whole(view.shape).box;
    box.ranges.back().begin = 1;
    const at::Tensor flat = expected.slice(-1, 1).flatten();
    const StoredTensors stored{.tensors = {{"view", view}}};
    for (int64_t begin = 0; begin < flat.numel(); begin += 3) {
      for (int64_t end = begin; end <= flat.numel(); ++end) {
        ASSERT_TRUE(
            Equal(stored.Read("view", {box, {begin, end}}).value(), flat.slice(0, begin, end)))
            << begin << " to " << end;
      }
    }
  }

  const at::Tensor values_ = Distinct({3, 4, 5});
  StoredTensor x_;
};

TEST_F(TensorViewsTest, AnyRegionOfAViewHasTheValuesThatAtenGives) {
  ExpectValues(Transposed(x_), values_.mT());
  ExpectValues(Narrowed(x_, 2, {1, 5}, 2), values_.slice(2, 1, 5, 2));
  ExpectValues(Selected(x_, 2), values_[2]);
  ExpectValues(Concatenated({Selected(x_, 2), Selected(x_, 0)}), at::cat({values_[2], values_[0]}));
  ExpectValues(Stacked({Selected(x_, 1), Selected(x_, 0)}), at::stack({values_[1], values_[0]}));
  ExpectValues(Interleaved(Narrowed(x_, 1, {0, 4}, 2), Narrowed(x_, 1, {1, 4}, 2), 1), values_);
}

TEST_F(TensorViewsTest, AFileThatHasGoneIsAnError) {
  const StoredTensors stored{.tensors = {{"view", Transposed(x_)}}};
  std::filesystem::remove("a.safetensors");
  EXPECT_THAT(stored.Read("view", Region::Whole({3, 5, 4})).status().message(),
              testing::HasSubstr("a.safetensors"));
}

}  // namespace
}  // namespace tessera
