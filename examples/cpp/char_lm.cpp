// A character-level language model, alone or under torchrun.
#include <torch/cuda.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/utils/clip_grad.h>
#include <torchqrnn/torchqrnn.h>
#include <unistd.h>

#include <chrono>
#include <cmath>
#include <iomanip>
#include <iostream>
#include <set>

#include "char_lm_checkpoint.h"
#include "char_lm_options.h"
#include "text.h"

namespace {

using torchqrnn::QRNNState;
namespace parallel = torchqrnn::parallel;

constexpr double kDropout = 0.2;

struct CharModel : torch::nn::Module {
  CharModel(std::int64_t characters, const Options& options)
      : embedding(register_module("embedding", torch::nn::Embedding(characters, options.size))),
        qrnn(register_module("qrnn",
                             torchqrnn::QRNN(torchqrnn::QRNNOptions(options.size, options.size)
                                                 .num_layers(options.layers)
                                                 .window(3)
                                                 .dropout(kDropout)))),
        output(register_module("output", torch::nn::Linear(options.size, characters))) {}

  std::tuple<at::Tensor, QRNNState> forward(const at::Tensor& tokens, const QRNNState& state) {
    const auto [features, next] = qrnn->stream(embedding(tokens), state);
    return {output(torch::dropout(features, kDropout, is_training())), next.detach()};
  }

  torch::nn::Embedding embedding;
  torchqrnn::QRNN qrnn;
  torch::nn::Linear output;
};

struct Corpus {
  at::Tensor alphabet;  ///< Code points, sorted.
  at::Tensor streams;   ///< (T, B): this rank's share of the training text.
  at::Tensor held_out;  ///< (T, 1): the last twentieth.

