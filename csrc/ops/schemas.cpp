// The schemas of the operators. Stored programs hold operators' names and arguments, so a released
// schema never changes, whether or not its name has an underscore. Each operator is implemented in
// the file or folder that its heading names. legacy.cpp has those that only older programs call.
#include <torch/library.h>

#include <string>

namespace torchqrnn::ops {

TORCH_LIBRARY(torchqrnn, library) {
  const auto define = [&](const std::string& schema) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag});
  };
  // TorchScript would otherwise merge two calls with the same arguments, and so their masks.
  const auto define_random = [&](const std::string& schema) {
    library.def(schema.c_str(), {at::Tag::pt2_compliant_tag, at::Tag::nondeterministic_seeded});
  };
  // The fields of a SequenceLayout.
  const std::string layout =
      "Tensor? lengths, Tensor? resets, Tensor? tokens, Tensor? bounds, bool batch_first, "
      "bool reverse)";

  // common/
  // TorchScript would drop a call that returns nothing, unless it has to assume side effects.
  for (const char* check :
       {"_check_sequence(str name, Tensor tensor, SymInt features) -> ()",
        "_check_state(str name, Tensor state, SymInt[] shape, Tensor input) -> ()"}) {
    library.def(torch::schema(check, c10::AliasAnalysisKind::CONSERVATIVE),
                {at::Tag::pt2_compliant_tag});
  }

  // sequence/
  define("_checked_lengths(Tensor lengths, Tensor input, bool batch_first, str name) -> Tensor");
  define("_checked_resets(Tensor(a) resets, Tensor input) -> Tensor(a)");
  define("_sequence_history(Tensor input, Tensor? history, int width, " + layout + " -> Tensor");
  define("_flatten_history(Tensor history) -> Tensor");
  define("_join_histories(Tensor[] histories) -> Tensor");
  // Its sizes depend on data, so the compiler breaks its graph here, as it does for nn.LSTM.
  library.def(
      "_unpack(Tensor data, Tensor batch_sizes, Tensor? sorted_indices, bool batch_first) -> "
      "(Tensor, Tensor, Tensor)");
  define("_sequence_window(Tensor input, Tensor? history, int width, " + layout + " -> Tensor");
  define(
      "window(Tensor input, Tensor? history, Tensor? lengths, int width, bool reverse=False, bool "
      "batch_first=False) -> Tensor");

  // scan/
  for (const char* name : {"forget_mult", "forget_mult_batch_first", "_decomposed_forget_mult"}) {
    define(std::string(name) +
           "(Tensor f, Tensor x, Tensor? hidden_init=None, bool reverse=False) -> Tensor");
  }
  const std::string scan =
      "Tensor x, Tensor? f, Tensor? cell, Tensor? mask, int rule, bool lstm_sign, "
      "float gate_scale, ";
  const std::string forward =
      "(" + scan + "bool keep_checkpoints, " + layout + " -> (Tensor, Tensor, Tensor, Tensor)";
  const std::string grads =
      "(Tensor grad_output, Tensor? grad_last_cell, Tensor? grad_last_output, Tensor checkpoints, ";
  define("_sequence_scan" + forward);
  define("_decomposed_sequence_scan" + forward);
  define("_sequence_scan_backward" + grads + scan + layout + " -> (Tensor, Tensor, Tensor)");
  define(
      "_reset_recurrence(Tensor f, Tensor x, Tensor first, Tensor? resets, bool reverse, "
      "bool turns=False) -> Tensor");

  // linear.cpp
  define("_linear(Tensor input, Tensor weight, Tensor? bias) -> Tensor");

  // quantized.cpp
  define("_int8_linear(Tensor input, Tensor weight, Tensor coefficients) -> Tensor");

  // levels/
  const std::string call =
      "Tensor input, Tensor[]? cells, Tensor[]? histories, Tensor[]? weights, Tensor[]? biases, "
      "Tensor[]? zoneout_masks, Tensor[]? dropout_masks, str kind, int[]? windows, int[]? "
      "reversed, "
      "float gate_scale, float dropout, int dtype, bool rounds_cells, bool returns_inputs, "
      "int[]? plan, Tensor? lengths, Tensor? resets, Tensor? tokens, Tensor? bounds, "
      "bool batch_first, int? longest) -> Tensor[]";
  define("_levels(" + call);
  define("_decomposed_levels(" + call);
  define(
      "_levels_backward(Tensor?[] grads, Tensor[] kept, int[] wanted, ScalarType input_type, "
      "bool may_share, " +
      call);

  // plain.cpp
  define_random(
      "pool(Tensor gates, Tensor? cell=None, Tensor? lengths=None, int gate_count=3, "
      "float zoneout=0., bool training=False, bool reverse=False, bool batch_first=False) -> "
      "(Tensor, Tensor)");
  define_random(
      "_sequence_pool(Tensor gates, Tensor? cell, str pooling, float zoneout, bool training, " +
      layout + " -> (Tensor, Tensor)");
  define(
      "_decoder_summaries(Tensor input, Tensor memory, Tensor encoder_final, Tensor? weight, "
      "int layers, int memory_size, bool batch_first) -> Tensor");
  define("_attend(Tensor query, Tensor memory, Tensor? lengths, bool batch_first) -> Tensor");

  // stack/
  // torch.jit.trace records lists of tensors, ints and floats, and no others.
  define_random(
      "_run_stack(Tensor input, Tensor? lengths, Tensor? resets, Tensor[]? packing, "
      "Tensor[] parameters, str names, str kinds, int[] windows, int[] reversed, float[] zoneouts, "
      "bool training, "
      "bool batch_first, str form, Tensor? cell, Tensor? last_output, Tensor? history, "
      "Tensor[]? saved_inputs, bool bidirectional, bool dense, float dropout, "
      "bool feeds_more, int chunks) -> Tensor[]");
  // Naming the class of the products would need torch's quantization whenever this library loads.
  library.def(
      "_quantized_stack(Tensor input, Any products, int[] shapes, bool two_stages, bool projects, "
      "int window, float zoneout, float dropout, bool training, bool batch_first, "
      "bool bidirectional, bool carry_history, Tensor? cell, Tensor? last_output, Tensor? history, "
      "Tensor? lengths, Tensor? resets, Tensor[]? packing, str kind='lstm') -> Tensor[]",
      {at::Tag::nondeterministic_seeded});
}

}  // namespace torchqrnn::ops
