// What a user's own binary adds through the Registry: optimizers, callbacks, import and export.
#include <fstream>
#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "tests/support/trainer_fixture.h"

namespace tessera {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointwise;

constexpr const char* kWaves = "--set=data { custom { [type.googleapis.com/toy.Waves] {} } }";
constexpr const char* kMomentum = R"(--set=
    optimizer {
      custom { [type.googleapis.com/toy.Momentum] {} }
      learning_rate: 0.05
      groups { pattern: "*embed*" weight_decay: 0 learning_rate_scale: 2 }
    }
    parallelism { data { param_dtype: FLOAT64 } })";

class RegistryTest : public TrainerFixture {
 protected:
  Outcome Toy(const std::vector<std::string>& arguments) const {
    return Process(Command(arguments, "tests/e2e/toy_trainer"), folder()).Wait();
  }

  // Trains a model of width 9, exports it, and evaluates the folder with no model in the config.
  nlohmann::json ExportAndImport(const std::string& type, const std::string& data) const {
    const std::string model = absl::StrCat("--set=model { custom { [type.googleapis.com/toy.", type,
                                           "] { width: 9 } } } steps: 2");
    EXPECT_THAT(Toy({model, data, "--ranks=2", "--out=a"}), Succeeds());
    EXPECT_THAT(Toy({"export", "--out=a", "--to=folder"}), Succeeds());
    const Outcome outcome = Toy({"eval", "--set=model { pretrained: 'folder' }", data});
    EXPECT_THAT(outcome, Succeeds());
    EXPECT_NEAR(std::stod(outcome.out.substr(outcome.out.rfind(' '))),
                Column("a", "validation_loss").at(0), 1e-5);
    return nlohmann::json::parse(std::ifstream(folder() / "folder/config.json"));
  }
};

TEST_F(RegistryTest, AUsersOptimizerResumesInAnotherLayoutAsOneRankTrains) {
  ASSERT_THAT(Toy({kTiny, kMomentum, "--ranks=1", "--out=one"}), Succeeds());
  ASSERT_THAT(Toy({kTiny, kMomentum, "--set=steps: 2", "--ranks=3", "--out=a"}), Succeeds());
  ASSERT_THAT(
      Toy({kTiny, kMomentum, "--set=parallelism { tensor { degree: 2 } }", "--ranks=2", "--out=a"}),
      Succeeds());
  EXPECT_THAT(Column("a", "grad_norm"), Pointwise(DoubleNear(1e-10), Column("one", "grad_norm")));
  // One tensor of state. The gradients have some padding besides.
  EXPECT_NEAR(Column("one", "optimizer_bytes").at(0) / Column("one", "gradient_bytes").at(0), 1,
              0.01);
  EXPECT_THAT(Toy({"plan", kTiny, kMomentum, "--json"}), Succeeds());

  EXPECT_THAT(Toy({kTiny, "--set=steps: 9", "--out=a"}), FailsWith(2, "optimizer.custom.type was"));
  EXPECT_THAT(Toy({kTiny, kMomentum, "--set=optimizer { beta2: 0.99 }"}),
              FailsWith(2, "optimizer.beta2 is for AdamW"));
}

TEST_F(RegistryTest, ParameterGroupsTakeTheirOwnRateAndDecay) {
  const auto losses = [&](const std::string& out, const std::string& optimizer) {
    EXPECT_THAT(
        Trainer({kTiny, "--ranks=1", "--out=" + out, "--set=optimizer {" + optimizer + "}"}),
        Succeeds());
    return Column(out, "loss");
  };
  EXPECT_EQ(losses("a", "learning_rate: 0.02 weight_decay: 0"),
            losses("b",
                   "learning_rate: 0.01 groups { pattern: '*' weight_decay: 0 "
                   "learning_rate_scale: 2 }"));
  EXPECT_THAT(Trainer({kTiny, "--set=optimizer { groups { pattern: 'embed' } }"}),
              FailsWith(2, "\"embed\", which matches no trainable parameter"));
}

TEST_F(RegistryTest, ACallbackSeesEachStepAndItsErrorOnOneRankSavesAndStopsAll) {
  Write("steps.txt", "");
  EXPECT_THAT(Toy({kTiny, "--ranks=2", "--out=a"}), FailsWith(1, "The callback has had enough."));
  std::vector<double> seen;
  std::ifstream file(folder() / "steps.txt");
  for (std::string line; std::getline(file, line);) {
    seen.push_back(nlohmann::json::parse(line)["loss"]);
  }
  EXPECT_EQ(seen, Column("a", "loss"));
  EXPECT_THAT(CheckpointsOf("a"), ElementsAre("ep0-ba3"));
}

TEST_F(RegistryTest, AUsersModelExportsAndComesBackWithNoHooks) {
  const nlohmann::json config = ExportAndImport("Net", kWaves);
  EXPECT_EQ(config["@type"], "toy.Net");
  EXPECT_EQ(config["width"], 9);
  EXPECT_THAT(Toy({"--set=model { pretrained: 'folder' evoformer {} }"}),
              FailsWith(2, "describes another kind of model"));
}

TEST_F(RegistryTest, HooksGiveAModelItsOwnFormatAndData) {
  EXPECT_EQ(ExportAndImport("Foreign", "--set=").dump(), R"({"n_hidden":9})");
  std::ostringstream weights;
  weights << std::ifstream(folder() / "folder/model.safetensors").rdbuf();
  EXPECT_THAT(weights.str(), HasSubstr("\"gamma\""));
}

}  // namespace
}  // namespace tessera
