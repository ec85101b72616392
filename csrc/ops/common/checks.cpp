#include "ops/common/checks.h"

#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "ops/common/dispatch.h"

namespace torchqrnn::ops {
namespace {

bool is_half(at::ScalarType dtype) {
  return dtype == at::kHalf || dtype == at::kBFloat16;
}

bool is_half_or_float(const at::Tensor& tensor) {
  return is_half(tensor.scalar_type()) || tensor.scalar_type() == at::kFloat;
}

bool mixes_under_autocast(const at::Tensor& tensor, const at::Tensor& input) {
  return is_autocast(input) && is_half_or_float(tensor);
}

void check_sequence_operator(
    std::string_view name, const at::Tensor& tensor,
    c10::SymInt features) {  // NOLINT(performance-*): the dispatcher wants a value
  check_sequence(std::string(name).c_str(), tensor, features);
}

void check_state_operator(std::string_view name, const at::Tensor& state, c10::SymIntArrayRef shape,
                          const at::Tensor& input) {
  // A layer keeps this state for itself, and casts it as needed.
  if (name == "prevX") {
    check_can_keep_history(input);
    return check_shape("The saved history prevX, which reset() forgets,", state, shape);
  }
  check_state(std::string(name).c_str(), state, shape, input);
}

}  // namespace

std::string dtype_name(at::ScalarType dtype) {
  return std::string(c10::getDtypeNames(dtype).first);
}

bool is_autocast(const at::Tensor& tensor) {
  if (!is_half_or_float(tensor) || !(tensor.is_cuda() || tensor.is_cpu())) {
    return false;
  }
  return !c10::impl::tls_is_dispatch_key_excluded(tensor.is_cuda() ? c10::DispatchKey::AutocastCUDA
                                                                   : c10::DispatchKey::AutocastCPU);
}

at::ScalarType gemm_type(const at::Tensor& tensor) {
  return is_autocast(tensor) ? at::autocast::get_autocast_dtype(tensor.device().type())
                             : tensor.scalar_type();
}

at::ScalarType state_type(const at::Tensor& input, const OptionalTensor& given) {
  const bool keeps_precision = is_given(given) && given->scalar_type() == at::kFloat;
  return is_half(input.scalar_type()) && (keeps_precision || is_autocast(input))
             ? at::kFloat
             : input.scalar_type();
}

void check_positive(const char* name, std::int64_t value) {
  TORCH_CHECK_VALUE(value >= 1, name, " must be at least 1, got ", value);
}

void check_probability(const char* name, double value) {
  TORCH_CHECK_VALUE(value >= 0 && value <= 1, name, " must be a probability in [0, 1], got ",
                    value);
}

void check_floating(const char* name, at::ScalarType dtype) {
  TORCH_CHECK(is_half(dtype) || dtype == at::kFloat || dtype == at::kDouble, name,
              " must have dtype float32, float64, float16 or bfloat16, got ", dtype_name(dtype));
}

void check_floating(const char* name, const at::Tensor& tensor) {
  TORCH_CHECK(tensor.defined(), name, " must be a tensor, got an undefined one");
  check_floating(name, tensor.scalar_type());
}

void check_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape) {
  TORCH_CHECK(tensor.defined(), name, " must have shape ", shape, ", got an undefined tensor");
  TORCH_CHECK(tensor.sym_sizes() == shape, name, " must have shape ", shape, ", got ",
              tensor.sym_sizes());
}

void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType dtype) {
  TORCH_CHECK(tensor.scalar_type() == dtype, name, " must have dtype ", dtype_name(dtype), ", got ",
              dtype_name(tensor.scalar_type()));
}

void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& input) {
  TORCH_CHECK(tensor.device() == input.device(), name, " must be on the input's device, ",
              input.device(), ", got ", tensor.device());
}

void check_tensor(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                  at::ScalarType dtype, const at::Tensor& input) {
  check_shape(name, tensor, shape);
  check_dtype(name, tensor, dtype);
  check_device(name, tensor, input);
}

void check_operand(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                   const at::Tensor& input) {
  if (tensor.defined()) {
    check_floating(name, tensor);
    check_shape(name, tensor, shape);
    check_device(name, tensor, input);
  }
}

void check_sequence(const char* name, const at::Tensor& tensor) {
  check_floating(name, tensor);
  TORCH_CHECK(tensor.dim() == 3, name, " must have 3 dimensions (time, batch and features), got ",
              tensor.dim(), " in shape ", tensor.sym_sizes());
}

void check_sequence(const char* name, const at::Tensor& tensor, const c10::SymInt& features) {
  check_sequence(name, tensor);
  TORCH_CHECK(tensor.sym_size(2) == features, name, " must have ", features, " features, got ",
              tensor.sym_size(2), " in shape ", tensor.sym_sizes());
}

void check_matches_weight(const char* name, const at::Tensor& input, const at::Tensor& weight) {
  TORCH_CHECK(input.device() == weight.device(), name, " must be on the weights' device, ",
              weight.device(), ", got ", input.device());
  TORCH_CHECK(input.scalar_type() == weight.scalar_type() || mixes_under_autocast(weight, input),
              name, " must have the weights' dtype, ", dtype_name(weight.scalar_type()), ", got ",
              dtype_name(input.scalar_type()));
}

void check_state(const char* name, const at::Tensor& state, c10::SymIntArrayRef shape,
                 const at::Tensor& input) {
  check_shape(name, state, shape);
  check_device(name, state, input);
  const bool keeps_precision = is_half(input.scalar_type()) && state.scalar_type() == at::kFloat;
  if (!keeps_precision && !mixes_under_autocast(state, input)) {
    check_dtype(name, state, input.scalar_type());
  }
}

void check_cell(const char* name, const OptionalTensor& cell, const c10::SymInt& batch,
                const c10::SymInt& units, const at::Tensor& input) {
  if (is_given(cell)) {
    const std::array<c10::SymInt, 3> shape{1, batch, units};
    check_state(name, *cell, c10::SymIntArrayRef(shape).slice(cell->dim() == 2 ? 1 : 0), input);
  }
}

void check_can_keep_history(const at::Tensor& input) {
  TORCH_CHECK(!is_capturing(input),
              "A CUDA graph cannot keep the history of save_prev_x between its replays. Pass a "
              "QRNNState, as stream() does.");
  TORCH_CHECK(torch::autograd::get_current_graph_task_id() < 0,
              "Activation checkpointing runs this layer again, but save_prev_x has replaced the "
              "history that it first saw. Pass a QRNNState, as stream() does.");
}

// These let the Python modules refuse what the C++ ones do, in the same words.
TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  implement_composite(library, "_check_sequence", TORCH_FN(check_sequence_operator));
  implement_composite(library, "_check_state", TORCH_FN(check_state_operator));
}

}  // namespace torchqrnn::ops
