// A module's call of its layers, in either language.
//
// `stack` checks the call, and converts between the caller's state and the loop's. `run_layers` is
// the loop: it hands the operator pair as many levels at a time as it can.
#pragma once

#include "ops/kind.h"
#include "ops/quantized.h"
#include "ops/sequence/batch.h"

namespace torchqrnn::ops {

/// One direction of one layer, as a module describes it.
struct Layer {
  const Kind* kind = nullptr;
  std::int64_t window = 1;
  bool reverse = false;
  double zoneout = 0;
  bool training = false;
  PerStage<at::Tensor> weights{};
  c10::SmallVector<at::Tensor, 2> biases{};  ///< None, one, or two that add up.
  at::Tensor projection{};                   ///< Optional (P, H), applied to the output.
  /// Optional: the first weight, and then the second or the projection. The tensors above then only
  /// give their shapes.
  PerStage<QuantizedLinear> quantized{};

  /// Takes a parameter by the start of nn.LSTM's name for it. Returns false for any other name.
  /// An int8 weight is followed by its `coefficients`.
  bool take(std::string_view name, const at::Tensor& parameter);

  std::int64_t input_size() const { return fixed_size(weights[0], 1) / window; }
  std::int64_t history_size() const { return input_size() * (window - 1); }
  PerStage<std::int64_t> units() const { return kind->units(weights, window); }
  std::int64_t output_size() const {
    return projection.defined() ? fixed_size(projection, 0) : kind->output_size(units());
  }
};

using Layers = c10::ArrayRef<Layer>;

/// The loop's state. A missing part stands for zeros. All parts have their batch in dimension 1.
struct State {
  OptionalTensor cell{};  ///< (layers, B, H)
  /// An LSTM's h, which is the cell of a second stage. With one stage it is not read, but a
  /// sequence without steps returns it.
  OptionalTensor last_output{};
  /// Each layer's (window − 1, B, I). If this list is empty, so is that of the next state.
  c10::SmallVector<OptionalTensor, 4> histories{};

  State map(const std::function<at::Tensor(const at::Tensor&)>& function) const;
  State of_layers(std::size_t first, std::size_t count) const;
};

/// Joins the states of consecutive layers (`dim` 0) or sequences (`dim` 1), on this device.
State join_states(c10::ArrayRef<State> states, int dim, at::Device device);

struct LoopOptions {
  bool bidirectional = false;  ///< The layers come in pairs, whose outputs are joined.
  bool dense = false;
  double dropout = 0;  ///< It acts only in training.
  bool training = false;
  /// More layers follow elsewhere, so return their input: after dropout, and dense if asked.
  bool feeds_more = false;
  bool rounds_cells = false;  ///< Round the last cells from float32 to the dtype of the GEMMs.
  std::optional<at::Generator> generator{};  ///< It draws the masks, in place of the device's.

  std::size_t directions() const { return bidirectional ? 2 : 1; }
};

struct Result {
  at::Tensor output;
  State state;  ///< Its histories may be views.
};

/// The layers and the state must have been checked against the input, which must be batched.
Result run_layers(const Batch& batch, Layers layers, const State& state,
                  const LoopOptions& options);

/// The state that a caller passes and gets back. An LSTM's also has its last outputs, and a GRU's
/// has them in place of the cells.
enum class StateForm : std::uint8_t {
  Layer,        ///< As `Cells`, but the given cell may also be (B, H).
  Cells,        ///< The cells, and each layer's history if any is given.
  WithHistory,  ///< The cells, a QRNN's in float32 at least, and the histories as one tensor.
};

struct StackState : State {
  OptionalTensor history{};  ///< (layers, B, n), for `WithHistory`.
};

struct StackResult {
  at::Tensor output;
  StackState state;
};

/// It checks everything before the first layer runs. An LSTM's input may be unbatched.
StackResult stack(const Batch& batch, Layers layers, const StackState& state, StateForm form,
                  LoopOptions options);

/// Returns the output, and then each part of the state that there is.
std::vector<at::Tensor> as_list(StackResult result);

/// A wrapper's callback, which `stack` calls instead of its loop while a `CurrentWrapper` holds it.
/// So the wrapper can call its module as usual, and hooks and subclasses work.
class Wrapper {
 public:
  virtual ~Wrapper() = default;

  /// It is called before the checks, and returns whether later layers may lie on other devices.
  virtual bool begin() = 0;
  virtual Result run(const Batch& batch, Layers layers, const State& state,
                     const LoopOptions& options) = 0;
};

using CurrentWrapper = ThreadScope<Wrapper>;

/// Runs a stack whose layers lie on several devices. It cuts time into `chunks` pieces, or the
/// batch if that is packed or a layer is reversed. GPU work is asynchronous, so one device starts
/// the next piece while another finishes the last. The results are on the last layer's device.
struct Pipelining : Wrapper {
  explicit Pipelining(std::int64_t chunks) : chunks(chunks) {}

  bool begin() override { return true; }
  Result run(const Batch& batch, Layers layers, const State& state,
             const LoopOptions& options) override;

  std::int64_t chunks;
};

/// `_run_stack`, which is `stack` with the flat arguments of a schema.
///
/// `parameters` holds each layer's in order. `names` lists one layer's, with spaces between them,
/// and `kinds` is such a list too. `kinds`, `windows`, `reversed` and `zoneouts` have an entry for
/// each layer, or one for all. `saved_inputs` are the histories of the layers with a window
/// above 1. Positive `chunks` make a pipeline.
std::vector<at::Tensor> run_stack(const at::Tensor& input, const OptionalTensor& lengths,
                                  const OptionalTensor& resets, OptionalTensors packing,
                                  at::TensorList parameters, std::string_view names,
                                  std::string_view kinds, at::IntArrayRef windows,
                                  at::IntArrayRef reversed, at::ArrayRef<double> zoneouts,
                                  bool training, bool batch_first, std::string_view form,
                                  const OptionalTensor& cell, const OptionalTensor& last_output,
                                  const OptionalTensor& history, OptionalTensors saved_inputs,
                                  bool bidirectional, bool dense, double dropout, bool feeds_more,
                                  std::int64_t chunks);

}  // namespace torchqrnn::ops
