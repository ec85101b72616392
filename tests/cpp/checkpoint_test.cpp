#include <caffe2/serialize/inline_container.h>
#include <torch/nn/modules/rnn.h>
#include <torch/serialize.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "io/reader.h"
#include "support.h"

namespace torchqrnn::testing {
namespace {

namespace fs = std::filesystem;

class Checkpoint : public ::testing::Test {
 protected:
  void SetUp() override {
    fs::create_directory(folder);
    save_state_dict(*saved, path);
    std::ifstream file(path, std::ios::binary);
    bytes.assign(std::istreambuf_iterator<char>(file), {});
  }

  void TearDown() override { fs::remove_all(folder); }

  /// Loads the file. If it is refused, the error must name it and the module must be unchanged.
  bool try_loading(QRNN& module) const {
    const at::Tensor before = module->parameters()[0].clone();
    try {
      load_state_dict(*module, path);
      return true;
    } catch (const c10::Error& error) {
      EXPECT_NE(error.msg().find("weights.pt"), std::string::npos) << error.msg();
      EXPECT_TRUE(module->parameters()[0].equal(before));
      return false;
    }
  }

  void overwrite(const std::string& content) const {
    std::ofstream(path, std::ios::binary) << content;
  }

  void overwrite_pickle(const std::string& pickle) const {
    detail::TensorArchive archive(bytes);
    caffe2::serialize::PyTorchStreamWriter writer(path.string());
    writer.writeRecord("data.pkl", pickle.data(), pickle.size());
    for (const char* name : {"data/0", "data/1", "data/2", "data/3"}) {
      const std::string_view record = archive.record(name);
      writer.writeRecord(name, record.data(), record.size());
    }
    writer.writeEndOfFile();
  }

  fs::path folder = fs::temp_directory_path() / c10::str("torchqrnn_test_", getpid());
  fs::path path = folder / "weights.pt";
  QRNNOptions options = QRNNOptions(2, 3).num_layers(2);
  QRNN saved{options};
  QRNN target{options};
  std::string bytes;
};

TEST_F(Checkpoint, RoundTripsIntoAnotherDtype) {
  target->to(torch::kDouble);
  ASSERT_TRUE(try_loading(target));
  expect_close(target->parameters(), saved->parameters(), 0);
}

TEST_F(Checkpoint, MismatchesAreNamedAndChangeNothing) {
  for (const auto& [other, message] :
       {std::pair(QRNNOptions(2, 3).num_layers(3), "missing key 'layers.2.linear.weight'"),
        {QRNNOptions(2, 3), "unexpected key 'layers.1.linear.weight'"},
        {QRNNOptions(options).window({1, 2}), "must have shape [9, 6], got [9, 3]"}}) {
    QRNN module(other);
    EXPECT_FALSE(try_loading(module));
    expect_refused([&] { load_state_dict(*module, path); }, message);
  }
  save_state_dict(*torch::nn::LSTM(2, 3), path);
  expect_refused([&] { load_state_dict(*DropInLSTM(2, 3), path); }, "must be retrained");
  expect_refused([&] { load_state_dict(*DropInLSTM(DropInLSTMOptions(2, 3).stages(2)), path); },
                 "must be retrained");
}

TEST_F(Checkpoint, LibTorchsOwnArchivesMustFitToo) {
  DropInLSTM one(2, 3);
  DropInLSTM two(DropInLSTMOptions(2, 3).stages(2));
  const at::Tensor before = two->parameters()[0].clone();
  torch::save(torch::nn::LSTM(2, 3), path.string());
  expect_refused([&] { torch::load(one, path.string()); }, "must be retrained");
  expect_refused([&] { torch::load(two, path.string()); }, "must be retrained");
  EXPECT_TRUE(two->parameters()[0].equal(before));
  torch::save(two, path.string());
  expect_refused([&] { torch::load(one, path.string()); }, "with two stages");
  torch::save(QRNN(QRNNOptions(options).window(2)), path.string());
  expect_refused([&] { torch::load(target, path.string()); }, "must have shape [9, 2], got [9, 4]");

  torch::serialize::OutputArchive archive;
  saved->save(archive);
  archive.write("epoch", torch::ones({}));
  archive.save_to(path.string());
  torch::load(target, path.string());
  expect_close(target->parameters(), saved->parameters(), 0);
}

TEST_F(Checkpoint, AFailedSaveLeavesNothingBehind) {
  expect_refused([&] { save_state_dict(*saved, folder / "absent" / "a.pt"); }, "cannot write");
  expect_refused([&] { load_state_dict(*saved, folder / "absent.pt"); }, "cannot read");
  fs::create_directory(folder / "taken");
  expect_refused([&] { save_state_dict(*saved, folder / "taken"); }, "cannot write");
  EXPECT_EQ(std::distance(fs::directory_iterator(folder), {}), 2);
}

TEST_F(Checkpoint, ASaveKeepsTheFilesModeAndItsLinks) {
  const auto save = [](const fs::path& target, int value) {
    save_tensors({{"value", torch::tensor(value)}}, target);
  };
  const auto stored = [](const fs::path& target) {
    return load_tensors(target)["value"].item<int>();
  };
  const fs::perms mode = fs::perms::owner_read | fs::perms::owner_write | fs::perms::group_read;
  fs::permissions(path, mode);
  fs::create_symlink(path.filename(), folder / "link.pt");
  save(folder / "link.pt", 1);
  EXPECT_TRUE(fs::is_symlink(folder / "link.pt"));
  EXPECT_EQ(stored(path), 1);
  EXPECT_EQ(fs::status(path).permissions(), mode);

  fs::create_hard_link(path, folder / "hard.pt");
  save(path, 2);
  EXPECT_EQ(stored(folder / "hard.pt"), 2);

  fs::create_symlink("later.pt", folder / "dangling.pt");
  save(folder / "dangling.pt", 3);
  EXPECT_EQ(stored(folder / "later.pt"), 3);
}

TEST_F(Checkpoint, EveryTruncationIsRefused) {
  for (std::size_t size = 0; size < bytes.size(); size += 3) {
    overwrite(bytes.substr(0, size));
    EXPECT_FALSE(try_loading(target)) << size;
  }
}

TEST_F(Checkpoint, AMutatedFileIsRefusedOrLoadsTheSameValues) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string mutated = bytes;
    mutated[random() % mutated.size()] = static_cast<char>(random());
    overwrite(mutated);
    if (try_loading(target)) {
      expect_close(target->parameters(), saved->parameters(), 0);
    } else {
      ++refused;
    }
  }
  EXPECT_GT(refused, 500);
}

