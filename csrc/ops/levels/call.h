// `_levels` and `_levels_backward`, the operator pair through which every caller runs its layers.
// A level is the one or two layers that read the same input, and write one output side by side.
#pragma once

#include <functional>

#include "ops/kinds/kind.h"

namespace torchqrnn::ops::levels {

using Tensors = c10::SmallVector<at::Tensor, 4>;

/// A call of more layers than this cannot be one launch.
inline constexpr std::size_t kMostLayers = 8;

/// The pair's arguments: levels of one kind, each fed by the one before. A list is by layer and
/// then by stage, and all but the weights may be empty. The pair draws nothing itself.
struct Call {
  at::Tensor input;
  at::TensorList cells;      ///< For each stage (layers, B, units), in float32 at least.
  at::TensorList histories;  ///< For each layer with a window above 1, (window − 1, B, I).
  at::TensorList weights;
  /// For each layer (rows), or two that add up, or (B, rows) to differ between sequences.
  at::TensorList biases;
  at::TensorList zoneout_masks;
  at::TensorList dropout_masks;  ///< Of the input of each level but the first.
  std::string_view kind;
  at::IntArrayRef windows;   ///< Of each level.
  at::IntArrayRef reversed;  ///< Of each layer.
  double gate_scale = 1;
  double dropout = 0;
  at::ScalarType dtype = at::kFloat;  ///< Of the products and the output.
  bool rounds_cells = false;          ///< The last ones, to that dtype.
  bool returns_inputs = false;
  at::IntArrayRef plan;  ///< What to keep for backward. Autograd fills it in: see `Plan`.
  SequenceLayout layout;

  /// In the order of the schema.
  auto fields() {
    return std::tie(input, cells, histories, weights, biases, zoneout_masks, dropout_masks, kind,
                    windows, reversed, gate_scale, dropout, dtype, rounds_cells, returns_inputs,
                    plan, layout.lengths, layout.resets, layout.tokens, layout.bounds,
                    layout.batch_first, layout.longest);
  }

  std::size_t directions() const { return reversed.size() / windows.size(); }
  std::size_t bias_terms() const { return biases.size() / reversed.size(); }
  at::TensorList biases_of(std::size_t row) const {
    return biases.slice(row * bias_terms(), bias_terms());
  }
  bool trains() const { return !plan.empty(); }

  /// Whether it has no steps or no units, and so nothing for a kernel.
  bool is_empty() const;

  /// Undefined if the layer has none.
  at::Tensor history(std::size_t row) const;

