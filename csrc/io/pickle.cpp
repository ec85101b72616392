#include "io/pickle.h"

#include <c10/util/Exception.h>

#include <algorithm>

namespace torchqrnn::detail {
namespace {

/// Those that Python 3 writes with protocols 2 to 5.
enum class Opcode : std::uint8_t {
  Mark = '(',
  EmptyTuple = ')',
  Stop = '.',
  Pop = '0',
  PopToMark = '1',
  Bytes4 = 'B',
  Bytes1 = 'C',
  Float = 'G',
  Int4 = 'J',
  Int1 = 'K',
  Int2 = 'M',
  None = 'N',
  PersistentId = 'Q',
  Reduce = 'R',
  String4 = 'X',
  EmptyList = ']',
  Append = 'a',
  Build = 'b',
  Global = 'c',
  Appends = 'e',
  Get1 = 'h',
  Get4 = 'j',
  Put1 = 'q',
  Put4 = 'r',
  SetItem = 's',
  Tuple = 't',
  SetItems = 'u',
  EmptyDict = '}',
  Protocol = 0x80,
  NewObject = 0x81,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  True = 0x88,
  False = 0x89,
  Long1 = 0x8A,
  Long4 = 0x8B,
  String1 = 0x8C,
  String8 = 0x8D,
  Bytes8 = 0x8E,
  EmptySet = 0x8F,
  AddToSet = 0x90,
  FrozenSet = 0x91,
  NewObjectWithKeywords = 0x92,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
  ByteArray8 = 0x96,
};

using Items = std::vector<Pickled*>;

class PickleMachine {
 public:
  PickleMachine(std::string_view program, std::deque<Pickled>& objects)
      : program_(program), objects_(objects) {}

  const Pickled* run() {
    for (std::size_t count = 0; std::max(count, objects_.size()) < Pickle::kMostInstructions;
         ++count) {
      const auto opcode = static_cast<Opcode>(read_number(1));
      if (opcode == Opcode::Stop) {
        return &top();
      }
      step(opcode);
    }
    TORCH_CHECK(false, "its pickle has more than ", Pickle::kMostInstructions, " instructions");
  }

 private:
  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::Protocol:
        read(1);
        return;
      case Opcode::Frame:
        read(8);
        return;
      case Opcode::Mark:
        return marks_.push_back(stack_.size());
      case Opcode::None:
      case Opcode::True:
      case Opcode::False:
      case Opcode::EmptySet:
        return push({});
      case Opcode::Float:
        return push_other(8);
      case Opcode::Bytes1:
        return push_other(read_number(1));
      case Opcode::Bytes4:
      case Opcode::Long4:
        return push_other(read_number(4));
      case Opcode::Bytes8:
      case Opcode::ByteArray8:
        return push_other(read_number(8));
      case Opcode::Int1:
        return push({Pickled::kInteger, read_number(1)});
      case Opcode::Int2:
        return push({Pickled::kInteger, read_number(2)});
      case Opcode::Int4:
        return push_signed(4);
      case Opcode::Long1:
        return push_signed(read_number(1));
      case Opcode::String1:
        return push_string(read_number(1));
      case Opcode::String4:
        return push_string(read_number(4));
      case Opcode::String8:
        return push_string(read_number(8));
      case Opcode::EmptyDict:
        return push({Pickled::kDict});
      case Opcode::EmptyList:
      case Opcode::EmptyTuple:
        return push_holder(Pickled::kSequence, {});
      case Opcode::Tuple1:
        return push_holder(Pickled::kSequence, pop(1));
      case Opcode::Tuple2:
        return push_holder(Pickled::kSequence, pop(2));
      case Opcode::Tuple3:
        return push_holder(Pickled::kSequence, pop(3));
      case Opcode::Tuple:
      case Opcode::FrozenSet:
        return push_holder(Pickled::kSequence, pop_to_mark());
      case Opcode::Append:
        return append(pop(1));
      case Opcode::Appends:
      case Opcode::AddToSet:
        return append(pop_to_mark());
      case Opcode::SetItem:
        return set_items(pop(2));
      case Opcode::SetItems:
        return set_items(pop_to_mark());
      case Opcode::Put1:
        return remember(read_number(1));
      case Opcode::Put4:
        return remember(read_number(4));
      case Opcode::Memoize:
        return remember(std::ssize(memo_));
      case Opcode::Get1:
        return recall(read_number(1));
      case Opcode::Get4:
        return recall(read_number(4));
      // An object's attributes are dropped: no tensor or dict needs them.
      case Opcode::Build: {
        const Pickled* state = pop(1)[0];
        top().state = state;
        return;
      }
      case Opcode::Pop:
        pop(1);
        return;
      case Opcode::PopToMark:
        pop_to_mark();
        return;
      case Opcode::Global:
        push_line();
        push_line();
        [[fallthrough]];
      case Opcode::StackGlobal:
        return push_holder(Pickled::kGlobal, pop(2));
      case Opcode::PersistentId:
        return push_holder(Pickled::kPersistent, pop(1));
      case Opcode::Reduce:
      case Opcode::NewObject:
        return push_holder(Pickled::kCall, pop(2));
      case Opcode::NewObjectWithKeywords:
        return push_holder(Pickled::kCall, pop(3));
      default:
        TORCH_CHECK(false, "its pickle uses the unsupported opcode ", static_cast<int>(opcode));
    }
  }

