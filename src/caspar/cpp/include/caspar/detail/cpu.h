// An artefact on the processor: a library for each unit, and one table of their frames.
#pragma once
#include <deque>

#include "artefact.h"

namespace caspar::detail {

// OpenBLAS has threads of its own, so it is never unloaded.
class Blas {
 public:
  static Blas &Of(const Artefact &artefact) {
    static Blas *const blas = new Blas(artefact);
    return *blas;
  }

  // Generated code sets it to one thread. Under conda the program may use the same library, so that is undone.
  void lock() {
    const std::lock_guard<std::mutex> turn(mutex_);
    if (!solves_++) threads_ = get_threads_();
  }
  void unlock() {
    const std::lock_guard<std::mutex> turn(mutex_);
    if (!--solves_) reinterpret_cast<void (*)(int)>(addresses[0])(threads_);
  }

  std::vector<void *> addresses;

 private:
  explicit Blas(const Artefact &artefact) : library_(fs::path(artefact.Text("blas"))) {
    std::vector<std::string> names = artefact.Words("blas functions");
    for (const std::string &name : names) addresses.push_back(library_.Get(name));
    get_threads_ = library_.Get<int()>(names[0].replace(names[0].find("_set_"), 5, "_get_"));
  }

  Library library_;
  int (*get_threads_)();
  std::mutex mutex_;
  int solves_ = 0, threads_ = 1;
};

class CpuCode : public Code {
 public:
  // From private copies, as a mapped library that someone truncates in the cache would crash the process.
  explicit CpuCode(const Artefact &artefact) : folder_(fs::temp_directory_path()) {
    for (std::string_view binary : artefact.Binaries()) {
      const fs::path path = folder_.path() / ("unit" + std::to_string(libraries_.size()) + ".dll");
      WriteFile(path, {binary});
      libraries_.emplace_back(path);
    }
    folder_.Remove();  // Windows keeps them until they are unloaded
    const Wide *owner = artefact.Rows<Wide>("function owners").begin();
    for (const std::string &name : artefact.Words("function names")) functions.push_back(libraries_[static_cast<std::size_t>(*owner++)].Get(name));
    run = libraries_.back().Get<void(const Wide *, int)>("run");
    if (artefact.Has("blas")) blas = &Blas::Of(artefact), libraries_.front().Get<void(const void *)>("use_library")(blas->addresses.data());
  }

  std::vector<void *> functions;
  void (*run)(const Wide *frame, int threads);
  Blas *blas = nullptr;

 private:
  ScratchFolder folder_;
  std::deque<Library> libraries_;
};

class Cpu : public Device {
 public:
  explicit Cpu(const Artefact &artefact)
      : code_(artefact.Loaded<CpuCode>()),
        block_(std::calloc(static_cast<std::size_t>(artefact.Number("bytes")) + kAlignment, 1), std::free),
        frames_(artefact.Rows<Word>("words").count),
        threads_(artefact.Number("threads") ? static_cast<int>(artefact.Number("threads")) : Cores()) {
    if (!block_) throw Failure("The host is out of memory: the problem needs " + std::to_string(artefact.Number("bytes")) + " bytes");
    memory_ = static_cast<char *>(block_.get()) + (kAlignment - reinterpret_cast<std::uintptr_t>(block_.get()) % kAlignment);
    Wide *frame = frames_.data();
    for (const auto &[kind, value] : artefact.Rows<Word>("words")) {
      const void *pointer = kind == kAddress ? static_cast<void *>(memory_ + value)
                            : kind == kCallee ? frames_.data() + value
                            : kind == kFunction ? code_.functions[static_cast<std::size_t>(value)] : nullptr;
      *frame++ = pointer ? static_cast<Wide>(reinterpret_cast<std::uintptr_t>(pointer)) : value;
      if (kind == kFunction) main_ = frame;
    }
  }

  void Write(Wide place, const void *from, Wide bytes) override { std::memcpy(memory_ + place, from, static_cast<std::size_t>(bytes)); }
  void Read(Wide place, void *to, Wide bytes) override { std::memcpy(to, memory_ + place, static_cast<std::size_t>(bytes)); }
  void Launch() override {
    const auto in_use = code_.blas ? std::unique_lock<Blas>(*code_.blas) : std::unique_lock<Blas>();
    code_.run(main_, threads_);
  }

 private:
  static constexpr std::size_t kAlignment = 256;

  const CpuCode &code_;
  std::unique_ptr<void, void (*)(void *)> block_;
  char *memory_ = nullptr;
  std::vector<Wide> frames_;
  const Wide *main_ = nullptr;
  int threads_;
};

}  // namespace caspar::detail
