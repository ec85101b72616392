// Passes cells between the pieces of a sequence that is split in time.
#pragma once

#include <ATen/core/ivalue.h>

#include <utility>

namespace torchqrnn::ops {

struct Relay : torch::CustomClassHolder {
  /// Returns what the other pieces add to the value with which this piece's scan starts: its first
  /// cell, or in backward the gradient of its last. All are (1, B, H).
  ///
  /// `decay` is the share of that value which passes through this piece, and `leaving` is what
  /// leaves it when nothing is added. If it `turns`, pairs are complex numbers. Every piece must
  /// make the same calls in the same order.
  virtual at::Tensor incoming(const at::Tensor& decay, const at::Tensor& leaving, bool reverse,
                              bool backward, bool turns) const = 0;
};

/// While it lives, this thread's levels are pieces. They have first cells, and are not ragged.
class Relaying {
 public:
  explicit Relaying(Relay* relay) : outer_(std::exchange(current(), relay)) {}
  Relaying(const Relaying&) = delete;
  Relaying& operator=(const Relaying&) = delete;
  ~Relaying() { current() = outer_; }

  static Relay*& current() {
    thread_local Relay* relay = nullptr;
    return relay;
  }

 private:
  Relay* outer_;
};

}  // namespace torchqrnn::ops