  std::string_view read(std::size_t count) {
    TORCH_CHECK(count <= program_.size(), "its pickle ends early");
    const std::string_view bytes = program_.substr(0, count);
    program_.remove_prefix(count);
    return bytes;
  }

  std::int64_t read_number(std::size_t count) {
    std::int64_t value = 0;
    read(count).copy(reinterpret_cast<char*>(&value), sizeof value);
    return value;
  }

  void push(Pickled object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }
  void push_holder(Pickled::Kind kind, Items items) { push({kind, 0, {}, std::move(items)}); }
  void push_string(std::size_t size) { push({Pickled::kString, 0, read(size)}); }

  void push_other(std::size_t size) {
    read(size);
    push({});
  }

  void push_signed(std::size_t size) {
    if (size > sizeof(std::int64_t)) {
      return push_other(size);
    }
    const std::size_t spare_bits = size == 0 ? 0 : 64 - 8 * size;
    push({Pickled::kInteger, (read_number(size) << spare_bits) >> spare_bits});
  }

  void push_line() {
    push_string(program_.find('\n'));
    read(1);
  }

  Pickled& top() const {
    TORCH_CHECK(!stack_.empty(), "its pickle underflows the stack");
    return *stack_.back();
  }

  Items pop(std::size_t count) {
    TORCH_CHECK(count <= stack_.size(), "its pickle underflows the stack");
    Items popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  Items pop_to_mark() {
    TORCH_CHECK(!marks_.empty() && marks_.back() <= stack_.size(), "its pickle lacks a mark");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  /// What other containers hold, such as a deque or a set, is dropped.
  void append(const Items& items) {
    if (top().kind == Pickled::kSequence) {
      top().items.insert(top().items.end(), items.begin(), items.end());
    }
  }

  void set_items(const Items& items) {
    Pickled& dict = top();
    if (dict.kind == Pickled::kCall) {
      dict = {Pickled::kDict};
    }
    dict.expect(Pickled::kDict);
    TORCH_CHECK(items.size() % 2 == 0, "its pickle holds a key without a value");
    dict.items.insert(dict.items.end(), items.begin(), items.end());
  }

  /// Writers count up, and other keys could be chosen to collide.
  void remember(std::int64_t key) {
    TORCH_CHECK(key <= std::ssize(memo_), "its pickle numbers its objects out of order");
    memo_.resize(std::max<std::size_t>(memo_.size(), key + 1));
    memo_[key] = &top();
  }

  void recall(std::int64_t key) {
    TORCH_CHECK(key < std::ssize(memo_), "its pickle refers to an object that it never made");
    stack_.push_back(memo_[key]);
  }

  std::string_view program_;
  std::deque<Pickled>& objects_;  ///< Owns them all, so that cycles and deep nesting do no harm.
  Items stack_;
  Items memo_;
  std::vector<std::size_t> marks_;
};

}  // namespace

const Pickled& Pickled::expect(Kind wanted) const {
  TORCH_CHECK(kind == wanted, "its pickle holds an object of the wrong kind");
  return *this;
}

const Pickled& Pickled::item(std::size_t index, Kind wanted) const {
  TORCH_CHECK(index < items.size(), "its pickle holds a tuple that is too short");
  return items[index]->expect(wanted);
}

bool Pickled::names(std::string_view module, std::string_view name) const {
  return kind == kGlobal && items[0]->text == module && items[1]->text == name;
}

Pickle::Pickle(std::string_view program) : root_(PickleMachine(program, objects_).run()) {}

}  // namespace torchqrnn::detail
