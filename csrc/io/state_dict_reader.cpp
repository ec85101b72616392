// Finds a state dict among a pickle's objects, and builds its tensors alone.
#include "io/reader.h"

namespace torchqrnn::detail {
namespace {

/// Each of these has a storage class in torch that is named after it, such as FloatStorage.
constexpr std::array kStorageTypes{at::kFloat,        at::kDouble,        at::kHalf, at::kBFloat16,
                                   at::kComplexFloat, at::kComplexDouble, at::kLong, at::kInt,
                                   at::kShort,        at::kChar,          at::kByte, at::kBool};

constexpr std::size_t kMostDimensions = 64;
constexpr std::size_t kMostTensors = 1 << 18;

bool calls(const Pickled& object, std::string_view module, std::string_view name) {
  return object.kind == Pickled::kCall && object.items[0]->names(module, name);
}

/// An OrderedDict without entries is still only a call.
bool is_dict(const Pickled& object) {
  return object.kind == Pickled::kDict || calls(object, "collections", "OrderedDict");
}

/// Every kind of tensor is made by one of torch's `_rebuild` functions.
bool is_tensor(const Pickled& object) {
  if (object.kind != Pickled::kCall || object.items[0]->kind != Pickled::kGlobal) {
    return false;
  }
  const auto& name = object.items[0]->items;
  return name[0]->text.starts_with("torch.") && name[1]->text.starts_with("_rebuild_");
}

struct Entry {
  std::string_view name;  ///< Empty for a key that is no string.
  const Pickled* value;
};

std::vector<Entry> entries_of(const Pickled& dict) {
  std::vector<Entry> entries;
  for (std::size_t index = 0; dict.kind == Pickled::kDict && index < dict.items.size();
       index += 2) {
    entries.push_back({dict.items[index]->text, dict.items[index + 1]});
  }
  return entries;
}

std::string some_names(const std::vector<Entry>& entries) {
  constexpr std::size_t kShown = 8;
  std::string names = entries.empty() ? "nothing" : "";
  for (std::size_t index = 0; index < std::min(entries.size(), kShown); ++index) {
    names += c10::str(index > 0 ? ", '" : "'", entries[index].name, "'");
  }
  return entries.size() > kShown ? names + ", ..." : names;
}

/// A name may hold dots itself, so each dict's longest name that fits is taken.
const Pickled& find_dict(const Pickled& root, std::string_view key) {
  TORCH_CHECK(is_dict(root), "it holds no dict. Save model.state_dict(), not the model");
  const Pickled* dict = &root;
  for (std::string_view rest = key; !rest.empty();) {
    const std::vector<Entry> entries = entries_of(*dict);
    Entry found{};
    for (const Entry& entry : entries) {
      const std::size_t size = entry.name.size();
      if (size > found.name.size() && rest.starts_with(entry.name) &&
          (size == rest.size() || rest[size] == '.')) {
        found = entry;
      }
    }
    TORCH_CHECK(found.value != nullptr, "it has no key '", key, "', but ", some_names(entries));
    TORCH_CHECK(is_dict(*found.value), "its '", found.name,
                "' is no dict. Save model.state_dict(), not the model");
    dict = found.value;
    rest.remove_prefix(std::min(found.name.size() + 1, rest.size()));
  }
  return *dict;
}

/// The dict may be null. One of more than a few entries is none of torch's that this looks into.
const Pickled* value_in_small_dict(const Pickled* dict, std::string_view name) {
  constexpr std::size_t kMostItems = 64;
  if (dict == nullptr || dict->items.size() > kMostItems) {
    return nullptr;
  }
  const std::vector<Entry> entries = entries_of(*dict);
  const auto found = std::ranges::find(entries, name, &Entry::name);
  return found == entries.end() ? nullptr : found->value;
}

/// The attribute `_metadata` maps each module's path to a dict with its "version".
std::map<std::string, std::int64_t> versions_of(const Pickled& dict, const std::string& prefix) {
  constexpr std::size_t kLongestPath = 1 << 10;
  const Pickled* metadata = value_in_small_dict(dict.state, "_metadata");
  std::map<std::string, std::int64_t> versions;
  for (const auto& [path, own] :
       metadata != nullptr ? entries_of(*metadata) : std::vector<Entry>()) {
    if (path.size() > kLongestPath || versions.size() == kMostTensors) {
      continue;
    }
    const Pickled* version = value_in_small_dict(own, "version");
    const std::string dotted = path.empty() ? "" : std::string(path) + ".";
    if (version != nullptr && dotted.starts_with(prefix)) {
      versions[dotted.substr(prefix.size())] = version->integer;
    }
  }
  return versions;
}

std::vector<std::int64_t> integers(const Pickled& sequence) {
  TORCH_CHECK(sequence.items.size() <= kMostDimensions, "it holds a tensor of more than ",
              kMostDimensions, " dimensions");
  return c10::fmap(sequence.items,
                   [](const Pickled* entry) { return entry->expect(Pickled::kInteger).integer; });
}

class TensorBuilder {
 public:
  explicit TensorBuilder(TensorArchive& archive) : archive_(archive) {}

