// What the modules say about their options.
#include "support.h"

namespace torchqrnn::testing {
namespace {

TEST(Options, PrintingShowsThoseThatWereChosen) {
  EXPECT_EQ(c10::str(DropInLSTM(3, 4)), "torchqrnn::DropInLSTM(input_size=3, hidden_size=4)");
  EXPECT_EQ(c10::str(DropInLSTM(DropInLSTMOptions(3, 4)
                                    .num_layers(2)
                                    .batch_first(true)
                                    .dropout(0.5)
                                    .proj_size(2)
                                    .stages(2)
                                    .forget_bias(1))),
            "torchqrnn::DropInLSTM(input_size=3, hidden_size=4, num_layers=2, batch_first=true, "
            "dropout=0.5, proj_size=2, stages=2, forget_bias=1)");
  const auto shows = [](const auto& module, const char* text) {
    EXPECT_NE(c10::str(module).find(text), std::string::npos) << module;
  };
  const QRNN qrnn(QRNNOptions(3, 4).dense(true).window(2).reverse(true));
  shows(qrnn, "QRNN(input_size=3, hidden_size=4, dense=true)");
  shows(qrnn, "QRNNLayer(input_size=3, hidden_size=4, window=2, reverse=true)");
  shows(QRNNDecoder(QRNNDecoderOptions(3, 4, 5).window(3)), "memory_size=5, window=[3])");
  shows(ForgetMult(ForgetMultOptions().reverse(true)), "ForgetMult(reverse=true)");
}

struct KeptWarnings : c10::WarningHandler {
  std::string text;

  void process(const c10::Warning& warning) override { text += warning.msg(); }
};

TEST(Options, IdleOnesWarn) {
  KeptWarnings warnings;
  const c10::WarningUtils::WarningHandlerGuard guard(&warnings);
  const QRNN quiet(QRNNOptions(3, 4).layers({QRNNLayer(3, 4)}));
  EXPECT_EQ(warnings.text, "");
  const QRNN idle(QRNNOptions(3, 4).layers({QRNNLayer(3, 4)}).window(2).bias(false));
  EXPECT_TRUE(warnings.text.starts_with("QRNN ignores window, bias when")) << warnings.text;
  const DropInLSTM single(DropInLSTMOptions(3, 4).dropout(0.5));
  EXPECT_TRUE(warnings.text.ends_with("does nothing with num_layers=1")) << warnings.text;
}

}  // namespace
}  // namespace torchqrnn::testing
