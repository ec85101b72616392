// Reads a pickle as a description of objects. It imports nothing and calls nothing.
#pragma once

#include <cstdint>
#include <deque>
#include <string_view>
#include <vector>

namespace torchqrnn::detail {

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

}  // namespace torchqrnn::detail
