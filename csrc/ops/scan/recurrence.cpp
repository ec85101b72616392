// `_reset_recurrence`, the linear recurrence. Its derivatives of every order, in both modes, are
// the same operator again, so it alone needs rules for torch.func and ONNX. Those for vmap and ONNX
// are in the Python package.
//
// Its autograd node is written by hand, because a torch::autograd::Function runs neither under
// torch.func nor under forward-mode AD.
#include <torch/csrc/autograd/functions/utils.h>

#include "ops/scan/scan.h"

namespace torchqrnn::ops {
namespace {

using torch::autograd::SavedVariable;

at::Tensor recurrence_kernel(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                             const OptionalTensor& resets, bool reverse, bool turns) {
  return std::get<0>(call_scan(
      {.resets = resets, .reverse = reverse}, {x, f, first},
      {turns ? Rules::of<kernels::TurningSum>() : Rules::of<kernels::AdditiveRule>()}, false));
}

/// Returns what one step keeps of a value.
at::Tensor decayed(const at::Tensor& f, const at::Tensor& value, bool turns) {
  if (!turns) {
    return value - f * value;
  }
  const auto [re, im] = std::pair(units_of_pairs(f, 0), units_of_pairs(f, 1));
  const auto [first, second] = std::pair(units_of_pairs(value, 0), units_of_pairs(value, 1));
  return joined_pairs(re * first - im * second, re * second + im * first);
}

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

/// Returns (T, B, 1) flags for the steps that start from zero. Going backwards, they come just
/// after the resets.
at::Tensor fresh_steps(const at::Tensor& resets, bool reverse) {
  const at::Tensor flags = resets.unsqueeze(2);
  return reverse ? at::cat({flags, flags.new_zeros_symint({1, flags.sym_size(1), 1})})
                       .narrow_symint(0, 1, flags.sym_size(0))
                 : flags;
}

/// Returns what each step follows in the order of the scan: `first` before them all, and zero at a
/// reset.
at::Tensor predecessors(const at::Tensor& sequence, const at::Tensor& first,
                        const OptionalTensor& resets, bool reverse) {
  at::Tensor shifted = (reverse ? at::cat({sequence, first}) : at::cat({first, sequence}))
                           .narrow_symint(0, reverse ? 1 : 0, sequence.sym_size(0));
  return is_given(resets) ? shifted.masked_fill(fresh_steps(*resets, reverse), 0) : shifted;
}

at::Tensor conjugated(const at::Tensor& tensor, bool turns) {
  return turns ? joined_pairs(units_of_pairs(tensor, 0), -units_of_pairs(tensor, 1)) : tensor;
}

/// Returns how a change of f changes what a step keeps of a value.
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

at::Tensor recurrence(const at::Tensor& f, const at::Tensor& x, const at::Tensor& first,
                      const OptionalTensor& resets, bool reverse, bool turns) {
  static const auto op = find_operator<decltype(recurrence)>("torchqrnn::_reset_recurrence");
  return op.call(f, x, first, resets, reverse, turns);
}

at::Tensor units_of_pairs(const at::Tensor& tensor, int unit) {
  return tensor.slice(2, unit, std::nullopt, 2);
}

at::Tensor joined_pairs(const at::Tensor& firsts, const at::Tensor& seconds) {
  // A reshape would be simpler, but ONNX's misreads T = 0.
  const c10::SymInt pairs = firsts.sym_size(2);
  const at::Tensor units = at::arange(pairs * 2, firsts.options().dtype(at::kLong));
  const at::Tensor interleaved = units.view_symint({2, pairs}).t().flatten();
  return at::cat({firsts, seconds}, 2).index_select(2, interleaved);
}

TORCH_LIBRARY_FRAGMENT(torchqrnn, library) {
  library.impl("_reset_recurrence", c10::DispatchKey::CompositeExplicitAutograd,
               TORCH_FN(recurrence_kernel));
  library.impl("_reset_recurrence", c10::DispatchKey::Autograd, TORCH_FN(autograd_recurrence));
}

}  // namespace torchqrnn::ops
