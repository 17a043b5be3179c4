// Artefacts on disk, in Python's folder. As there, entries carry a checksum and are renamed into place.
//
// An index, named by the model's structure and the settings, says what else the artefacts for it depend on: the GPU,
// and the values of inputs that set-up has built in. Those and the constants name each artefact.
#pragma once
#include <set>

#include "compiler.h"
#include "cuda.h"

namespace caspar::detail {

inline bool JitIsDisabled() {
  std::string word;
  std::istringstream(Environment("CASPAR_JIT_DISABLE")) >> word;
  for (char &c : word) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return !(word.empty() || word == "0" || word == "false" || word == "no" || word == "off");
}

class Cache {
 public:
  // The artefact, which is compiled if need be. One that is `optional` is null if it cannot be.
  static ArtefactPtr Obtain(const Request &request, bool optional) {
    Cache cache(request);
    const bool disabled = JitIsDisabled();
    const fs::path compiler = disabled ? fs::path() : FindCompiler();
    if (ArtefactPtr found = cache.Find(compiler)) return found;
    if (!compiler.empty()) return cache.Store(Compile(compiler, request), compiler);
    if (optional) return nullptr;
    throw Failure("This model is not in the cache " + cache.folder_.string() + " with these sizes, indices and settings, and " +
                  (disabled ? "CASPAR_JIT_DISABLE is set" : "the command `caspar` was not found. Put it on the PATH, or name it in CASPAR_COMPILER"));
  }

 private:
  // The artefacts of one structure that are kept: the latest few, and more while they fit in so many bytes.
  static constexpr std::size_t kAlwaysKept = 8, kKeptBytes = 1 << 28;
  // Those that stay loaded after their solvers have gone.
  static constexpr std::size_t kMostLoaded = 16, kLoadedBytes = 1 << 26;

  explicit Cache(const Request &request) : request_(request), folder_(Environment("CASPAR_CACHE_DIR")) {
    static const std::string processor = Processor();
    if (folder_.empty()) folder_ = UserCache();
    Hash key = request.model.structure;
    key.Add(kLayout).Add(processor).Add(request.settings).Add(request.variant);
    const std::string file = Environment("CASPAR_CONFIG");
    key.Add(ReadFile(file.empty() ? "caspar.yaml" : file));
    for (const std::string &setting : SettingsInEnvironment()) key.Add(setting);
    index_ = key.Hex();

    std::istringstream index(Read(index_));
    std::size_t count = 0, input = 0;
    index >> wants_gpu_ >> count;
    while (count-- && index >> input) built_in_.insert(input);
    for (std::string name; index >> name;) names_.push_back(name);
  }

  static std::set<std::string> SettingsInEnvironment() {
    static const std::set<std::string_view> others{"CASPAR_CACHE_DIR", "CASPAR_COMPILER", "CASPAR_CONFIG", "CASPAR_JIT_DISABLE"};
    std::set<std::string> settings;
    for (char **entry = EnvironmentEntries(); entry && *entry; ++entry)
      if (const std::string_view text = *entry; text.substr(0, 7) == "CASPAR_" && !others.count(text.substr(0, text.find('='))))
        settings.emplace(text);
    return settings;
  }

  std::string Name() const {
    Hash key = request_.model.constants;
    key.Add(index_);
    for (std::size_t input : built_in_) {
      const std::vector<double> &values = request_.values.inputs.at(input)->values();
      key.Add(input).Add(values.data(), values.size() * sizeof(double));
    }
    if (const Driver *driver = wants_gpu_ ? Driver::Find() : nullptr) key.Add(driver->fingerprint.data(), driver->fingerprint.size() * sizeof(int));
    return key.Hex();
  }

  // It changes when Caspar is installed anew. If the GPU went unused, any new package may be the one that was missing.
  static std::string Stamp(const Artefact &artefact, const fs::path &compiler) {
    const fs::path package(artefact.Text("installation"));
    const bool fell_back = artefact.Number("wants_gpu") && !artefact.Has("gpu") && Driver::Find();
    std::error_code missing;
    Hash stamp;
    for (const fs::path &path : {compiler, package / "__init__.py", fell_back ? package.parent_path() : compiler})
      stamp.Add(static_cast<std::uint64_t>(fs::last_write_time(path, missing).time_since_epoch().count()));
    return stamp.Hex();
  }

