#include "trainer/families/built_ins.h"

#include <gmock/gmock.h>

#include <fstream>
#include <set>

#include "models/alphafold/options.h"
#include "models/evoformer/options.h"
#include "models/llama/options.h"
#include "tests/support/ranks.h"
#include "tests/support/temp_folder.h"
#include "trainer/checkpoint/safetensors.h"
#include "trainer/config/merged_config.h"
#include "trainer/config/messages.h"
#include "trainer/config/options.h"

namespace tessera {
namespace {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Key;

Registry BuiltIns() {
  Registry registry;
  AddBuiltIns(registry);
  return registry;
}

// The struct lists exactly the message's fields, each for a member of its own, and holds the only
// defaults.
template <typename Options>
void ExpectSameFields(const google::protobuf::Descriptor& message) {
  std::set<std::string> listed;
  std::set<const void*> members;
  Options().ForEachField([&]<typename T>(const char* name, const T& member) {
    listed.insert(name);
    EXPECT_TRUE(members.insert(&member).second) << name;
    const auto* const field = message.FindFieldByName(name);
    ASSERT_NE(field, nullptr) << message.name() << " in config.proto lacks " << name;
    EXPECT_EQ(field->cpp_type(), options_internal::TypeOf<T>()) << name;
    EXPECT_EQ(field->is_repeated(), options_internal::kIsList<T>) << name;
    EXPECT_FALSE(field->has_default_value()) << name << " has its default in the struct";
    if constexpr (std::is_class_v<options_internal::Element<T>>) {
      ExpectSameFields<options_internal::Element<T>>(*field->message_type());
    }
  });
  for (int i = 0; i < message.field_count(); ++i) {
    EXPECT_TRUE(listed.contains(std::string(message.field(i)->name())))
        << "ForEachField lacks " << message.field(i)->full_name();
  }
}

TEST(BuiltInsTest, EachModelsMessageAndStructHaveTheSameFields) {
  ExpectSameFields<LlamaOptions>(*config::Llama::descriptor());
  ExpectSameFields<EvoformerOptions>(*config::Evoformer::descriptor());
  ExpectSameFields<AlphaFoldOptions>(*config::AlphaFold::descriptor());
}

TEST(BuiltInsTest, TheStructGetsWhatIsSetAndKeepsItsOtherDefaults) {
  MergedConfig merged;
  ASSERT_TRUE(merged
                  .MergeText("model { llama { kv_heads: 2 dropout: 0.5 mlp_bias: true "
                             "rope_scaling { kind: LLAMA3 } moe { experts: 4 } } }",
                             "--set")
                  .ok());
  const auto llama = OptionsFrom<LlamaOptions>(merged.config().model().llama());
  EXPECT_EQ(llama.kv_heads, 2);
  EXPECT_EQ(llama.head_dim, std::nullopt);
  EXPECT_EQ(llama.dim, LlamaOptions().dim);
  EXPECT_EQ(llama.dropout, 0.5);
  EXPECT_TRUE(llama.mlp_bias);
  EXPECT_EQ(llama.rope_scaling.kind, RopeScaling::Kind::kLlama3);
  EXPECT_EQ(llama.moe, MoeOptions{.experts = 4});
}

TEST(BuiltInsTest, AConfigWithItsDefaultsReadsBackTheSame) {
  const auto resolved = [](const std::string& text) {
    MergedConfig merged;
    EXPECT_TRUE(merged.MergeText(text, "--set").ok());
    return ToText(BuiltIns().WithDefaults(merged.config()));
  };
  const std::string text = resolved("optimizer { learning_rate: 0.123456789012 }");
  EXPECT_THAT(text, AllOf(HasSubstr("dim: 128"), HasSubstr("kind: NONE"), HasSubstr("top_k: 2"),
                          HasSubstr("backend: AUTO"), HasSubstr("0.123456789012")));
  EXPECT_EQ(resolved(text), text);
}

class LlamaImportTest : public InTempFolder {};

TEST_F(LlamaImportTest, AStoredOutputLayerIsDroppedOnlyIfItIsTiedAndEqual) {
  const auto left = [](bool tied, int seed) {
    std::ofstream("a.safetensors")
        << SafetensorsHeader({{"lm_head.weight", at::kDouble, {3, 2}},
                              {"model.embed_tokens.weight", at::kDouble, {3, 2}},
                              {"model.rotary_emb.inv_freq", at::kDouble, {1}}})
        << BytesOf(Distinct({3, 2}, seed)) << BytesOf(Distinct({3, 2}, 1)) << BytesOf(Values({1}));
    ImportedWeights weights{OpenSafetensors("a.safetensors").value()};
    config::Model model;
    model.mutable_llama()->set_tie_embeddings(tied);
    EXPECT_TRUE(BuiltIns().ImportWeights(model, weights).ok());
    return weights.stored.tensors;
  };
  const auto embedding = Key("model.embed_tokens.weight");
  EXPECT_THAT(left(true, 1), ElementsAre(embedding));
  EXPECT_THAT(left(true, 2), ElementsAre(Key("lm_head.weight"), embedding));
  EXPECT_THAT(left(false, 1), ElementsAre(Key("lm_head.weight"), embedding));
}

}  // namespace
}  // namespace tessera