  at::Tensor build(const Entry& entry) {
    const Pickled* call = entry.value;
    if (calls(*call, "torch._utils", "_rebuild_parameter") ||
        calls(*call, "torch._utils", "_rebuild_parameter_with_state")) {
      call = &call->item(1, Pickled::kSequence).item(0, Pickled::kCall);
    }
    const Pickled* function = call->items[0];
    const Pickled* arguments = &call->item(1, Pickled::kSequence);
    // A tensor with attributes, as a Buffer is.
    if (function->names("torch._tensor", "_rebuild_from_type_v2") &&
        arguments->item(1, Pickled::kGlobal).names("torch", "Tensor")) {
      function = arguments->items[0];
      arguments = &arguments->item(2, Pickled::kSequence);
    }
    // A seventh argument would mark the tensor as negated or conjugated.
    TORCH_CHECK(
        function->names("torch._utils", "_rebuild_tensor_v2") && arguments->items.size() <= 6, "'",
        entry.name, "' needs an unsupported call: it is sparse, quantized, a subclass, ",
        "lazily negated or conjugated, or of a rare dtype");
    // This checks the view against the bounds of the storage.
    return storage(arguments->item(0, Pickled::kPersistent).item(0, Pickled::kSequence))
        .as_strided(integers(arguments->item(2, Pickled::kSequence)),
                    integers(arguments->item(3, Pickled::kSequence)),
                    arguments->item(1, Pickled::kInteger).integer);
  }

 private:
  /// The id is ("storage", type, record, device, size).
  const at::Tensor& storage(const Pickled& id) {
    const Pickled& named = id.item(1, Pickled::kGlobal);
    const auto* type = std::ranges::find_if(kStorageTypes, [&](at::ScalarType known) {
      return named.names("torch", c10::str(known, "Storage"));
    });
    TORCH_CHECK(type != kStorageTypes.end(), "its pickle holds a storage of no known type");
    const std::string_view key = id.item(2, Pickled::kString).text;
    TORCH_CHECK(key.size() <= 64, "its pickle names a storage that torch.save would not");
    at::Tensor& storage = storages_[{key, *type}];
    if (!storage.defined()) {
      const std::string_view record = archive_.record(c10::str("data/", key));
      const at::Tensor bytes = at::empty({std::ssize(record)}, at::kByte);
      record.copy(static_cast<char*>(bytes.data_ptr()), record.size());
      storage = record.empty()       ? at::empty({0}, *type)
                : *type == at::kBool ? bytes.ne(0)
                                     : bytes.view(*type);
    }
    return storage;
  }

  TensorArchive& archive_;
  std::map<std::pair<std::string_view, at::ScalarType>, at::Tensor> storages_;
};

}  // namespace

bool has_storage_class(at::ScalarType dtype) {
  return std::ranges::count(kStorageTypes, dtype) > 0;
}

StoredStateDict read_state_dict(std::string_view file, const LoadOptions& options) {
  TensorArchive archive(file);
  const Pickle pickle(archive.record("data.pkl"));
  const Pickled& dict = find_dict(pickle.root(), options.key());
  const std::vector<Entry> entries = entries_of(dict);
  TensorBuilder builder(archive);
  StateDict tensors;
  for (const Entry& entry : entries) {
    if (!entry.name.starts_with(options.prefix())) {
      continue;
    }
    TORCH_CHECK(!entry.name.empty(), "it has a key that is no name");
    TORCH_CHECK(tensors.size() < kMostTensors, "it has more than ", kMostTensors, " tensors");
    // Going on without `key` would load nothing, silently.
    const bool may_skip =
        !options.strict() && (entry.name.ends_with("_extra_state") || !is_dict(*entry.value));
    TORCH_CHECK(is_tensor(*entry.value) || may_skip, "'", entry.name,
                "' is not a tensor. LoadOptions().key(...) picks one of ", some_names(entries));
    tensors.insert(std::string(entry.name.substr(options.prefix().size())),
                   is_tensor(*entry.value) ? builder.build(entry) : at::Tensor());
  }
  TORCH_CHECK(options.prefix().empty() || !tensors.is_empty(), "no name starts with the prefix '",
              options.prefix(), "': it has ", some_names(entries));
  return {std::move(tensors), versions_of(dict, options.prefix())};
}

}  // namespace torchqrnn::detail
