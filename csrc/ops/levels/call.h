// `_levels` and `_levels_backward`, the operator pair through which every plain layer runs.
//
// A level is the one or two layers, one for each direction, that read the same input and write one
// output side by side. A call of the pair runs several levels, each fed by the one before.
#pragma once

#include "ops/kind.h"
#include "ops/quantized.h"

namespace torchqrnn::ops::levels {

using Tensors = c10::SmallVector<at::Tensor, 4>;

/// A call of more layers than this cannot be one launch.
inline constexpr std::size_t kMaxLayers = 8;

/// Returns an entry of a list that may be empty, in which case it returns an undefined tensor.
inline at::Tensor entry(at::TensorList list, std::size_t index) {
  return list.empty() ? at::Tensor() : list[index];
}

/// The pair's arguments, in the order of its schema. All layers are of one kind. A list goes by
/// layer and then by stage, and all but the weights may be empty.
///
/// The masks are arguments because the pair draws no random numbers: a compiler may run it twice.
struct Call {
  at::Tensor input;
  at::TensorList cells;      ///< For each stage (layers, B, units), in float32 at least.
  at::TensorList histories;  ///< For each layer with a window above 1, (window − 1, B, I).
  at::TensorList weights;
  at::TensorList biases;  ///< For each layer one, or two that add up.
  at::TensorList zoneout_masks;
  at::TensorList dropout_masks;  ///< For the input of each level but the first.
  std::string_view kind;
  at::IntArrayRef windows;   ///< For each level.
  at::IntArrayRef reversed;  ///< For each layer.
  double gate_scale = 1;     ///< Zoneout in eval mode.
  double dropout = 0;
  at::ScalarType dtype = at::kFloat;  ///< The dtype of the GEMMs and of the output.
  bool rounds_cells = false;          ///< Return the last cells in that dtype too.
  bool returns_inputs = false;        ///< Also return the inputs of the later levels.
  at::IntArrayRef plan;               ///< Autograd fills this in: see `PlanEntry`.
  SequenceLayout layout;

  /// No schema has this list. If it is given, `weights` only have their shapes, and there are no
  /// `biases`: these hold them, multiplied by `Kind::bias_factors`.
  c10::ArrayRef<QuantizedLinear> quantized{};

  std::size_t layers() const { return reversed.size(); }
  std::size_t directions() const { return layers() / windows.size(); }
  std::size_t stages() const { return weights.size() / layers(); }
  std::size_t bias_terms() const { return biases.size() / layers(); }
  bool trains() const { return !plan.empty(); }

  at::TensorList biases_of(std::size_t layer) const {
    return biases.slice(layer * bias_terms(), bias_terms());
  }

  /// Returns an undefined tensor if the layer has no history.
  at::Tensor history_of(std::size_t layer) const;

  /// Programs that older versions exported may have biases of (B, rows).
  bool has_bias_per_sequence() const { return !biases.empty() && biases[0].dim() == 2; }

  /// False for those biases, and for a call without steps or units. They take the composed path.
  bool has_kernels() const;

  /// The sources are the tensors that have gradients: the input, cells, histories, weights and
  /// biases, in that order.
  std::vector<at::Tensor> sources() const;
  Call with_sources(at::TensorList sources) const;

