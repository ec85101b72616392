// Checks of arguments that several operators and modules share. All of them work on symbolic sizes,
// and each names the argument in its error.
#pragma once

#include <ATen/ATen.h>
#include <ATen/OpMathType.h>

namespace torchqrnn::ops {

using OptionalTensor = std::optional<at::Tensor>;
using OptionalTensors = std::optional<at::TensorList>;

/// C++ callers leave an argument out with an undefined tensor, and Python callers with None.
inline bool is_given(const OptionalTensor& tensor) {
  return tensor.has_value() && tensor->defined();
}

inline OptionalTensor if_defined(const at::Tensor& tensor) {
  return tensor.defined() ? OptionalTensor(tensor) : std::nullopt;
}

inline OptionalTensor cast_if_given(const OptionalTensor& tensor, at::ScalarType dtype) {
  return is_given(tensor) ? OptionalTensor(tensor->to(dtype)) : std::nullopt;
}

/// Returns the name that users type, such as "float32". Torch's own printer says "Float".
std::string dtype_name(at::ScalarType dtype);

/// True if autocast would run a GEMM of this tensor in half precision.
bool is_autocast(const at::Tensor& tensor);

/// Returns the dtype in which a GEMM of this tensor runs.
at::ScalarType gemm_type(const at::Tensor& tensor);

/// Returns the dtype in which a part of a state is returned. That is the input's, but float32 under
/// autocast, or if that part was `given` in float32.
at::ScalarType state_type(const at::Tensor& input, const OptionalTensor& given);

void check_positive(const char* name, std::int64_t value);
void check_probability(const char* name, double value);
void check_floating(const char* name, at::ScalarType dtype);
void check_floating(const char* name, const at::Tensor& tensor);
void check_shape(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape);
void check_dtype(const char* name, const at::Tensor& tensor, at::ScalarType dtype);
void check_device(const char* name, const at::Tensor& tensor, const at::Tensor& input);

/// Checks the shape and the dtype, and that the tensor is on the input's device.
void check_tensor(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                  at::ScalarType dtype, const at::Tensor& input);

/// Checks a tensor that will be cast, and so may have any floating dtype. It may be undefined.
void check_operand(const char* name, const at::Tensor& tensor, c10::SymIntArrayRef shape,
                   const at::Tensor& input);

/// Checks that the tensor is floating, and has the three dimensions of time, batch and features.
void check_sequence(const char* name, const at::Tensor& tensor);
void check_sequence(const char* name, const at::Tensor& tensor, const c10::SymInt& features);

/// Checks an input's device and dtype against those of the weight that will multiply it.
void check_matches_weight(const char* name, const at::Tensor& input, const at::Tensor& weight);

/// Checks that a state has this shape, and the input's device and dtype. A float32 state also goes
/// with a half-precision input, and under autocast those dtypes mix freely.
void check_state(const char* name, const at::Tensor& state, c10::SymIntArrayRef shape,
                 const at::Tensor& input);

/// Checks one layer's optional cell, which may be (B, H) or (1, B, H).
void check_cell(const char* name, const OptionalTensor& cell, const c10::SymInt& batch,
                const c10::SymInt& units, const at::Tensor& input);

/// Refuses a call after which a layer with `save_prev_x` would hold the wrong inputs.
void check_can_keep_history(const at::Tensor& input);

}  // namespace torchqrnn::ops
