// The C++ half of test_cpp_parity.py, which has the same table of cases.
#include <torch/utils.h>
#include <torchqrnn/torchqrnn.h>

#include <iostream>

#include "results.h"

namespace {

using namespace torchqrnn;  // NOLINT(google-build-using-namespace)

void run_cases(const std::filesystem::path& folder, at::Device device, bool training) {
  const StateDict given = load_tensors(folder / "inputs.pt");
  const at::Tensor x = given["x"].to(device).requires_grad_();
  const at::Tensor h = given["h"].to(device).requires_grad_();
  const at::Tensor c = given["c"].to(device).requires_grad_();
  const at::Tensor& lengths = given["lengths"];
  const at::Tensor& resets = given["resets"];
  const auto packed = torch::nn::utils::rnn::pack_padded_sequence(x, lengths, false, false);

  const auto run = [&](const std::string& name, auto module, const auto& call) {
    module->to(device, torch::kDouble);
    module->train(training);
    load_state_dict(*module, folder / (name + ".pt"));
    torch::manual_seed(7);
    const auto results = call(module);
    const auto grads = testing::gradients(
        results, testing::all_tensors(std::tuple(x, h, c, module->parameters())));
    StateDict numbered;
    for (const at::Tensor& tensor : testing::all_tensors(std::tuple(results, grads))) {
      numbered.insert(std::to_string(numbered.size()), tensor);
    }
    save_tensors(numbered, folder / (name + ".results.pt"));
    save_state_dict(*module, folder / (name + ".saved.pt"));
  };
  run("forget_mult", ForgetMult(), [&](ForgetMult& m) { return m(x.sigmoid(), x, c[0]); });
  run("layer",
      QRNNLayer(QRNNLayerOptions(4, 4).window(3).zoneout(0.25).input_gate(true).reverse(true).bias(
          false)),
      [&](QRNNLayer& m) { return m(x, c[0], lengths); });
  run("saved_history",
      QRNN(
          QRNNOptions(4, 4).num_layers(2).batch_first(true).window(2).save_prev_x(true).output_gate(
              false)),
      [&](QRNN& m) { return m(x, std::get<1>(m(x))); });
  run("bidirectional",
      QRNN(QRNNOptions(4, 4).num_layers(2).bidirectional(true).dense(true).window({3, 1})),
      [&](QRNN& m) {
        return std::tuple(m(x, c, lengths), m->forward_with_packed_input(packed, c));
      });
  run("stream", QRNN(QRNNOptions(4, 4).num_layers(4).window({2, 1, 1, 2})),
      [&](QRNN& m) { return m->stream(x, {c, h}, lengths); });
  run("lstm", DropInLSTM(DropInLSTMOptions(4, 4).num_layers(2).bidirectional(true).proj_size(2)),
      [&](DropInLSTM& m) {
        return std::tuple(m(x),
                          m->forward_with_packed_input(packed, std::tuple(h.slice(2, 0, 2), c)));
      });
  run("lstm_history", DropInLSTM(DropInLSTMOptions(4, 4).num_layers(4).window(2).zoneout(0.25)),
      [&](DropInLSTM& m) { return m->forward_with_history(x, std::tuple(h, c, h)); });
  run("decoder", QRNNDecoder(QRNNDecoderOptions(4, 5, 8).num_layers(2).window({2, 3})),
      [&](QRNNDecoder& m) {
        const at::Tensor memory = x.repeat({1, 1, 2});
        return m(x, memory, c, std::get<1>(m(x, memory, h)), lengths);
      });
  run("resets",
      QRNN(QRNNOptions(4, 4).num_layers(2).dropout(0.25).bidirectional(true).window(3).zoneout(
          0.25)),
      [&](QRNN& m) {
        return std::tuple{m(x, c, lengths, resets), m->forward_with_packed_input(packed, c)};
      });
  run("stream_resets", QRNN(QRNNOptions(4, 4).num_layers(4).dropout(0.25).window(2).zoneout(0.25)),
      [&](QRNN& m) { return m->stream(x, {c, h}, {}, resets); });
  run("lstm_resets",
      DropInLSTM(
          DropInLSTMOptions(4, 4).num_layers(2).dropout(0.25).bidirectional(true).zoneout(0.25)),
      [&](DropInLSTM& m) {
        return std::tuple{m(x, std::tuple(h, c), lengths - 1, resets),
                          m->forward_with_packed_input(packed)};
      });
  run("two_stages",
      DropInLSTM(DropInLSTMOptions(4, 4)
                     .num_layers(2)
                     .dropout(0.25)
                     .bidirectional(true)
                     .proj_size(2)
                     .stages(2)
                     .zoneout(0.25)),
      [&](DropInLSTM& m) {
        return std::tuple{m(x, std::tuple(h.slice(2, 0, 2), c), lengths - 1, resets),
                          m->forward_with_packed_input(packed)};
      });
  run("two_stages_history",
      DropInLSTM(DropInLSTMOptions(4, 4).num_layers(4).bias(false).stages(2).window(2)),
      [&](DropInLSTM& m) { return m->forward_with_history(x, std::tuple(h, c, h)); });
  run("quasi_lstm",
      QuasiLSTM(QuasiLSTMOptions(4, 4)
                    .num_layers(2)
                    .dropout(0.25)
                    .bidirectional(true)
                    .proj_size(3)
                    .zoneout(0.25)),
      [&](QuasiLSTM& m) {
        return std::tuple{m(x, std::tuple(h.slice(2, 0, 3), c), lengths - 1, resets),
                          m->forward_with_packed_input(packed)};
      });
  run("quasi_gru",
      QuasiGRU(QuasiGRUOptions(4, 3).num_layers(2).dropout(0.25).bidirectional(true).zoneout(0.25)),
      [&](QuasiGRU& m) {
        return std::tuple{m(x, h.slice(2, 0, 3), at::Tensor(), resets),
                          m->forward_with_packed_input(packed)};
      });
  run("quasi_gru_history", QuasiGRU(QuasiGRUOptions(4, 4).num_layers(4).window(2)),
      [&](QuasiGRU& m) { return m->forward_with_history(x, std::tuple(c, h)); });
  run("deep_decoder",
      QRNNDecoder(QRNNDecoderOptions(4, 4, 4).num_layers(4).dropout(0.25).zoneout(0.25)),
      [&](QRNNDecoder& m) { return m(x, x, c, QRNNState{c, h}); });
}

}  // namespace

int main(int argc, char** argv) try {
  const std::vector<std::string> arguments(argv + 1, argv + argc);
  if (arguments.at(0) == "--copy") {
    const auto options = LoadOptions()
                             .key(arguments.at(3))
                             .prefix(arguments.at(4))
                             .strict(arguments.at(5) == "True");
    save_tensors(load_tensors(arguments.at(1), options), arguments.at(2));
  } else if (arguments.at(0) == "--load") {
    const std::shared_ptr<torch::nn::Module> quasi = QuasiLSTM(3, 4).ptr();
    const auto module = arguments.at(1) == "QuasiLSTM"
                            ? quasi
                            : DropInLSTM(DropInLSTMOptions(3, 4).stages(2)).ptr();
    load_state_dict(*module, arguments.at(2),
                    LoadOptions().key(arguments.at(3)).prefix(arguments.at(4)));
  } else {
    run_cases(arguments.at(0), at::Device(arguments.at(1)), arguments.at(2) == "train");
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << "\n";
  return 1;
}
