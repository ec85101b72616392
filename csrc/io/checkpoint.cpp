#include <fcntl.h>
#include <sys/stat.h>
#include <torch/csrc/jit/serialization/pickler.h>
#include <torchqrnn/nn/rnn.h>
#include <unistd.h>

#include <fstream>
#include <random>

#include "io/reader.h"

namespace torchqrnn {
namespace {

using detail::kQuasiMarker;
using detail::StoredStateDict;

std::string last_system_error() {
  return std::generic_category().message(errno);
}

/// Closes the file too.
bool write_all(const std::string& bytes, std::FILE* file, bool to_disk) {
  const bool written = std::fwrite(bytes.data(), 1, bytes.size(), file) == bytes.size() &&
                       std::fflush(file) == 0 && (!to_disk || fsync(fileno(file)) == 0);
  return std::fclose(file) == 0 && written;
}

/// Writes a file beside `target`, and renames it. It takes over the `old` file's owner and mode.
bool replace_file(const std::string& bytes, const std::filesystem::path& target,
                  const struct stat* old) {
  const std::string temporary = c10::str(target.string(), ".", std::random_device()(), ".tmp");
  // Nobody else may open the new file before it has the old one's mode.
  const int descriptor = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC,
                              old != nullptr ? 0600 : 0666);
  if (descriptor < 0) {
    return false;
  }
  if (old != nullptr) {
    // Only root may give a file away, and some file systems have no modes. The weights matter more.
    std::ignore = fchown(descriptor, old->st_uid, old->st_gid) == 0 ||
                  fchown(descriptor, static_cast<uid_t>(-1), old->st_gid) == 0;
    std::ignore = fchmod(descriptor, old->st_mode & 07777);
  }
  std::FILE* file = fdopen(descriptor, "wb");
  if (file != nullptr && write_all(bytes, file, /*to_disk=*/true) &&
      std::rename(temporary.c_str(), target.c_str()) == 0) {
    return true;
  }
  const int reason = errno;
  unlink(temporary.c_str());
  errno = reason;
  return false;
}

/// Ends as `torch.save` would: through links, and with the file's owner and mode unchanged.
void write_file(const std::string& bytes, const std::filesystem::path& path) {
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  bool written = false;
  // A rename would replace a device, a pipe or a dangling link, and cut off a file's other names.
  if (exists ? !S_ISREG(old.st_mode) || old.st_nlink > 1 : lstat(path.c_str(), &old) == 0) {
    std::FILE* file = std::fopen(path.c_str(), "wb");
    written = file != nullptr && write_all(bytes, file, /*to_disk=*/false);
  } else if (exists) {
    written = access(path.c_str(), W_OK) == 0 && replace_file(bytes, canonical(path), &old);
  } else {
    written = replace_file(bytes, path, nullptr);
  }
  TORCH_CHECK(written, "cannot write ", path.string(), ": ", last_system_error());
}

/// torch::pickle_save would tag the dict with a call that `weights_only=True` refuses.
std::string serialize(const c10::Dict<std::string, at::Tensor>& entries) {
  std::string pickle;
  torch::jit::Pickler pickler(
      [&](const char* bytes, std::size_t size) { pickle.append(bytes, size); }, nullptr, nullptr,
      nullptr, nullptr, /*tag_aggregates=*/false);
  pickler.protocol();
  pickler.pushIValue(entries);
  pickler.stop();

  std::string file;
  caffe2::serialize::PyTorchStreamWriter archive([&](const void* bytes, std::size_t size) {
    file.append(static_cast<const char*>(bytes), size);
    return size;
  });
  archive.writeRecord("data.pkl", pickle.data(), pickle.size());
  std::size_t key = 0;
  for (const at::Tensor& tensor : pickler.tensorData()) {
    archive.writeRecord(c10::str("data/", key++), tensor.const_data_ptr(), tensor.nbytes());
  }
  archive.writeEndOfFile();
  return file;
}

/// For a tensor that does not fit. Only torch's weight_hh has three times as many rows as columns.
const char* advice(const std::string& key, const at::Tensor& tensor, bool is_expected) {
  if (!key.ends_with("weight_hh_l0") || tensor.dim() != 2) {
    return "";
  }
  if (tensor.size(0) >= 3 * tensor.size(1)) {
    return ": an LSTM's or a GRU's weights cannot be converted, so the layer must be retrained";
  }
  return is_expected ? "" : ": it belongs to a DropInLSTM with two stages";
}

/// A DropInLSTM with two stages has a QuasiLSTM's names and shapes. Refuses the one's weights for
/// the other, in `module` and below, and drops the markers that are read on the way. The rules are
/// those of torchqrnn_cpp/_rnn/checkpoints.py.
void check_kinds(const torch::nn::Module& module, const std::string& prefix,
                 StoredStateDict& stored, const std::string& source) {
  constexpr std::int64_t kQuasiVersion = 2;
  const std::string marker = prefix + kQuasiMarker;
  const bool is_marked = stored.tensors.contains(marker);
  const auto found = stored.versions.find(prefix);
  const std::int64_t version = found == stored.versions.end() ? 0 : found->second;
  const auto is_stored = [&](const std::string& name) {
    return stored.tensors.contains(prefix + name);
  };
  const auto check = [&](bool fits, const char* owner) {
    TORCH_CHECK(fits || std::ranges::none_of(module.named_parameters(false).keys(), is_stored),
                source, " does not fit the module: the weights under '", prefix, "' belong to ",
                owner);
  };
  if (module.as<QuasiLSTM>() != nullptr || module.as<QuasiGRU>() != nullptr) {
    check(is_marked || version != 1,
          "an LSTM, a GRU or a DropInLSTM. They cannot be converted, so the layer must be "
          "retrained. If they are a scripted QuasiLSTM's or QuasiGRU's, save dict(state_dict), "
          "which has no metadata");
    if (is_marked) {
      stored.tensors.erase(marker);
    }
  } else if (module.as<DropInLSTM>() != nullptr) {
    check(!is_marked && version != kQuasiVersion, "a QuasiLSTM or a QuasiGRU");
  }
  for (const auto& child : module.named_children()) {
    check_kinds(*child.value(), prefix + child.key() + ".", stored, source);
  }
}

/// Returns the names that only one side has. Any other mismatch is an error, and those if `strict`.
IncompatibleKeys check_fit(const StateDict& expected, const StateDict& found, bool strict,
                           const std::string& source) {
  IncompatibleKeys keys;
  std::ostringstream problems;
  for (const auto& entry : found) {
    const at::Tensor* target = expected.find(entry.key());
    if (target == nullptr) {
      keys.unexpected_keys.push_back(entry.key());
      if (strict) {
        problems << "\n  unexpected key '" << entry.key() << "'"
                 << advice(entry.key(), *entry, false);
      }
    } else if (!entry->defined()) {
      problems << "\n  '" << entry.key() << "' is not a tensor";
    } else if (entry->sizes() != target->sizes()) {
      problems << "\n  '" << entry.key() << "' must have shape " << target->sizes() << ", got "
               << entry->sizes() << advice(entry.key(), *entry, true);
    } else if (entry->is_floating_point() != target->is_floating_point() ||
               entry->is_complex() != target->is_complex()) {
      problems << "\n  '" << entry.key() << "' must have a dtype like " << target->dtype()
               << ", got " << entry->dtype();
    }
  }
  for (const auto& entry : expected) {
    if (!found.contains(entry.key())) {
      keys.missing_keys.push_back(entry.key());
      if (strict) {
        problems << "\n  missing key '" << entry.key() << "'";
      }
    }
  }
  TORCH_CHECK(problems.view().empty(), source, " does not fit the module:", problems.str());
  return keys;
}

IncompatibleKeys load_checked(torch::nn::Module& module, StoredStateDict stored, bool strict,
                              const std::string& source) {
  check_kinds(module, "", stored, source);
  const StateDict& tensors = stored.tensors;
  const StateDict targets = state_dict(module);
  IncompatibleKeys keys = check_fit(targets, tensors, strict, source);
  const at::NoGradGuard no_grad;
  for (const auto& target : targets) {
    if (const at::Tensor* values = tensors.find(target.key())) {
      target->copy_(*values);
    }
  }
  return keys;
}

StoredStateDict read_file(const std::filesystem::path& path, const LoadOptions& options) {
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(path, error);
  TORCH_CHECK(!error, "cannot read ", path.string(), ": ", error.message());
  std::string bytes(size, '\0');
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file.read(bytes.data(), std::ssize(bytes)), "cannot read ", path.string(), ": ",
              last_system_error());
  std::string reason;
  try {
    return detail::read_state_dict(bytes, options);
  } catch (const c10::Error& failure) {
    reason = failure.msg();
  } catch (const std::exception& failure) {
    reason = failure.what();
  }
  TORCH_CHECK(false, "cannot load a state dict from ", path.string(), ": ", reason);
}