  /// The tensors that have gradients: the input, cells, histories, weights and biases.
  std::vector<at::Tensor> sources() const;
  Call with_sources(at::TensorList sources) const;
};

/// Whether `kLastOutputs` is the second stage's last cell as the scan holds it, in float32 at
/// least. Otherwise it is the last step of the output.
inline bool returns_second_cell(const Call& call, const Kind& kind) {
  return kind.stages == 2 && !call.rounds_cells;
}

/// Forward's results. The inputs of the later levels follow, if they are asked for or it trains. In
/// training they are padded, and the rest of what is kept follows them.
enum Result : std::uint8_t { kOutput, kLastCells, kLastOutputs, kLaterInputs };

/// The entries of `Call::plan`. A graph fixes the shapes of what is kept before it runs, so they
/// follow from the plan and the arguments alone.
enum Plan : std::uint8_t {
  kAlignment,   ///< Of the operands' rows, in bytes.
  kKeepsInput,  ///< Copies of it and of the histories, just after the later inputs.
  kKeepsGates,  ///< One for each level: the portable path's, which the fused one computes again.
};

std::vector<at::Tensor> forward(Call call);

/// A transform must look inside, and a user's tensor subclass knows only ATen's operators.
bool needs_composed_form(const at::Tensor& tensor);

/// Undefined if the list is empty.
inline at::Tensor entry(at::TensorList list, std::size_t index) {
  return list.empty() ? at::Tensor() : list[index];
}

/// Never a view, so that detach_() works on it.
at::Tensor joined(at::TensorList parts, int dim);

inline double dropout_scale(double dropout) {
  return dropout < 1 ? 1 / (1 - dropout) : 0;
}

/// The mask may be undefined.
at::Tensor dropped(const at::Tensor& tensor, const at::Tensor& mask, double dropout);

/// The same results from the window, linear and scan operators, for whatever must look inside.
/// `product(taps, row, stage)` stands in for a layer's own, with a bias that has its
/// `Kind::bias_factors`.
using OtherProduct = std::function<at::Tensor(const at::Tensor&, std::size_t, int)>;
std::vector<at::Tensor> composed(const Call& call, const OtherProduct& product = {});

/// What backward takes before the call's own arguments. It returns the gradients of the `wanted`
/// sources, by their positions. The input's is padded, and has `input_type`.
struct Backward {
  const c10::List<OptionalTensor>& grads;  ///< Of the results, up to the later inputs.
  at::TensorList kept;
  at::IntArrayRef wanted;
  at::ScalarType input_type;
  bool may_share;  ///< Whether gradients may be parts of one tensor, which no compiler expects.
};

/// A field as the dispatcher passes it. Lists are optional, as AOTInductor drops an empty one.
template <typename Field>
struct Passing {
  using type = std::conditional_t<std::is_trivially_copyable_v<Field>, Field, const Field&>;
  static Field received(type value) { return value; }
};

template <typename Entry>
struct Passing<c10::ArrayRef<Entry>> {
  using type = std::conditional_t<std::is_integral_v<Entry>, c10::OptionalArrayRef<Entry>,
                                  std::optional<c10::ArrayRef<Entry>>>;
  static c10::ArrayRef<Entry> received(type list) { return list.value_or(c10::ArrayRef<Entry>()); }
};

/// AOTInductor misreads a ScalarType too, so that goes as its number in c10.
template <>
struct Passing<at::ScalarType> {
  using type = std::int64_t;
  static at::ScalarType received(type number) {
    TORCH_CHECK_VALUE(number >= 0 && number < c10::NumScalarTypes, "no dtype has the number ",
                      number);
    return static_cast<at::ScalarType>(number);
  }
};

/// Between those structs and the dispatcher's flat arguments.
template <typename Fields = decltype(std::declval<Call>().fields())>
struct Flat;

template <typename... Field>
struct Flat<std::tuple<Field&...>> {
  template <typename Value>
  using Passed = typename Passing<Value>::type;

  using ForwardSignature = std::vector<at::Tensor>(Passed<Field>...);
  using BackwardSignature = std::vector<at::Tensor>(const c10::List<OptionalTensor>&,
                                                    at::TensorList, at::IntArrayRef, at::ScalarType,
                                                    bool, Passed<Field>...);

  template <typename Operator, typename... Leading>
  static std::vector<at::Tensor> call(const Operator& op, Call& call, const Leading&... leading) {
    return std::apply(
        [&](const Field&... fields) {
          return op.call(leading..., static_cast<Passed<Field>>(fields)...);
        },
        call.fields());
  }

  static Call gathered(Passed<Field>... fields) {
    Call call;
    call.fields() = std::forward_as_tuple(Passing<Field>::received(fields)...);
    return call;
  }

  template <auto Function>
  static std::vector<at::Tensor> forward(Passed<Field>... fields) {
    return Function(gathered(fields...));
  }

  template <auto Function>
  static std::vector<at::Tensor> backward(const c10::List<OptionalTensor>& grads,
                                          at::TensorList kept, at::IntArrayRef wanted,
                                          at::ScalarType input_type, bool may_share,
                                          Passed<Field>... fields) {
    return Function(Backward{grads, kept, wanted, input_type, may_share}, gathered(fields...));
  }
};

}  // namespace torchqrnn::ops::levels