// With valid checksums, so that the damage gets as far as the pickle machine.
TEST_F(Checkpoint, AMutatedPickleDoesNoHarm) {
  const std::string whole(detail::TensorArchive(bytes).record("data.pkl"));
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): tests repeat
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string pickle = whole;
    for (int change = 0; change <= trial % 3; ++change) {
      pickle[random() % pickle.size()] =
          trial % 2 == 0 ? static_cast<char>(random()) : pickle[random() % pickle.size()];
    }
    overwrite_pickle(pickle);
    refused += static_cast<int>(!try_loading(target));
  }
  EXPECT_GT(refused, 2000);
  EXPECT_LT(refused, 3000);
}

TEST_F(Checkpoint, DeepCircularAndEndlessPicklesDoNoHarm) {
  using namespace std::string_literals;
  const std::string whole(detail::TensorArchive(bytes).record("data.pkl"));
  // {"a": <these>, "b": the state dict}, whose numbers for objects must still start at 0.
  const auto beside = [&](const std::string& other) {
    overwrite_pickle("}(\x8c\001b" + whole.substr(0, whole.size() - 1) + "\x8c\001a" + other +
                     "u.");
  };
  const auto load = [&](const char* key) {
    load_state_dict(*target, path, LoadOptions().key(key));
  };
  beside("N" + std::string(200'000, '\x85'));
  load("b");
  expect_close(target->parameters(), saved->parameters(), 0);

  beside("}q\0\x8c\001ah\0s"s);
  expect_refused([&] { load("a.a.a.a"); }, "'a' is not a tensor");
  beside(std::string(detail::Pickle::kMostInstructions, '('));
  expect_refused([&] { load("b"); }, "more than 16777216 instructions");
  beside("\x8d\xff\xff\xff\xff\xff\xff\xff\x7f");
  expect_refused([&] { load("b"); }, "ends early");
  beside("Nr\xff\xff\xff\x7f");
  expect_refused([&] { load("b"); }, "out of order");
}

TEST_F(Checkpoint, APrefixAndAPartialLoad) {
  StateDict model{{"head.weight", torch::ones(2)}, {"encoder.extra", torch::ones(1)}};
  for (const auto& entry : saved->layers[0]->named_parameters()) {
    model.insert("encoder.layers.0." + entry.key(), *entry);
  }
  save_tensors(model, path);
  const auto own = LoadOptions().prefix("encoder.");
  const auto partial = LoadOptions(own).strict(false);
  expect_refused([&] { load_state_dict(*target, path, own); }, "unexpected key 'extra'");
  expect_refused([&] { load_state_dict(*target, path, LoadOptions(partial).prefix("decoder.")); },
                 "no name starts with the prefix 'decoder.': it has 'head.weight'");
  expect_refused([&] { load_state_dict(*QRNN(2, 4), path, partial); }, "must have shape [12, 2]");

  const at::Tensor untouched = target->parameters()[2].clone();
  const IncompatibleKeys keys = load_state_dict(*target, path, partial);
  using Names = std::vector<std::string>;
  EXPECT_EQ(keys.missing_keys, (Names{"layers.1.linear.weight", "layers.1.linear.bias"}));
  EXPECT_EQ(keys.unexpected_keys, Names{"extra"});
  expect_close(target->layers[0]->parameters(), saved->layers[0]->parameters(), 0);
  EXPECT_TRUE(target->parameters()[2].equal(untouched));
}

TEST_F(Checkpoint, ADtypeThatPythonCouldNotReadIsRefused) {
  for (const auto dtype : {at::kUInt16, at::kUInt64, at::kFloat8_e4m3fn, at::kComplexHalf}) {
    expect_refused([&] { save_tensors({{"a", at::empty({2}, dtype)}}, path); }, "no storage class");
  }
  EXPECT_TRUE(try_loading(target));
}

}  // namespace
}  // namespace torchqrnn::testing

// Torch's zip reader leaks its directory when its constructor refuses a file.
// NOLINTNEXTLINE(bugprone-reserved-identifier)
extern "C" const char* __lsan_default_suppressions() {
  return "leak:mz_zip_reader";
}
