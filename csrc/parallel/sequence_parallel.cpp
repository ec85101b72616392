// SequenceParallel's stand-in for the loop: each level runs on this rank's piece of time, and the
// ranks exchange cells and histories through `Pieces`. Every rank records the same graph, so that
// backward makes its collectives in one order.
#include <torchqrnn/parallel/model_parallel.h>

#include "ops/stack/stack.h"
#include "parallel/pieces.h"
#include "parallel/shared.h"

namespace torchqrnn::parallel::detail {

namespace {

using ops::Batch;
using ops::Layers;
using ops::LoopOptions;
using ops::OptionalTensor;
using ops::State;

constexpr std::string_view kRefusal = "refused: ";

/// Lists all that must agree for the ranks to make the same collectives, one thing per line.
std::string describe_call(const Batch& batch, Layers layers, const State& state) {
  std::ostringstream lines;
  const auto describe = [&](const char* name, const OptionalTensor& tensor) {
    lines << (ops::is_given(tensor) ? "" : "no ") << name
          << (ops::needs_grad({tensor}) ? " with a gradient\n" : "\n");
  };
  lines << "a batch of " << batch.data.size(batch.batch_first ? 0 : 1) << "\n"
        << batch.data.dtype() << " multiplied as " << ops::gemm_type(batch.data) << "\n";
  describe("input", batch.data);
  describe("resets", batch.resets);
  describe("cells", state.cell);
  describe("h_0", state.last_output);
  lines << state.histories.size() << " histories\n";
  for (const OptionalTensor& history : state.histories) {
    describe("history", history);
  }
  if (ops::is_given(batch.lengths)) {
    const at::Tensor lengths = batch.lengths->to(at::kCPU, at::kLong).contiguous();
    const at::IntArrayRef values(lengths.const_data_ptr<std::int64_t>(), lengths.numel());
    lines << "lengths of " << batch.lengths->dtype() << " in shape " << lengths.sizes()
          << " that begin " << values.slice(0, std::min<std::size_t>(values.size(), 4))
          << ", checksum " << c10::get_hash(values.vec());
  }
  lines << (ops::is_given(batch.lengths) ? "\n" : "no lengths\n");
  for (const ops::Layer& layer : layers) {
    lines << "a layer of " << layer.weights[0].sym_sizes() << ", window " << layer.window
          << (layer.reverse ? ", reversed" : "")
          << (ops::needs_grad({layer.weights[0], layer.weights[1],
                               ops::levels::entry(layer.biases, 0),
                               ops::levels::entry(layer.biases, layer.biases.size() - 1)})
                  ? ", with a gradient"
                  : "")
          << "\n";
  }
  return lines.str();
}

std::vector<ops::Layer> summing_their_grads(const ProcessGroup& group, Layers given) {
  std::vector<ops::Layer> layers = given.vec();
  std::vector<at::Tensor*> places;
  for (ops::Layer& layer : layers) {
    places.insert(places.end(), {&layer.weights[0], &layer.weights[1], &layer.projection});
    for (at::Tensor& bias : layer.biases) {
      places.push_back(&bias);
    }
  }
  std::erase_if(places, [](const at::Tensor* place) { return !ops::needs_grad({*place}); });
  const std::vector<at::Tensor> aliases =
      with_summed_grads(group, c10::fmap(places, [](const at::Tensor* place) { return *place; }));
  for (std::size_t index = 0; index < places.size(); ++index) {
    *places[index] = aliases[index];
  }
  return layers;
}

/// Zeros the rows of a level's state where `keeps(layer)` is false. They stay in the graph, so that
/// every rank has the same one.
template <typename Keeps>
State masked(State state, Layers level, const Keeps& keeps) {
  const at::Tensor drops = ~at::cat(c10::fmap(level, keeps));
  for (OptionalTensor* part : {&state.cell, &state.last_output}) {
    if (ops::is_given(*part)) {
      *part = (*part)->masked_fill(drops, 0);
    }
  }
  for (std::size_t row = 0; row < state.histories.size(); ++row) {
    if (OptionalTensor& history = state.histories[row]; ops::is_given(history)) {
      history = history->masked_fill(drops[static_cast<std::int64_t>(row)], 0);
    }
  }
  return state;
}

/// Runs one level on this rank's piece. The result's state holds what this rank adds to the last
/// one.
ops::Result run_level(Pieces& pieces, const at::Tensor& input, Layers level, const State& given,
                      const LoopOptions& options) {
  const Batch batch = pieces.local_batch(input);
  const auto or_zeros = [&](const OptionalTensor& part, std::int64_t units) {
    return ops::is_given(part)
               ? *part
               : input.new_zeros({std::ssize(level), batch.sequences().expect_int(), units});
  };
  State first{or_zeros(given.cell, level[0].units()[0])};
  if (level[0].kind->is_lstm) {
    first.last_output = or_zeros(
        given.last_output, level[0].kind->is_gru ? level[0].units()[1] : level[0].output_size());
  }
  first = masked(first, level, [&](const ops::Layer& layer) {
    return at::full({1, 1, 1}, pieces.is_first(layer.reverse), input.options().dtype(at::kBool));
  });
  first.histories = given.histories;
  first.histories.resize(level.size());
  for (std::size_t row = 0; row < level.size(); ++row) {
    if (OptionalTensor& history = first.histories[row]; level[row].window > 1) {
      history = pieces.history(batch.data, history, level[row].window, level[row].reverse);
    }
  }
  const ops::levels::CurrentRelay scope(&pieces);
  ops::Result result = ops::run_layers(batch, level, first, options);
  result.state.histories.resize(given.histories.size());
  return {result.output, masked(result.state, level, [&](const ops::Layer& layer) {
            return pieces.finishes(layer.reverse);
          })};
}

/// One node makes all results, so that any loss starts the same backward on every rank.
ops::Result with_summed_state(const ProcessGroup& group, const at::Tensor& output,
                              const State& state) {
  std::vector<at::Tensor> parts;
  state.map([&](const at::Tensor& part) { return parts.emplace_back(part); });
  parts = sum_over_ranks(group, parts, output);
  auto next = parts.begin();
  return {parts.back(), state.map([&](const at::Tensor& /*part*/) { return *next++; })};
}

/// Returns a generator for this rank's masks, if the call draws any. Ranks that were given one seed
/// would otherwise draw the same mask for every piece of time. The seed comes from the default
/// generator, so a run repeats, and activation checkpointing draws the same masks again.
std::optional<at::Generator> generator_of_rank(int rank, at::Device device, Layers layers,
                                               const LoopOptions& options) {
  const auto zones_out = [](const ops::Layer& layer) {
    return layer.training && layer.zoneout > 0;
  };
  const bool drops_out = options.training && options.dropout > 0;
  if (!drops_out && std::ranges::none_of(layers, zones_out)) {
    return std::nullopt;
  }
  at::Generator generator = at::globalContext().defaultGenerator(device).clone();
  const auto seed = at::empty({}, at::kLong).random_().item<std::int64_t>();
  generator.set_current_seed(static_cast<std::uint64_t>(seed) + rank);
  return generator;
}

class TimeSplit : public ops::Wrapper {
 public:
  TimeSplit(ProcessGroup group, at::Device device, bool sums_grads)
      : group_(std::move(group)), device_(device), sums_grads_(sums_grads) {}