  /// True if `kLastOutputs` is the second stage's last cell as the scan holds it, in float32 at
  /// least. Otherwise it is the last step of the output.
  bool returns_second_cell() const { return stages() == 2 && !rounds_cells; }
};

/// The positions of forward's results. The inputs of the later levels follow if they are asked for,
/// or if the call trains. In training they are padded, and all else that is saved follows them.
enum Result : std::uint8_t { kOutput, kLastCells, kLastOutputs, kLaterInputs };

/// The entries of `Call::plan`. A compiled graph fixes the shapes of the saved tensors before it
/// runs, so they must follow from these numbers and the other arguments alone.
enum PlanEntry : std::uint8_t {
  kAlignment,   ///< The bytes to which the operands' rows are padded.
  kSavesInput,  ///< 1 to save copies of the input and the histories, just after the later inputs.
  kSavesGateMatrix,  ///< From here on, one for each level: 0 if it takes the fused path.
};

/// Calls `_levels`, or for quantized weights does what it would.
std::vector<at::Tensor> forward(const Call& call);

/// Calls `_levels_backward`, which returns the gradients of the `wanted` sources.
///
/// `grads` are those of forward's results, up to the later inputs. The input's gradient is padded,
/// and has `input_type`. With `may_share`, gradients may be parts of one tensor, which no compiler
/// expects.
std::vector<at::Tensor> backward(const Call& call, const c10::List<OptionalTensor>& grads,
                                 at::TensorList saved, at::IntArrayRef wanted,
                                 at::ScalarType input_type, bool may_share);

/// Runs `_levels` without the dispatcher, and so without gradients.
std::vector<at::Tensor> forward_kernel(const Call& call);

/// The composed path: forward's results from the window, linear and scan operators.
std::vector<at::Tensor> composed(const Call& call);

/// True for a tensor under a transform, which must look inside the pair, and for a user's tensor
/// subclass, which knows only ATen's operators.
bool needs_composed_path(const at::Tensor& tensor);

/// Concatenates the parts. The result is never a view, so that detach_() works on it.
inline at::Tensor joined(at::TensorList parts, int dim) {
  return parts.size() == 1 ? parts[0] : at::cat(parts, dim);
}

inline double dropout_scale(double dropout) {
  return dropout < 1 ? 1 / (1 - dropout) : 0;
}

/// Applies the dropout between level `depth` and the one before it, to an input or its gradient.
at::Tensor dropped(const Call& call, std::size_t depth, const at::Tensor& steps);

/// Adapts a `Function` whose first argument is a `Call` to a schema that ends with its fields.
/// AOTInductor drops an empty list and misreads a ScalarType. So the schema's lists are optional,
/// and the dtype goes as its number in c10.
template <auto Function>
struct WithCall;

template <typename... Rest, std::vector<at::Tensor> (*Function)(const Call&, Rest...)>
struct WithCall<Function> {
  static std::vector<at::Tensor> kernel(
      Rest... rest, const at::Tensor& input, OptionalTensors cells, OptionalTensors histories,
      OptionalTensors weights, OptionalTensors biases, OptionalTensors zoneout_masks,
      OptionalTensors dropout_masks, std::string_view kind, at::OptionalIntArrayRef windows,
      at::OptionalIntArrayRef reversed, double gate_scale, double dropout, std::int64_t dtype,
      bool rounds_cells, bool returns_inputs, at::OptionalIntArrayRef plan,
      const OptionalTensor& lengths, const OptionalTensor& resets, const OptionalTensor& tokens,
      const OptionalTensor& bounds, bool batch_first, std::optional<std::int64_t> longest) {
    TORCH_CHECK_VALUE(dtype >= 0 && dtype < c10::NumScalarTypes, "no dtype has the number ", dtype);
    const auto list = [](const auto& given) {
      return given ? *given : std::decay_t<decltype(*given)>();
    };
    const SequenceLayout layout{lengths, resets, tokens, bounds, batch_first, false, longest};
    return Function(
        {input, list(cells), list(histories), list(weights), list(biases), list(zoneout_masks),
         list(dropout_masks), kind, list(windows), list(reversed), gate_scale, dropout,
         static_cast<at::ScalarType>(dtype), rounds_cells, returns_inputs, list(plan), layout},
        rest...);
  }

  /// Calls the operator that has this name, and the function's arguments.
  static std::vector<at::Tensor> call(const char* name, const Call& call, Rest... rest) {
    static const auto op = find_operator<decltype(kernel)>(name);
    const SequenceLayout& layout = call.layout;
    return op.call(rest..., call.input, call.cells, call.histories, call.weights, call.biases,
                   call.zoneout_masks, call.dropout_masks, call.kind, call.windows, call.reversed,
                   call.gate_scale, call.dropout, static_cast<std::int64_t>(call.dtype),
                   call.rounds_cells, call.returns_inputs, call.plan, layout.lengths, layout.resets,
                   layout.tokens, layout.bounds, layout.batch_first, layout.longest);
  }
};

/// Passes cells between the pieces of a sequence that SequenceParallel has split in time.
struct Relay : torch::CustomClassHolder {
  /// Returns what the other pieces add to the value with which this piece's scan starts: its first
  /// cell, or in backward the gradient of its last. All tensors are (1, B, H).
  ///
  /// `decay` is the share of that value which passes through this piece, and `leaving` is what
  /// leaves the piece when nothing is added. If the rule `turns`, pairs are complex numbers. Every
  /// piece must make the same calls in the same order.
  virtual at::Tensor incoming(const at::Tensor& decay, const at::Tensor& leaving, bool reverse,
                              bool backward, bool turns) const = 0;
};

/// While a relay is set, this thread's calls are pieces. They have first cells, and are not ragged.
using CurrentRelay = ThreadScope<Relay>;

}  // namespace torchqrnn::ops::levels
