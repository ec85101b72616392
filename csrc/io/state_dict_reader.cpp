// A pickle machine that can build containers, numbers, strings and tensors, and nothing else.
#include "io/state_dict_reader.h"

#include <cstring>
#include <deque>
#include <map>
#include <unordered_map>

#include "io/tensor_archive.h"

namespace torchqrnn::detail {
namespace {

enum class Opcode : std::uint8_t {
  Mark = '(',
  Stop = '.',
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
  EmptyTuple = ')',
  Protocol = 0x80,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  True = 0x88,
  False = 0x89,
  Long = 0x8A,
  String1 = 0x8C,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
};

struct Object {
  enum Kind : std::uint8_t { kOther, kInteger, kString, kGlobal, kSequence, kDict, kTensor };

  Kind kind = kOther;
  std::int64_t integer = 0;
  std::string text = {};
  std::vector<Object*> items = {};  ///< A dict's keys and values alternate.
  at::Tensor tensor = {};

  const Object& expect(Kind wanted) const {
    TORCH_CHECK(kind == wanted, "its pickle holds an object of the wrong kind");
    return *this;
  }

  const Object& item(std::size_t index, Kind wanted) const {
    TORCH_CHECK(index < items.size(), "its pickle holds a tuple that is too short");
    return items[index]->expect(wanted);
  }

  std::vector<std::int64_t> integers() const {
    std::vector<std::int64_t> values;
    values.reserve(items.size());
    for (const Object* entry : items) {
      values.push_back(entry->expect(kInteger).integer);
    }
    return values;
  }
};

const std::map<std::string, at::ScalarType> kStorageTypes{
    {"torch.FloatStorage", at::kFloat}, {"torch.DoubleStorage", at::kDouble},
    {"torch.HalfStorage", at::kHalf},   {"torch.BFloat16Storage", at::kBFloat16},
    {"torch.LongStorage", at::kLong},   {"torch.IntStorage", at::kInt},
    {"torch.ShortStorage", at::kShort}, {"torch.CharStorage", at::kChar},
    {"torch.ByteStorage", at::kByte},   {"torch.BoolStorage", at::kBool}};
constexpr std::string_view kOrderedDict = "collections.OrderedDict";
constexpr std::string_view kRebuildTensor = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kRebuildParameter = "torch._utils._rebuild_parameter";

class PickleMachine {
 public:
  explicit PickleMachine(std::string_view file)
      : archive_(file), program_(archive_.record("data.pkl")) {}

  const Object& run() {
    for (;;) {
      const auto opcode = static_cast<Opcode>(read_number(1));
      if (opcode == Opcode::Stop) {
        return *pop(1)[0];
      }
      step(opcode);
    }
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
        marks_.push_back(stack_.size());
        return;
      case Opcode::Float:
        read(8);
        return push({});
      case Opcode::None:
      case Opcode::True:
      case Opcode::False:
        return push({});
      case Opcode::Int1:
        return push({Object::kInteger, read_number(1)});
      case Opcode::Int2:
        return push({Object::kInteger, read_number(2)});
      case Opcode::Int4:
        return push({Object::kInteger, read_signed(4)});
      case Opcode::Long:
        return push({Object::kInteger, read_signed(read_number(1))});
      case Opcode::String1:
        return push({Object::kString, 0, std::string(read(read_number(1)))});
      case Opcode::String4:
        return push({Object::kString, 0, std::string(read(read_number(4)))});
      case Opcode::EmptyDict:
        return push({Object::kDict});
      case Opcode::EmptyList:
      case Opcode::EmptyTuple:
        return push({Object::kSequence});
      case Opcode::Tuple1:
        return push({Object::kSequence, 0, {}, pop(1)});
      case Opcode::Tuple2:
        return push({Object::kSequence, 0, {}, pop(2)});
      case Opcode::Tuple3:
        return push({Object::kSequence, 0, {}, pop(3)});
      case Opcode::Tuple:
        return push({Object::kSequence, 0, {}, pop_to_mark()});
      case Opcode::Append:
        return extend(Object::kSequence, pop(1));
      case Opcode::Appends:
        return extend(Object::kSequence, pop_to_mark());
      case Opcode::SetItem:
        return extend(Object::kDict, pop(2));
      case Opcode::SetItems:
        return extend(Object::kDict, pop_to_mark());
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
      // Only a state dict's version numbers arrive this way.
      case Opcode::Build:
        pop(1);
        return;
      case Opcode::Global: {
        const std::string module = read_line();
        return push_global(module + "." + read_line());
      }
      case Opcode::StackGlobal: {
        const std::vector<Object*> names = pop(2);
        return push_global(names[0]->text + "." + names[1]->text);
      }
      case Opcode::PersistentId:
        return push_storage(*pop(1)[0]);
      case Opcode::Reduce: {
        const std::vector<Object*> call = pop(2);
        return reduce(call[0]->expect(Object::kGlobal).text, call[1]->expect(Object::kSequence));
      }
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
    TORCH_CHECK(count <= sizeof(std::int64_t), "its pickle holds a number that is too large");
    std::int64_t value = 0;
    read(count).copy(reinterpret_cast<char*>(&value), count);
    return value;
  }

