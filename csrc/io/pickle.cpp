#include <torch/csrc/jit/serialization/pickler.h>

#include "io/reader.h"

namespace torchqrnn::detail {
namespace {

using Opcode = torch::jit::PickleOpCode;
using Items = std::vector<Pickled*>;

/// Runs the opcodes that Python 3 writes with protocols 2 to 5.
class PickleMachine {
 public:
  PickleMachine(std::string_view program, std::deque<Pickled>& objects)
      : program_(program), objects_(objects) {}

  const Pickled* run() {
    for (std::size_t count = 0; std::max(count, objects_.size()) < Pickle::kMostInstructions;
         ++count) {
      const auto opcode = static_cast<Opcode>(read_number(1));
      if (opcode == Opcode::STOP) {
        return &top();
      }
      // Torch's list ends with protocol 4. Protocol 5 adds BYTEARRAY8, which reads as bytes do.
      step(opcode == static_cast<Opcode>('\x96') ? Opcode::BINBYTES8 : opcode);
    }
    TORCH_CHECK(false, "its pickle has more than ", Pickle::kMostInstructions, " instructions");
  }

 private:
  void step(Opcode opcode) {
    switch (opcode) {
      case Opcode::PROTO:
        read(1);
        return;
      case Opcode::FRAME:
        read(8);
        return;
      case Opcode::MARK:
        return marks_.push_back(stack_.size());
      case Opcode::NONE:
      case Opcode::NEWTRUE:
      case Opcode::NEWFALSE:
      case Opcode::EMPTY_SET:
        return push({});
      case Opcode::BINFLOAT:
        return push_other(8);
      case Opcode::SHORT_BINBYTES:
        return push_other(read_number(1));
      case Opcode::BINBYTES:
      case Opcode::LONG4:
        return push_other(read_number(4));
      case Opcode::BINBYTES8:
        return push_other(read_number(8));
      case Opcode::BININT1:
        return push({Pickled::kInteger, read_number(1)});
      case Opcode::BININT2:
        return push({Pickled::kInteger, read_number(2)});
      case Opcode::BININT:
        return push_signed(4);
      case Opcode::LONG1:
        return push_signed(read_number(1));
      case Opcode::SHORT_BINUNICODE:
        return push_string(read_number(1));
      case Opcode::BINUNICODE:
        return push_string(read_number(4));
      case Opcode::BINUNICODE8:
        return push_string(read_number(8));
      case Opcode::EMPTY_DICT:
        return push({Pickled::kDict});
      case Opcode::EMPTY_LIST:
      case Opcode::EMPTY_TUPLE:
        return push_holder(Pickled::kSequence, {});
      case Opcode::TUPLE1:
        return push_holder(Pickled::kSequence, pop(1));
      case Opcode::TUPLE2:
        return push_holder(Pickled::kSequence, pop(2));
      case Opcode::TUPLE3:
        return push_holder(Pickled::kSequence, pop(3));
      case Opcode::TUPLE:
      case Opcode::FROZENSET:
        return push_holder(Pickled::kSequence, pop_to_mark());
      case Opcode::APPEND:
        return append(pop(1));
      case Opcode::APPENDS:
      case Opcode::ADDITEMS:
        return append(pop_to_mark());
      case Opcode::SETITEM:
        return set_items(pop(2));
      case Opcode::SETITEMS:
        return set_items(pop_to_mark());
      case Opcode::BINPUT:
        return remember(read_number(1));
      case Opcode::LONG_BINPUT:
        return remember(read_number(4));
      case Opcode::MEMOIZE:
        return remember(std::ssize(memo_));
      case Opcode::BINGET:
        return recall(read_number(1));
      case Opcode::LONG_BINGET:
        return recall(read_number(4));
      // An object's attributes are dropped: no tensor or dict needs them.
      case Opcode::BUILD: {
        const Pickled* state = pop(1)[0];
        top().state = state;
        return;
      }
      case Opcode::POP:
        pop(1);
        return;
      case Opcode::POP_MARK:
        pop_to_mark();
        return;
      case Opcode::GLOBAL:
        push_line();
        push_line();
        [[fallthrough]];
      case Opcode::STACK_GLOBAL:
        return push_holder(Pickled::kGlobal, pop(2));
      case Opcode::BINPERSID:
        return push_holder(Pickled::kPersistent, pop(1));
      case Opcode::REDUCE:
      case Opcode::NEWOBJ:
        return push_holder(Pickled::kCall, pop(2));
      case Opcode::NEWOBJ_EX:
        return push_holder(Pickled::kCall, pop(3));
      default:
        TORCH_CHECK(false, "its pickle uses the unsupported opcode ",
                    static_cast<int>(static_cast<std::uint8_t>(opcode)));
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
