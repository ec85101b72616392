#pragma once

#include <charconv>
#include <cstdint>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

inline constexpr const char* kUsage = R"(Train a character-level QRNN language model.

usage: char_lm --data FILE [options]
       torchrun --nproc-per-node N --no-python char_lm --data FILE [options]

  --checkpoint FILE   resumed if it exists (checkpoints/char_qrnn.pt)
  --device DEVICE     cpu or cuda (cuda if there is a GPU)
  --epochs N          in all, those of a checkpoint included (20)
  --size N            of embeddings and layers (384)
  --layers N          (3)
  --batch-size N      per process (32)
  --steps N           of truncated backpropagation (128)
  --generate N        characters to generate at the end (600)
  --seed N            (1)
)";

struct Options {
  std::string data;
  std::string checkpoint = "checkpoints/char_qrnn.pt";
  std::string device;
  std::int64_t epochs = 20;
  std::int64_t size = 384;
  std::int64_t layers = 3;
  std::int64_t batch_size = 32;
  std::int64_t steps = 128;
  std::int64_t generate = 600;
  std::int64_t seed = 1;
};

inline std::int64_t parse_positive(const std::string& flag, const std::string& text) {
  std::int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || *end != '\0' || value < 1) {
    throw std::runtime_error(flag + " must be an integer of at least 1, got '" + text + "'");
  }
  return value;
}

inline Options parse_options(const std::vector<std::string>& arguments) {
  Options options;
  const std::map<std::string, std::string*> texts{{"--data", &options.data},
                                                  {"--checkpoint", &options.checkpoint},
                                                  {"--device", &options.device}};
  const std::map<std::string, std::int64_t*> numbers{
      {"--epochs", &options.epochs}, {"--size", &options.size},
      {"--layers", &options.layers}, {"--batch-size", &options.batch_size},
      {"--steps", &options.steps},   {"--generate", &options.generate},
      {"--seed", &options.seed}};
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const std::size_t equals = arguments[index].find('=');
    const std::string flag = arguments[index].substr(0, equals);
    if (!texts.contains(flag) && !numbers.contains(flag)) {
      throw std::runtime_error("unknown option " + flag + "; see --help");
    }
    if (equals == std::string::npos && ++index == arguments.size()) {
      throw std::runtime_error(flag + " needs a value");
    }
    const std::string value = arguments[index].substr(equals == std::string::npos ? 0 : equals + 1);
    if (texts.contains(flag)) {
      *texts.at(flag) = value;
    } else {
      *numbers.at(flag) = parse_positive(flag, value);
    }
  }
  if (options.data.empty()) {
    throw std::runtime_error("--data FILE is required; see --help");
  }
  return options;
}
