// A Llama with so many logits that it takes its loss in chunks, against one that does not.
#include <ATen/ATen.h>
#include <gmock/gmock.h>

#include <algorithm>
#include <string>

#include "autograd/saved_tensors.h"
#include "tests/support/jobs.h"
#include "tests/support/ranks.h"

namespace tessera {
namespace {

constexpr const char* kManyLogits = R"pb(
  model { llama { vocab_size: 8209 layers: 1 } }
  data { sequence_length: 47 global_batch_size: 48 }
  parallelism { data { param_dtype: FLOAT64 } }
)pb";

void ExpectAtensGradients(const std::string& model, const Texts& layouts) {
  World alone;
  const WholeTensors expected = Gradients(alone, {kManyLogits, model, "kernels: ATEN"}, 1);
  for (const std::string& layout : layouts) {
    RunOnRanks(4, [&](World& world) {
      int64_t largest = 0;
      Job job = TryJob(world, {kManyLogits, model, Parallel(layout)}).value();
      const SavedTensorScope scope([&](const at::Tensor& x) {
        largest = std::max(largest, x.numel());
        return [value = x.detach()] { return value; };
      });
      for (const auto& [name, difference] : RelativeDifferences(Gradients(job, 1), expected)) {
        EXPECT_LT(difference, 1e-10) << name << " under " << layout;
      }
      EXPECT_GT(largest, 0);
      EXPECT_LT(largest, 47 * 48 * 8209 / 16) << "Logits were saved under " << layout;
    });
  }
}

TEST(ChunkedLossTest, NoLayoutChangesIt) {
  ExpectAtensGradients(
      "", {"", "tensor { degree: 2 }", "lm_head { tensor_degree: 4 }",
           "context { degree: 2 } tensor { degree: 2 sequence_parallel: false }",
           "tensor { degree: 2 layer_plan { pattern: '*.up_proj' style: COLUMN_WISE } }"});
}

TEST(ChunkedLossTest, ItTakesTheZLossAlong) {
  ExpectAtensGradients("loss { z_loss_weight: 0.1 }", {"", "tensor { degree: 2 }"});
}

TEST(ChunkedLossTest, ATiedWeightGetsBothGradients) {
  ExpectAtensGradients("model { llama { tie_embeddings: true } }",
                       {"tensor { degree: 2 }", "data { name: DDP }"});
}

}  // namespace
}  // namespace tessera
