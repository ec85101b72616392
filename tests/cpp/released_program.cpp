// A user's program that calls each released C++ signature. Only ever add to it: an edit that it
// needs in order to compile is a break. tests/releases/README.md says how it is run.
#include <torch/serialize.h>
#include <torchqrnn/torchqrnn.h>

#include <iostream>

#include "results.h"

namespace {

using namespace torchqrnn;  // NOLINT(google-build-using-namespace)

class Recorder {
 public:
  Recorder(std::filesystem::path archives, bool recording)
      : archives_(std::move(archives)), recording_(recording) {}

  /// Notes the weights that seed 0 gives, then the results of the archived module.
  template <typename Build, typename Call>
  void run(const std::string& name, const Build& build, const Call& call) {
    const std::string archive = archives_ / (name + ".pt");
    torch::manual_seed(0);
    auto module = build();
    note(name + ".seeded.", module->parameters());
    if (recording_) {
      torch::save(module, archive);
    } else if (std::filesystem::exists(archive)) {
      module = build();
      torch::load(module, archive);
    }
    module->eval();
    note(name + ".", call(module));
  }

  /// The same for the file of `save_state_dict`, which Python reads too.
  template <typename Build, typename Call>
  void run_with_state_dict(const std::string& name, const Build& build, const Call& call) {
    run(name, build, call);
    const std::filesystem::path file = archives_ / (name + "_state_dict.pt");
    auto module = build();
    if (recording_) {
      save_state_dict(*module, file);
    } else if (std::filesystem::exists(file)) {
      module = build();
      load_state_dict(*module, file);
    }
    module->eval();
    note(name + ".from_state_dict.", call(module));
  }

  StateDict results;

 private:
  template <typename Value>
  void note(const std::string& prefix, const Value& value) {
    int index = 0;
    for (const at::Tensor& tensor : testing::all_tensors(value)) {
      results.insert(prefix + std::to_string(index++), tensor);
    }
  }

