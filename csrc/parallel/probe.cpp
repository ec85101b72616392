#include <ATen/autocast_mode.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>
#include <torchqrnn/nn/module.h>

#include "parallel/replicas.h"
#include "parallel/rule.h"
#include "parallel/shards.h"

namespace torchqrnn::parallel::detail {
namespace {

struct Trial {
  std::vector<std::any> results;
  std::vector<ops::LoggedScan> scans;
};

/// Runs the tasks in turn on one clone, and leaves the generators as they were.
Trial try_on_a_clone(const torch::nn::Module& module, const std::vector<Call::Task>& tasks,
                     bool in_eval = false) {
  const at::Device device = device_of(module);
  const c10::DeviceGuard on_device(device);
  const torchqrnn::detail::KeepGenerator on_host(at::kCPU);
  const torchqrnn::detail::KeepGenerator own(device);
  const ModulePointer clone = quiet_clone(module, device);
  if (in_eval) {
    clone->eval();
  }
  ops::ScanLog log;
  std::vector<std::any> results =
      c10::fmap(tasks, [&](const Call::Task& task) { return task(*clone); });
  return {std::move(results), std::move(log.scans)};
}

/// Empty unless `attempt` throws.
std::string failure_of(const std::function<void()>& attempt) {
  try {
    attempt();
    return "";
  } catch (const std::exception& error) {
    const std::string message = error.what();
    return "'" + message.substr(0, message.find('\n')) + "'";
  }
}

}  // namespace

Layout probe(const Call& call, const Splitter& splitter, const Sizes& stated,
             std::int64_t smallest_shard) {
  const at::NoGradGuard no_grad;
  // The cache would keep the casts of every clone.
  const auto restore = c10::make_scope_exit([was = at::autocast::is_autocast_cache_enabled()] {
    at::autocast::set_autocast_cache_enabled(was);
  });
  at::autocast::set_autocast_cache_enabled(false);
  const torch::nn::Module& module = *splitter.module;
  const at::Device device = device_of(module);
  const auto cut = [&](const Sizes& rows) { return call.cut({rows, device, true}); };
  const auto join = [&](const Trial& first, const Trial& second, const Sizes& sizes) {
    Joiner joiner{splitter, sizes, device, stated, {}, true};
    call.join(joiner, {first.results[0], second.results[0]});
    return joiner.found;
  };
  const auto failed = [&](const std::string& failure) {
    // If this fails too, the model is written for its share, or the caller's run will throw.
    const auto run_whole = [&] {
      try_on_a_clone(module, {cut(consecutive_rows(0, splitter.batch))});
    };
    return Layout{.failure = failure, .needs_whole_batch = failure_of(run_whole).empty()};
  };
  const std::vector<Sizes> rows = probe_rows(splitter.by_row);
  const Sizes& four = rows[0];
  const Sizes& three = rows[2];
  // A refused argument is no failure of the model's.
  const Call::Task first_task = cut(four);

  Trial large;
  Trial small;
  std::vector<std::any> evaluated;
  std::string failure = failure_of([&] {
    large = try_on_a_clone(module, {first_task});
    small = try_on_a_clone(module, {cut(three)});
    // A packed input says itself where its batch is.
    if (!splitter.packed_input) {
      // In eval mode, neither dropout nor BatchNorm makes a row depend on its place.
      evaluated = try_on_a_clone(module, {cut(four), cut(four)}, true).results;
      evaluated.push_back(evaluated[0]);
      // A model may insist on sorted lengths.
      failure_of([&] { evaluated[2] = try_on_a_clone(module, {cut(rows[1])}, true).results[0]; });
      evaluated.push_back(try_on_a_clone(module, {cut(three)}, true).results[0]);
    }
  });
  if (!failure.empty()) {
    return failed(failure);
  }
  check_time_is_whole({large.scans, small.scans}, {4, 3}, splitter.batch_first);
  const std::vector<std::vector<at::Tensor>> tensors = c10::fmap(evaluated, call.tensors_of);
  const auto is_alike = [&](const auto& own) { return own.size() == tensors[0].size(); };
  if (!tensors.empty() && std::ranges::all_of(tensors, is_alike)) {
    for (std::size_t index = 0; index < tensors[0].size(); ++index) {
      check_rows_are_separate(c10::str("result ", index), tensors[0][index], tensors[1][index],
                              tensors[2][index], tensors[3][index], splitter.batch_first);
    }
  }
  // squeeze() takes the batch from a single sequence, and BatchNorm may refuse one.
  if (smallest_shard == 1) {
    failure = failure_of([&] { join(large, try_on_a_clone(module, {cut({0})}), {4, 1}); });
  }
  return failure.empty() ? Layout{join(large, small, {4, 3})} : failed(failure);
}

}  // namespace torchqrnn::parallel::detail
