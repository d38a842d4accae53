#include "trainer/config/merged_config.h"

#include <gmock/gmock.h>

#include <filesystem>
#include <fstream>

#include "trainer/config/messages.h"

namespace tessera {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::StartsWith;

absl::Status MergeAsFile(MergedConfig& config, const std::string& text) {
  std::filesystem::current_path(testing::TempDir());
  std::ofstream("run.textproto") << text;
  return config.MergeFile("run.textproto");
}

std::string ErrorIn(const std::string& text) {
  MergedConfig config;
  const absl::Status status = MergeAsFile(config, text);
  EXPECT_TRUE(absl::IsInvalidArgument(status)) << text;
  return std::string(status.message());
}

TEST(MergedConfigTest, LaterValuesWinEvenIfFalseOrZeroAndListsAreReplaced) {
  MergedConfig merged;
  ASSERT_TRUE(
      MergeAsFile(
          merged,
          R"(data { files: ["a", "b"] validation_files: "v" shuffle: true sequence_length: 9 } seed: 5)")
          .ok());
  ASSERT_TRUE(merged.MergeText(R"(data { files: "c" shuffle: false } seed: 0)", "--set").ok());
  const config::Data& data = merged.config().data();
  EXPECT_THAT(data.files(), ElementsAre("c"));
  EXPECT_THAT(data.validation_files(), ElementsAre("v"));
  EXPECT_FALSE(data.shuffle());
  EXPECT_EQ(data.sequence_length(), 9);
  EXPECT_EQ(merged.config().seed(), 0);

  ASSERT_TRUE(merged.MergeText("data { validation_files: [] }", "--set").ok());
  EXPECT_THAT(merged.config().data().validation_files(), ElementsAre());
}

TEST(MergedConfigTest, CustomMessagesMergeFieldByField) {
  MergedConfig merged;
  for (const std::string fields : {"dim: 5 heads: 1", "heads: 2"}) {
    ASSERT_TRUE(merged
                    .MergeText("model { custom { [type.googleapis.com/tessera.config.Llama] { " +
                                   fields + " } } }",
                               "--set")
                    .ok());
  }
  config::Llama llama;
  ASSERT_TRUE(merged.config().model().custom().UnpackTo(&llama));
  EXPECT_EQ(llama.dim(), 5);
  EXPECT_EQ(llama.heads(), 2);
}

TEST(MergedConfigTest, ReadsWhatEditorsSave) {
  for (const std::string text :
       {"\xEF\xBB\xBF# caf\xC3\xA9\r\nsteps: 7\r\n", "# old Mac\rsteps: 7\r", "\tsteps:7"}) {
    MergedConfig merged;
    EXPECT_TRUE(MergeAsFile(merged, text).ok());
    EXPECT_EQ(merged.config().steps(), 7);
  }
  EXPECT_THAT(ErrorIn(std::string("\xFF\xFEs\0t\0", 6)), HasSubstr("UTF-16"));
  EXPECT_THAT(ErrorIn("data { files: \xE2\x80\x9Cx\xE2\x80\x9D }"), HasSubstr("typographic"));
}

TEST(MergedConfigTest, AnUnknownFieldGetsItsPlaceAndItsNearMiss) {
  EXPECT_EQ(
      ErrorIn("model {\n  llama {\n    layres\n: 4 } }"),
      "run.textproto:3: There is no field model.llama.layres. Did you mean model.llama.layers?");
  EXPECT_THAT(ErrorIn("data { batch_size: 4 }"), HasSubstr("Did you mean data."));
  EXPECT_THAT(ErrorIn("learning_rate: 1"), HasSubstr("Did you mean optimizer.learning_rate?"));
  EXPECT_THAT(ErrorIn("parallelism { tensor { xyzzy: 1 } }"),
              HasSubstr("The fields here are degree, enable_async, layer_plan,"));
}

TEST(MergedConfigTest, ABadValueGetsItsPlaceAndField) {
  EXPECT_THAT(
      ErrorIn("parallelism { data {\n name: fsdp\n} }"),
      AllOf(StartsWith("run.textproto:2: parallelism.data.name: "), HasSubstr("FSDP, HSDP, DDP")));
  EXPECT_THAT(ErrorIn("data { shuffle: maybe\n\n sequence_length: 1 }"),
              StartsWith("run.textproto:1: data.shuffle: "));
  EXPECT_THAT(ErrorIn("seed: 1\nsteps: 1.5"),
              StartsWith("run.textproto:2: steps: Expected integer"));
  EXPECT_THAT(ErrorIn("data { files: a.txt }"), HasSubstr("files: \"text\""));
  EXPECT_EQ(ErrorIn("steps: 1\nsteps: 2"), "run.textproto:2: steps is given twice.");
  EXPECT_THAT(ErrorIn("data {\n shuffle: true\n"), HasSubstr("closing } is missing"));
  EXPECT_THAT(ErrorIn("steps: 1,000"), StartsWith("run.textproto:1: After steps: "));
}

TEST(MergedConfigTest, LocatesAnErrorAtTheFirstFieldThatTheUserSet) {
  MergedConfig merged;
  ASSERT_TRUE(MergeAsFile(merged, "steps: 0\nmodel { llama {\n heads: 6 } }").ok());
  const auto locate = [&](const std::string& text) {
    return std::string(merged.Locate(absl::InvalidArgumentError(text)).message());
  };
  EXPECT_EQ(locate("tensor.degree is 4, but llama.heads (6) in a.txt."),
            "run.textproto:3: parallelism.tensor.degree is 4, but model.llama.heads (6) in a.txt.");
  EXPECT_EQ(locate("steps is 0."), "run.textproto:1: steps is 0.");
  ASSERT_TRUE(merged.MergeText("parallelism { tensor { degree: 4 } }", "--set").ok());
  EXPECT_EQ(locate("tensor.degree is 4."), "--set: parallelism.tensor.degree is 4.");
}

}  // namespace
}  // namespace tessera