  std::filesystem::path archives_;
  bool recording_;
};

at::Tensor wave(at::IntArrayRef shape) {
  return torch::arange(c10::multiply_integers(shape), torch::kDouble)
      .square()
      .sin()
      .to(torch::kFloat)
      .view(shape);
}

void run_modules(Recorder& recorder) {
  const at::Tensor x = wave({5, 3, 4});
  const at::Tensor c = wave({2, 3, 4});
  const at::Tensor lengths = torch::tensor({2, 5, 1});
  const PackedSequence packed =
      torch::nn::utils::rnn::pack_padded_sequence(x, lengths, false, false);
  const auto two_cpus = parallel::DataParallelOptions()
                            .devices({torch::kCPU, torch::kCPU})
                            .output_device(at::Device(torch::kCPU))
                            .batch_first(false);

  recorder.run(
      "forget_mult",
      [] { return ForgetMult(ForgetMultOptions().reverse(true).batch_first(false)); },
      [&](ForgetMult& m) {
        return std::tuple(m(x.sigmoid(), x), m(x.sigmoid(), x, c[0]),
                          forget_mult(x.sigmoid(), x, std::nullopt, true, true));
      });
  recorder.run(
      "layer",
      [] {
        return QRNNLayer(QRNNLayerOptions(4)
                             .save_prev_x(true)
                             .zoneout(0.25)
                             .window(2)
                             .output_gate(true)
                             .input_gate(true)
                             .bias(false)
                             .batch_first(false)
                             .reverse(true));
      },
      [&](QRNNLayer& m) {
        const auto first = m(x);
        const auto second = m(x, c[0], lengths);
        const at::Tensor history = m->saves_history() ? m->prev_x : m->linear->weight;
        m->reset_state();
        return std::tuple(first, second, history, m->stream(x, std::get<1>(m->stream(x)), lengths));
      });
  recorder.run(
      "qrnn",
      [] {
        return QRNN(QRNNOptions(4, 4).num_layers(1).bias(true).dropout(0.5).bidirectional(true));
      },
      [&](QRNN& m) {
        return std::tuple(m(x), m(x, c, lengths), m->forward_with_packed_input(packed, c),
                          m->reverse_layers->parameters(),
                          parallel::data_parallel(m, two_cpus, x, c, lengths));
      });
  recorder.run(
      "stream", [] { return QRNN(QRNNOptions(4, 4).num_layers(2).dense(true).window({2, 1})); },
      [&](QRNN& m) {
        const QRNNState state = std::get<1>(m->stream(x)).detach();
        m->reset_state();
        return std::tuple(m->stream(x, state, lengths), m->layers->parameters(),
                          parallel::data_parallel(m, two_cpus, x, state));
      });
  recorder.run(
      "custom", [] { return QRNN(QRNNOptions(4, 4).layers({QRNNLayer(4, 4), QRNNLayer(4, 4)})); },
      [&](QRNN& m) { return m(x, c); });
  recorder.run(
      "lstm",
      [] { return DropInLSTM(torch::nn::LSTMOptions(4, 4).bidirectional(true).proj_size(2)); },
      [&](DropInLSTM& m) {
        m->flatten_parameters();
        return std::tuple(m(x), m(x, std::tuple(c.slice(2, 2), c)), m->all_weights(),
                          m->forward_with_packed_input(packed));
      });
  recorder.run(
      "lstm_history",
      [] {
        return DropInLSTM(
            DropInLSTMOptions(4, 4).num_layers(2).window(2).zoneout(0.25).forget_bias(1));
      },
      [&](DropInLSTM& m) {
        return m->forward_with_history(x, std::get<1>(m->forward_with_history(x)));
      });
  recorder.run(
      "decoder",
      [] {
        return QRNNDecoder(
            QRNNDecoderOptions(4, 3, 4).num_layers(2).window(3).dropout(0.5).zoneout(0.25));
      },
      [&](QRNNDecoder& m) { return m(x, x, c, std::get<1>(m(x, x, c)), lengths); });
}

void run_modules_of_the_second_release(Recorder& recorder) {
  const at::Tensor x = wave({5, 3, 4});
  const at::Tensor c = wave({2, 3, 4});
  const at::Tensor lengths = torch::tensor({2, 5, 1});
  const at::Tensor resets = wave({5, 3}) > 0.5;
  const std::vector<at::Device> two_cpus(2, torch::kCPU);

  recorder.run(
      "two_stages",
      [] { return DropInLSTM(DropInLSTMOptions(4, 4).num_layers(2).stages(2).window(2)); },
      [&](DropInLSTM& m) {
        const auto state = std::get<1>(m->forward_with_history(x, std::nullopt, lengths, resets));
        return std::tuple(m(x, std::nullopt, lengths, resets), m->forward_with_history(x, state),
                          parallel::Pipeline(m, two_cpus, 2)(x, state));
      });
  recorder.run(
      "resets", [] { return QRNN(QRNNOptions(4, 4).num_layers(2).window(3)); },
      [&](QRNN& m) {
        QRNNLayerImpl& layer = m->layers->at<QRNNLayerImpl>(0);
        return std::tuple(m(x, c, lengths, resets), m->stream(x, {}, lengths, resets),
                          layer.forward(x, c[0], lengths, resets),
                          layer.stream(x, {}, lengths, resets),
                          parallel::Pipeline(m.ptr(), two_cpus).forward(x, c));
      });
}

void run_modules_of_the_third_release(Recorder& recorder) {
  const at::Tensor x = wave({5, 3, 4});
  const at::Tensor c = wave({2, 3, 4});
  const at::Tensor lengths = torch::tensor({2, 5, 1});
  const at::Tensor resets = wave({5, 3}) > 0.5;
  const PackedSequence packed =
      torch::nn::utils::rnn::pack_padded_sequence(x, lengths, false, false);
  const auto two_cpus = parallel::DataParallelOptions().devices({torch::kCPU, torch::kCPU});

  recorder.run_with_state_dict(
      "quasi_lstm",
      [] { return QuasiLSTM(torch::nn::LSTMOptions(4, 4).bidirectional(true).proj_size(2)); },
      [&](QuasiLSTM& m) {
        return std::tuple(m(x, std::tuple(c.slice(2, 2), c), lengths, resets),
                          m->forward_with_packed_input(packed),
                          parallel::data_parallel(m, two_cpus, x));
      });
  recorder.run_with_state_dict(
      "quasi_lstm_history",
      [] { return QuasiLSTM(QuasiLSTMOptions(4, 4).num_layers(2).window(2).zoneout(0.25)); },
      [&](QuasiLSTM& m) {
        return m->forward_with_history(x, std::get<1>(m->forward_with_history(x)));
      });
  recorder.run_with_state_dict(
      "quasi_gru", [] { return QuasiGRU(torch::nn::GRUOptions(4, 4).num_layers(2)); },
      [&](QuasiGRU& m) {
        return std::tuple(m(x, c, lengths, resets), m->forward_with_packed_input(packed, c),
                          m->forward_with_history(x));
      });
  recorder.run_with_state_dict(
      "drop_in", [] { return DropInLSTM(DropInLSTMOptions(4, 4).stages(2)); },
      [&](DropInLSTM& m) { return m(x); });
}

/// These need other processes, or leave nothing to compare. They only have to compile and link.
void use_the_rest(const std::filesystem::path& path) {
  QRNN qrnn(4, 4);
  qrnn->reset_parameters();
  save_state_dict(*qrnn, path);
  load_state_dict(*qrnn, path);
  load_state_dict(*qrnn->clone(), state_dict(*qrnn));
  std::cout << build_info().version << load_tensors(path).size() << parallel::local_rank();
  const IncompatibleKeys keys = load_state_dict(*qrnn, path, LoadOptions().strict(false));
  std::cout << keys.missing_keys.size() << keys.unexpected_keys.size()
            << load_tensors(path, LoadOptions().key("").prefix("")).size();
  if (parallel::is_launched_distributed()) {
    const parallel::ProcessGroup group = parallel::init_process_group(
        parallel::ProcessGroupOptions(at::kCPU).backend("gloo").timeout(std::chrono::seconds(5)));
    parallel::DistributedDataParallel ddp(
        qrnn, group, parallel::DistributedOptions().bucket_bytes(1).broadcast_buffers(false));
    const auto accumulate = ddp.no_sync();
    ddp(wave({1, 1, 4}));
    ddp.run([](auto& module) { return module.stream(wave({1, 1, 4})); });
    parallel::DistributedDataParallel uneven(
        qrnn, parallel::init_process_group(parallel::ProcessGroupOptions().ranks({0})),
        parallel::DistributedOptions().find_unused_parameters(true));
    uneven.join(
        [] {},
        parallel::JoinOptions().divide_by_initial_world_size(false).throw_on_early_termination(
            true));
    parallel::SequenceParallel(qrnn, group)(wave({1, 1, 4}));
  }
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  const bool recording = arguments.at(0) == "--record";
  const std::filesystem::path results =
      recording ? arguments.at(1) + "/results.pt" : arguments.at(2);
  use_the_rest(results);
  Recorder recorder(arguments.at(1), recording);
  run_modules(recorder);
  run_modules_of_the_second_release(recorder);
  run_modules_of_the_third_release(recorder);
  save_tensors(recorder.results, results);
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