  bool begin() override {
    has_met = false;
    return false;
  }

  ops::Result run(const Batch& batch, Layers layers, const State& state,
                  const LoopOptions& options) override {
    TORCH_CHECK_TYPE(!batch.packing,
                     "SequenceParallel takes a padded piece with lengths, got a PackedSequence");
    const int time_dim = batch.batch_first ? 1 : 0;
    const std::int64_t steps = batch.data.size(time_dim);
    if (ops::is_given(batch.resets)) {
      ops::checked_resets(*batch.resets, batch.data);
    }
    TORCH_CHECK(ops::is_unobserved() && ops::is_concrete(batch.data) &&
                    !ops::is_transformed({batch.data}) && !ops::is_capturing(batch.data),
                "SequenceParallel needs an eager call: no mode, transform or CUDA graph");
    const std::vector<std::int64_t> all_steps =
        meet(c10::str(steps, "\n", describe_call(batch, layers, state)));
    if (batch.sequences() == 0) {
      return ops::run_layers(batch, layers, state, options);
    }

    const auto pieces = c10::make_intrusive<Pieces>(group_, all_steps, batch);
    const std::vector<ops::Layer> summing =
        sums_grads_ ? summing_their_grads(group_, layers) : layers.vec();
    at::Tensor features = batch.data;
    std::vector<State> states;
    LoopOptions level = options;
    level.generator = generator_of_rank(group_->getRank(), features.device(), layers, options);
    for (std::size_t first = 0; first < summing.size(); first += options.directions()) {
      level.feeds_more = options.feeds_more || first + options.directions() < summing.size();
      ops::Result result =
          run_level(*pieces, features, Layers(summing).slice(first, options.directions()),
                    state.of_layers(first, options.directions()), level);
      features = std::move(result.output);
      states.push_back(std::move(result.state));
    }
    return with_summed_state(group_, steps > 0 ? features : features.slice(time_dim, 0, 0),
                             ops::join_states(states, 0, features.device()));
  }

  /// Each rank says its steps and describes its call, or refuses. Returns the steps.
  std::vector<std::int64_t> meet(const std::string& message) {
    has_met = true;
    std::vector<std::string> texts = gather_text(group_, message, device_);
    std::vector<std::int64_t> steps;
    for (std::size_t rank = 0; rank < texts.size() && !message.starts_with(kRefusal); ++rank) {
      std::string& text = texts[rank];
      TORCH_CHECK(!text.starts_with(kRefusal), "SequenceParallel's call on rank ", rank, " was ",
                  text);
      steps.push_back(std::stoll(text));
      text.erase(0, text.find('\n'));
    }
    if (!steps.empty()) {
      require_same(texts, "SequenceParallel", "call");
    }
    return steps;
  }

  bool has_met = false;

 private:
  ProcessGroup group_;
  at::Device device_;
  bool sums_grads_;
};

}  // namespace

void with_time_split(const ProcessGroup& group, at::Device device, bool sums_grads,
                     const std::function<void()>& call) {
  TimeSplit split(group, device, sums_grads);
  const ops::CurrentWrapper scope(&split);
  try {
    call();
  } catch (const std::exception& error) {
    if (!split.has_met) {
      const std::string_view message = error.what();
      split.meet(c10::str(kRefusal, message.substr(0, message.find('\n'))));
    }
    throw;
  }
}

void share_parameters(const torch::nn::Module& module, const ProcessGroup& group) {
  TORCH_CHECK_VALUE(group, "SequenceParallel needs a process group");
  start_alike(group, module.named_parameters().pairs(), "SequenceParallel");
}

void run_on_piece(const torch::nn::Module& module, const ProcessGroup& group,
                  const std::function<void()>& call) {
  with_time_split(group, module.parameters().at(0).device(), /*sums_grads=*/true, call);
}

}  // namespace torchqrnn::parallel::detail