  // With no compiler to make a newer one, any artefact will do.
  ArtefactPtr Find(const fs::path &compiler) const {
    const std::string name = Name();
    Stored found = Loaded(name);
    if (!found.artefact) {
      std::string bytes = Read(name);
      if (bytes.size() <= Hash::kLength) return nullptr;
      found.stamp = bytes.substr(bytes.size() - Hash::kLength), bytes.resize(bytes.size() - Hash::kLength);
      found.artefact = std::make_shared<Artefact>(std::move(bytes));
      Loaded(name, &found);
    }
    return compiler.empty() || found.stamp == Stamp(*found.artefact, compiler) ? found.artefact : nullptr;
  }

  ArtefactPtr Store(ArtefactPtr artefact, const fs::path &compiler) {
    wants_gpu_ |= artefact->Number("wants_gpu") != 0;
    for (Wide input : artefact->Rows<Wide>("built_in")) built_in_.insert(static_cast<std::size_t>(input));
    const Stored stored{Name(), artefact, Stamp(*artefact, compiler)};
    Loaded(stored.name, &stored);
    names_.erase(std::remove(names_.begin(), names_.end(), stored.name), names_.end());
    names_.insert(names_.begin(), stored.name);
    std::string index = std::to_string(wants_gpu_) + " " + std::to_string(built_in_.size());
    for (std::size_t input : built_in_) index += " " + std::to_string(input);
    try {
      fs::create_directories(folder_);
      for (const std::size_t most = std::max(kAlwaysKept, kKeptBytes / artefact->bytes().size()); names_.size() > most; names_.pop_back()) fs::remove(Path(names_.back()));
      for (const std::string &name : names_) index += " " + name;
      Write(stored.name, artefact->bytes() + stored.stamp), Write(index_, index);
    } catch (const std::runtime_error &error) {
      std::fprintf(stderr, "caspar: the solver is not being cached: %s\n", error.what());
    }
    return artefact;
  }

  struct Stored {
    std::string name;
    ArtefactPtr artefact;
    std::string stamp;
  };

  // The artefacts that this process has used last, which may take a new one.
  static Stored Loaded(const std::string &name, const Stored *added = nullptr) {
    static std::mutex mutex;
    static std::vector<Stored> latest;
    const std::lock_guard<std::mutex> lock(mutex);
    Stored found{name, nullptr, ""};
    const auto at = std::find_if(latest.begin(), latest.end(), [&](const Stored &stored) { return stored.name == name; });
    if (at != latest.end()) found = *at, latest.erase(at);
    if (added) found = *added;
    if (found.artefact) latest.insert(latest.begin(), found);
    std::size_t kept = 0;
    for (std::size_t bytes = 0; kept < latest.size() && kept < kMostLoaded && (bytes += latest[kept].artefact->bytes().size()) <= kLoadedBytes;) ++kept;
    latest.resize(kept);
    return found;
  }

  fs::path Path(const std::string &name) const { return folder_ / (name + ".artefact"); }

  // It is empty if the entry is missing or damaged.
  std::string Read(const std::string &name) const {
    std::string bytes = ReadFile(Path(name));
    const std::size_t length = bytes.size() - std::min(bytes.size(), Hash::kLength);
    const bool sound = bytes.compare(length, Hash::kLength, Hash().Add(bytes.data(), length).Hex()) == 0;
    bytes.resize(sound ? length : 0);
    return bytes;
  }

  void Write(const std::string &name, const std::string &bytes) const {
    const ScratchFolder aside(folder_);
    WriteFile(aside.path() / "entry", {bytes, Hash().Add(bytes).Hex()});
    fs::rename(aside.path() / "entry", Path(name));
  }

  const Request &request_;
  fs::path folder_;
  std::string index_;
  bool wants_gpu_ = false;
  std::set<std::size_t> built_in_;
  std::vector<std::string> names_;
};

}  // namespace caspar::detail
