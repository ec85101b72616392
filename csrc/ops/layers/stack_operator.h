// `_stack`: the stack's structs as one flat call, since small steps are bound by the host.
#pragma once

#include <vector>

#include "ops/sequence/packing.h"

namespace torchqrnn::ops {

using OptionalTensors = std::optional<at::TensorList>;

/// From a PackedSequence's batch_sizes, alone or with both of its orders.
std::optional<Packing> as_packing(OptionalTensors parts);

/// A list of options has one entry per layer, or one for all; an empty one leaves the default.
/// `poolings` are names with spaces between them. Positive `chunks` make the call a pipeline.
std::vector<at::Tensor> stack_operator(
    const at::Tensor& input, at::TensorList weights, at::TensorList biases, std::string_view form,
    at::IntArrayRef windows, at::ArrayRef<double> zoneouts, const OptionalTensor& cell,
    const OptionalTensor& last_output, const OptionalTensor& history, const OptionalTensor& lengths,
    const OptionalTensor& resets, bool training, bool batch_first, bool bidirectional,
    double dropout, OptionalTensors projections, OptionalTensors conditions,
    OptionalTensors saved_inputs, OptionalTensors packing, std::string_view poolings,
    at::IntArrayRef reversed, bool dense, bool feeds_more, OptionalTensors cell_weights,
    OptionalTensors cell_biases, std::int64_t chunks);

}  // namespace torchqrnn::ops