  Corpus(const Options& options, int rank, int ranks, at::Device device) {
    const std::u32string text = read_text(options.data);
    const std::set<char32_t> distinct(text.begin(), text.end());
    alphabet = torch::tensor(std::vector<std::int64_t>(distinct.begin(), distinct.end()));
    const at::Tensor tokens =
        torch::searchsorted(alphabet,
                            torch::tensor(std::vector<std::int64_t>(text.begin(), text.end())))
            .to(device);
    const std::int64_t cut = std::ssize(text) - 2 - std::ssize(text) / 20;
    const std::int64_t length = cut / options.batch_size / ranks;
    TORCH_CHECK(length >= 2, options.data, " is too short for a batch of ", options.batch_size);
    streams = tokens.slice(0, 0, length * options.batch_size * ranks)
                  .view({ranks, options.batch_size, length})[rank]
                  .t()
                  .contiguous();
    held_out = tokens.slice(0, cut).unsqueeze(1);
  }
};

/// Runs over the streams with the state carried, and returns the mean loss.
template <typename Model, typename AfterPiece>
double sweep(Model& model, const at::Tensor& streams, std::int64_t steps,
             const AfterPiece& after_piece) {
  QRNNState state;
  at::Tensor total = torch::zeros({}, streams.options().dtype(torch::kDouble));
  const std::int64_t length = streams.size(0) - 1;
  for (std::int64_t start = 0; start < length; start += steps) {
    const std::int64_t count = std::min(steps, length - start);
    at::Tensor logits;
    std::tie(logits, state) = model.forward(streams.narrow(0, start, count), state);
    const at::Tensor loss =
        at::cross_entropy_loss(logits.flatten(0, 1), streams.narrow(0, start + 1, count).flatten());
    after_piece(loss, 100 * (start + count) / length);
    total += loss.detach() * count;
  }
  return total.item<double>() / static_cast<double>(length);
}

double held_out_loss(CharModel& model, const Corpus& corpus) {
  const torch::NoGradGuard no_grad;
  model.eval();
  return sweep(model, corpus.held_out, 4096, [](const at::Tensor&, std::int64_t) {});
}

std::string generate(CharModel& model, const Corpus& corpus, std::int64_t count) {
  constexpr double kTemperature = 0.7;
  const torch::NoGradGuard no_grad;
  model.eval();
  // Every text ends with a newline, so this starts a line.
  at::Tensor token = corpus.held_out.slice(0, -1);
  QRNNState state;
  std::u32string text;
  while (std::ssize(text) < count) {
    at::Tensor logits;
    std::tie(logits, state) = model.forward(token, state);
    token = (logits[0] / kTemperature).softmax(1).multinomial(1);
    text += static_cast<char32_t>(corpus.alphabet[token.item<std::int64_t>()].item<std::int64_t>());
  }
  return to_utf8(text);
}

/// Only rank 0 needs the file. Returns the epochs done.
std::int64_t resume(TrainingState& state, const std::string& path,
                    const parallel::ProcessGroup& group, at::Device device) {
  if ((!group || group->getRank() == 0) && std::filesystem::exists(path)) {
    state.load(path);
    std::cout << "resumed " << path << " after epoch " << state.resume() << "\n";
  }
  if (group) {
    for (const auto& entry : state.tensors) {
      std::vector<at::Tensor> message{entry->to(device)};
      group->broadcast(message)->wait();
      entry->copy_(message[0]);
    }
  }
  return state.resume();
}

void train(const Options& options, at::Device device, const parallel::ProcessGroup& group) {
  const int rank = group ? group->getRank() : 0;
  const int ranks = group ? group->getSize() : 1;
  const Corpus corpus(options, rank, ranks, device);
  torch::manual_seed(options.seed);
  const auto model = std::make_shared<CharModel>(corpus.alphabet.numel(), options);
  model->to(device);
  torch::optim::Adam optimizer(model->parameters());
  TrainingState state(*model, optimizer, corpus.alphabet);
  const std::int64_t done = resume(state, options.checkpoint, group, device);
  double held_out = std::numeric_limits<double>::infinity();
  if (rank == 0 && done < options.epochs) {
    prepare_to_save(options.checkpoint);
    held_out = done > 0 ? held_out_loss(*model, corpus) : held_out;
  }
  std::optional<parallel::DistributedDataParallel<CharModel>> wrapped;
  if (group) {
    wrapped.emplace(model, group);
  }

  const bool show_progress = rank == 0 && isatty(STDERR_FILENO) != 0;
  for (std::int64_t epoch = done + 1; epoch <= options.epochs; ++epoch) {
    // Seeding each epoch makes a resumed run equal an unbroken one.
    torch::manual_seed(c10::get_hash(options.seed, epoch, rank));
    optimizer.param_groups()[0].options().set_lr(2e-3 * std::pow(0.9, epoch - 1));
    const auto update = [&](const at::Tensor& loss, std::int64_t percent) {
      optimizer.zero_grad();
      loss.backward();
      torch::nn::utils::clip_grad_norm_(model->parameters(), 1);
      optimizer.step();
      if (show_progress) {
        std::cerr << "epoch " << std::setw(3) << epoch << "  " << percent << "%\r";
      }
    };
    model->train();
    const auto started = std::chrono::steady_clock::now();
    const double loss = wrapped ? sweep(*wrapped, corpus.streams, options.steps, update)
                                : sweep(*model, corpus.streams, options.steps, update);
    const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - started;
    if (rank == 0) {
      const double before = std::exchange(held_out, held_out_loss(*model, corpus));
      std::cout << std::fixed << std::setprecision(4) << "epoch " << std::setw(3) << epoch
                << "  train loss " << loss << "  held-out loss " << held_out << "  "
                << std::setprecision(0)
                << static_cast<double>(corpus.streams.numel() * ranks) / elapsed.count()
                << " characters/s\n"
                << std::flush;
      // With clipped gradients a ruined model's loss stays finite, but it leaps past guessing's.
      TORCH_CHECK(held_out < 2 * std::max(before, std::log(corpus.alphabet.numel() + 1)),
                  "training diverged in epoch ", epoch, ", so nothing more is saved");
      state.save(options.checkpoint, epoch);
    }
  }
  if (rank == 0) {
    torch::manual_seed(options.seed);
    std::cout << "\n" << generate(*model, corpus, options.generate) << "\n";
  }
}

void run(const Options& options) {
  const bool has_gpu = !torchqrnn::build_info().cuda.empty() && torch::cuda::is_available();
  const char* const default_device = has_gpu ? "cuda" : "cpu";
  at::Device device(options.device.empty() ? default_device : options.device);
  parallel::ProcessGroup group;
  if (parallel::is_launched_distributed()) {
    device = device.is_cuda()
                 ? at::Device(at::kCUDA, static_cast<at::DeviceIndex>(parallel::local_rank()))
                 : device;
    group = parallel::init_process_group(device);
  }
  at::globalContext().setAllowTF32CuBLAS(true);
  train(options, device, group);
  if (group) {
    group->shutdown();
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (std::ranges::count(arguments, "--help") + std::ranges::count(arguments, "-h") > 0) {
    std::cout << kUsage;
  } else {
    run(parse_options(arguments));
  }
  return 0;
} catch (const std::exception& error) {
  // Torch's errors go on with a stack trace.
  const std::string_view message = error.what();
  std::cerr << "error: " << message.substr(0, message.find('\n')) << "\n";
  return 1;
}