void collect(torch::serialize::InputArchive& archive, const std::string& prefix,
             StateDict& tensors) {
  for (const std::string& key : archive.keys()) {
    c10::IValue value;
    if (torch::serialize::InputArchive child; archive.try_read(key, child)) {
      collect(child, prefix + key + ".", tensors);
    } else if (archive.try_read(key, value) && value.isTensor() && value.toTensor().defined()) {
      tensors.insert(prefix + key, value.toTensor());
    }
  }
}

}  // namespace

void detail::check_archive(const torch::nn::Module& module,
                           torch::serialize::InputArchive& archive) {
  const StateDict parameters = module.named_parameters();
  // An archive has no metadata, but a QuasiLSTM's or a QuasiGRU's always has the marker.
  StoredStateDict stored{.tensors = StateDict(), .versions = {{"", 1}}};
  collect(archive, "", stored.tensors);
  check_kinds(module, "", stored, "the archive");
  // An archive may hold more than the module, such as an epoch.
  StateDict found;
  for (const auto& entry : stored.tensors) {
    if (parameters.contains(entry.key()) || entry.key() == "weight_hh_l0") {
      found.insert(entry.key(), entry.value());
    }
  }
  check_fit(parameters, found, /*strict=*/true, "the archive");
}

StateDict state_dict(const torch::nn::Module& module) {
  StateDict tensors;
  for (const StateDict& group : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& entry : group) {
      tensors.insert(entry.key(), entry->detach());
    }
  }
  return tensors;
}

