// Trains configs/shakespeare.textproto on real text.

#include <iostream>

#include "tests/support/soak.h"
#include "tests/support/test_data.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

class ShakespeareTest : public TrainerFixture {
 protected:
  void SetUp() override {
    TESSERA_SKIP_WITHOUT("text/tinyshakespeare.txt");
    const std::string text = ReadText(TestData("text/tinyshakespeare.txt"));
    ASSERT_EQ(text.size(), 1'115'394);
    std::filesystem::create_directory(folder() / "data");
    Write("data/shakespeare-train.txt", text.substr(0, 1'003'854));
    Write("data/shakespeare-validation.txt", text.substr(1'003'854));
  }

  double ValidationLoss(const std::string& change) const {
    const Outcome outcome = Trainer({"--config=" + Runfile("configs/shakespeare.textproto"),
                                     "--ranks=4", "--out=out", "--set=" + change});
    std::cout << outcome.out;
    EXPECT_THAT(outcome, Succeeds());
    EXPECT_THAT(outcome.out, testing::HasSubstr("FSDP 2, tensor 2"));
    return Metrics("out").back().at("validation_loss");
  }
};

// The frequencies of the letters alone give 3.3.
TEST_F(ShakespeareTest, ItsFirstStepsLearnMoreThanHowOftenALetterIs) {
  EXPECT_LE(ValidationLoss("steps: 100"), 2.8);
}

TEST_F(ShakespeareTest, ReachesAValidationLossOf170) {
  TESSERA_SKIP_UNLESS_SOAKING();
  EXPECT_LE(ValidationLoss(""), 1.70);
  EXPECT_EQ(Metrics("out").size(), 2000);
}

}  // namespace
}  // namespace tessera
