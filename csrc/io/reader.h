// Reads what `torch.save` writes: a zip archive, a pickle inside it, and a state dict inside that.
#pragma once

#include <caffe2/serialize/inline_container.h>
#include <torchqrnn/nn/checkpoint.h>

#include <deque>
#include <map>

namespace torchqrnn::detail {

/// The zip archive. tensor_archive.cpp has it.
class TensorArchive {
 public:
  /// `file` must outlive the archive.
  explicit TensorArchive(std::string_view file);

  /// A record's bytes within the file, checked against their CRC. Read each once.
  std::string_view record(const std::string& name);

 private:
  std::string_view file_;
  std::size_t unread_;  ///< Records that overlap could make a small file fill the memory.
  caffe2::serialize::PyTorchStreamReader reader_;
};

/// A description of one object of a pickle. Reading a pickle imports nothing and calls nothing.
struct Pickled {
  enum Kind : std::uint8_t {
    kOther,  ///< None, a float, bytes, or a number beyond 64 bits.
    kInteger,
    kString,
    kGlobal,      ///< `items` are the module and the name.
    kCall,        ///< `items` are what would be called, and its arguments.
    kPersistent,  ///< `items` are the id of something stored outside the pickle.
    kSequence,
    kDict,  ///< Keys and values alternate in `items`. Any object that is given entries becomes one.
  };

  Kind kind = kOther;
  std::int64_t integer = 0;
  std::string_view text = {};
  std::vector<Pickled*> items = {};
  const Pickled* state = nullptr;  ///< What would set its attributes, if it has any.

  const Pickled& expect(Kind wanted) const;
  const Pickled& item(std::size_t index, Kind wanted) const;

  /// Whether this is the global `module`.`name`.
  bool names(std::string_view module, std::string_view name) const;
};

class Pickle {
 public:
  /// It bounds the objects too, and so the time and the memory.
  static constexpr std::size_t kMostInstructions = 1 << 24;

  /// `program` must outlive the pickle.
  explicit Pickle(std::string_view program);

  /// Objects may hold themselves, so a walk from here needs a limit.
  const Pickled& root() const { return *root_; }

 private:
  std::deque<Pickled> objects_;
  const Pickled* root_;
};

struct StoredStateDict {
  StateDict tensors;
  /// The version that torch's metadata has for each module, by the prefix of its tensors' names.
  /// A plain dict has none.
  std::map<std::string, std::int64_t> versions{};
};

/// Parses what `torch.save` wrote, and returns the entries that `key` and `prefix` choose. One that
/// is no tensor is an error if `strict`, and otherwise undefined.
///
/// `torch::pickle_load` cannot: it returns None for an OrderedDict, which every `state_dict()` is.
StoredStateDict read_state_dict(std::string_view file, const LoadOptions& options);

/// True if `torch.save` has a storage class under which to write this dtype.
bool has_storage_class(at::ScalarType dtype);

}  // namespace torchqrnn::detail