  std::int64_t read_signed(std::size_t count) {
    const std::int64_t value = read_number(count);
    const std::size_t spare_bits = count == 0 ? 0 : 64 - 8 * count;
    return (value << spare_bits) >> spare_bits;
  }

  std::string read_line() {
    std::string line(read(program_.find('\n')));
    read(1);
    return line;
  }

  void push(Object object) { stack_.push_back(&objects_.emplace_back(std::move(object))); }

  Object& top() const {
    TORCH_CHECK(!stack_.empty(), "its pickle underflows the stack");
    return *stack_.back();
  }

  std::vector<Object*> pop(std::size_t count) {
    TORCH_CHECK(count <= stack_.size(), "its pickle underflows the stack");
    std::vector<Object*> popped(stack_.end() - static_cast<std::ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return popped;
  }

  std::vector<Object*> pop_to_mark() {
    TORCH_CHECK(!marks_.empty() && marks_.back() <= stack_.size(), "its pickle lacks a mark");
    const std::size_t count = stack_.size() - marks_.back();
    marks_.pop_back();
    return pop(count);
  }

  void extend(Object::Kind kind, const std::vector<Object*>& items) {
    top().expect(kind);
    top().items.insert(top().items.end(), items.begin(), items.end());
  }

  void remember(std::int64_t key) { memo_[key] = &top(); }

  void recall(std::int64_t key) {
    TORCH_CHECK(memo_.contains(key), "its pickle refers to an object that it never made");
    stack_.push_back(memo_[key]);
  }

  void push_global(const std::string& name) {
    TORCH_CHECK(kStorageTypes.contains(name) || name == kOrderedDict || name == kRebuildTensor ||
                    name == kRebuildParameter,
                "it names '", name, "'. Save model.state_dict(), not the model");
    push({Object::kGlobal, 0, name});
  }

  /// The id is ("storage", type, record, device, size).
  void push_storage(const Object& id) {
    const auto type = kStorageTypes.find(id.item(1, Object::kGlobal).text);
    TORCH_CHECK(type != kStorageTypes.end(), "its pickle holds a storage of no known type");
    const std::string& key = id.item(2, Object::kString).text;
    at::Tensor& bytes = storages_[key];
    if (!bytes.defined()) {
      const std::string_view record = archive_.record("data/" + key);
      bytes = at::empty({std::ssize(record)}, at::kByte);
      record.copy(static_cast<char*>(bytes.data_ptr()), record.size());
    }
    const at::ScalarType dtype = type->second;
    push({Object::kTensor,
          0,
          {},
          {},
          bytes.numel() == 0   ? at::empty({0}, dtype)
          : dtype == at::kBool ? bytes.ne(0)
                               : bytes.view(dtype)});
  }

  void reduce(const std::string& function, const Object& arguments) {
    if (function == kOrderedDict && arguments.items.empty()) {
      return push({Object::kDict});
    }
    at::Tensor tensor = arguments.item(0, Object::kTensor).tensor;
    if (function != kRebuildParameter) {
      // A seventh argument would mark the tensor as negated or conjugated.
      TORCH_CHECK(function == kRebuildTensor && arguments.items.size() <= 6,
                  "its pickle makes an unsupported call to ", function);
      // This checks the view against the bounds of the storage.
      tensor = tensor.as_strided(arguments.item(2, Object::kSequence).integers(),
                                 arguments.item(3, Object::kSequence).integers(),
                                 arguments.item(1, Object::kInteger).integer);
    }
    push({Object::kTensor, 0, {}, {}, tensor});
  }

  TensorArchive archive_;
  std::string_view program_;
  std::deque<Object> objects_;  ///< Owns them all, so that cycles and deep nesting do no harm.
  std::vector<Object*> stack_;
  std::vector<std::size_t> marks_;
  std::unordered_map<std::int64_t, Object*> memo_;
  std::unordered_map<std::string, at::Tensor> storages_;
};

}  // namespace

StateDict read_state_dict(std::string_view file) {
  PickleMachine machine(file);
  const Object& root = machine.run();
  TORCH_CHECK(root.kind == Object::kDict && root.items.size() % 2 == 0, "it holds no dict");
  StateDict tensors;
  for (std::size_t index = 0; index < root.items.size(); index += 2) {
    const std::string& key = root.item(index, Object::kString).text;
    const Object& value = *root.items[index + 1];
    TORCH_CHECK(value.kind == Object::kTensor, "'", key, "' is not a tensor");
    tensors.insert(key, value.tensor);
  }
  return tensors;
}

}  // namespace torchqrnn::detail