StateDict load_tensors(const std::filesystem::path& path) {
  return read_file(path, {}).tensors;
}

StateDict load_tensors(const std::filesystem::path& path, const LoadOptions& options) {
  StateDict tensors;
  for (const auto& entry : read_file(path, options).tensors) {
    if (entry->defined()) {
      tensors.insert(entry.key(), *entry);
    }
  }
  return tensors;
}

void save_tensors(const StateDict& tensors, const std::filesystem::path& path) {
  c10::Dict<std::string, at::Tensor> entries;
  for (const auto& entry : tensors) {
    TORCH_CHECK(entry->is_quantized() || detail::has_storage_class(entry->scalar_type()),
                "cannot write '", entry.key(), "' to ", path.string(), ": its dtype ",
                entry->scalar_type(), " has no storage class in torch. Convert it, or view it as ",
                "integers of its size");
    // A view would bring its whole storage along.
    entries.insert(entry.key(),
                   entry->detach().to(at::TensorOptions(at::kCPU).dtype(entry->dtype()), false,
                                      /*copy=*/true, at::MemoryFormat::Contiguous));
  }
  write_file(serialize(entries), path);
}

void load_state_dict(torch::nn::Module& module, const StateDict& tensors) {
  load_checked(module, {tensors}, /*strict=*/true, "the state dict");
}

void load_state_dict(torch::nn::Module& module, const std::filesystem::path& path) {
  load_state_dict(module, path, {});
}

IncompatibleKeys load_state_dict(torch::nn::Module& module, const std::filesystem::path& path,
                                 const LoadOptions& options) {
  return load_checked(module, read_file(path, options), options.strict(), path.string());
}

void save_state_dict(const torch::nn::Module& module, const std::filesystem::path& path) {
  save_tensors(state_dict(module), path);
}

}  // namespace torchqrnn
