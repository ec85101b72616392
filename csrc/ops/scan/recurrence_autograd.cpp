// Both derivatives of the recurrence. This is a hand-written Node because that, unlike a
// torch::autograd::Function, runs under torch.func and forward-mode AD.
#include <ATen/TensorOperators.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/zeros_like.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/functions/utils.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include "ops/common/modes.h"
#include "ops/scan/recurrence.h"

namespace torchqrnn::ops {
namespace {

using torch::autograd::SavedVariable;
using torch::autograd::variable_list;

/// Newer versions of torch count references to nodes intrusively.
using NodePointer = decltype(torch::autograd::Edge::function);

template <typename Node, typename Pointer = NodePointer>
auto make_node() {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<torch::autograd::Node>>) {
    return std::make_shared<Node>();
  } else {
    return c10::make_intrusive<Node>();
  }
}

/// (T, B, 1): the steps that start from zero. Going backwards, they come just after the resets.
at::Tensor fresh_steps(const at::Tensor& resets, bool reverse) {
  const at::Tensor flags = resets.unsqueeze(2);
  return reverse ? at::cat({flags, flags.new_zeros_symint({1, flags.sym_size(1), 1})})
                       .narrow_symint(0, 1, flags.sym_size(0))
                 : flags;
}

/// What each step follows in the order of the scan: `first` before them all, and zero at a reset.
at::Tensor predecessors(const at::Tensor& sequence, const at::Tensor& first,
                        const OptionalTensor& resets, bool reverse) {
  at::Tensor shifted = (reverse ? at::cat({sequence, first}) : at::cat({first, sequence}))
                           .narrow_symint(0, reverse ? 1 : 0, sequence.sym_size(0));
  return is_given(resets) ? shifted.masked_fill(fresh_steps(*resets, reverse), 0) : shifted;
}

at::Tensor conjugated(const at::Tensor& tensor, bool turns) {
  return turns ? joined_pairs(units_of_pairs(tensor, 0), -units_of_pairs(tensor, 1)) : tensor;
}

/// How a change of f changes what a step keeps of a value.
at::Tensor change_of_decay(const at::Tensor& change, const at::Tensor& value, bool turns) {
  return turns ? decayed(change, value, turns) : -change * value;
}

struct RecurrenceBackward : torch::autograd::Node {
  SavedVariable saved_f;
  SavedVariable saved_first;
  SavedVariable saved_resets;
  SavedVariable saved_cells;
  bool reverse = false;
  bool turns = false;

  std::string name() const override { return "RecurrenceBackward"; }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    saved_f.reset_data();
    saved_first.reset_data();
    saved_resets.reset_data();
    saved_cells.reset_data();
  }

  variable_list apply(variable_list&& grads) override {
    const std::scoped_lock lock(mutex_);
    if (!grads[0].defined()) {
      return variable_list(3);
    }
    const at::Tensor f = conjugated(saved_f.unpack(), turns);
    const at::Tensor first = saved_first.unpack();
    const at::Tensor zero = at::zeros_like(first);
    const OptionalTensor resets = if_defined(saved_resets.unpack());
    const at::Tensor total = recurrence(predecessors(f, zero, resets, !reverse), grads[0], zero,
                                        resets, !reverse, turns);
    const auto start = [&](const at::Tensor& sequence) {
      return reverse ? sequence.slice(0, -1) : sequence.slice(0, 0, 1);
    };
    at::Tensor leaving = decayed(start(f), start(total), turns);
    if (resets && !reverse) {
      leaving = leaving.masked_fill(start(*resets).unsqueeze(2), 0);
    }
    const at::Tensor before = predecessors(saved_cells.unpack(getptr()), first, resets, reverse);
    return {change_of_decay(total, conjugated(before, turns), turns), total,
            leaving.sum(0, /*keepdim=*/true)};
  }
};

at::Tensor tangent_of(const at::Tensor& tensor) {
  const at::Tensor& tangent = tensor._fw_grad(/*level=*/0);
  return tangent.defined() ? tangent : at::zeros_like(tensor);
}

at::Tensor autograd_recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                               const OptionalTensor& resets, bool reverse, bool turns) {
  at::Tensor cells = [&] {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    return recurrence(f, x, first, resets, reverse, turns);
  }();
  decltype(make_node<RecurrenceBackward>()) node;
  if (needs_grad({f, x, first})) {
    node = make_node<RecurrenceBackward>();
    node->set_next_edges(torch::autograd::collect_next_edges(f, x, first));
    node->saved_f = SavedVariable(f, false);
    node->saved_first = SavedVariable(first, false);
    node->saved_resets = SavedVariable(resets, false);
    node->reverse = reverse;
    node->turns = turns;
    torch::autograd::set_history(cells, node);
  }
  if (f._fw_grad(0).defined() || x._fw_grad(0).defined() || first._fw_grad(0).defined()) {
    const at::Tensor drive =
        tangent_of(x) + change_of_decay(tangent_of(f),
                                        predecessors(cells, first._fw_primal(0), resets, reverse),
                                        turns);
    cells._set_fw_grad(
        recurrence(f._fw_primal(0), drive, tangent_of(first), resets, reverse, turns),
        /*level=*/0,
        /*is_inplace_op=*/false);
  }
  if (node) {
    node->saved_cells = SavedVariable(cells, true);
  }
  return cells;
}

}  // namespace

TORCH_LIBRARY_IMPL(torchqrnn, Autograd, library) {
  library.impl("_reset_recurrence", TORCH_FN(autograd_recurrence));
}

}  // namespace torchqrnn::ops
