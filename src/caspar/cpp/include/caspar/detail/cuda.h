// An artefact on an NVIDIA GPU, as one graph. The driver is loaded at run time, so a program builds with no toolkit.
#pragma once
#include "artefact.h"

namespace caspar::detail {

class Driver {
 public:
  // It is null if there is no driver or no GPU. CUDA is started by the first call, and stays.
  static const Driver *Find() {
    static const Driver *const driver = []() -> const Driver * {
      try {
        return new Driver;
      } catch (const Failure &) {
        return nullptr;
      }
    }();
    return driver;
  }

  // The arguments must have exactly the driver's types.
  template <class... Arguments>
  int Try(const char *name, Arguments... arguments) const noexcept {
    return reinterpret_cast<int (*)(Arguments...)>(library_.Address(name))(arguments...);
  }
  template <class... Arguments>
  void Call(const char *name, Arguments... arguments) const {
    if (const int status = library_.Get<int(Arguments...)>(name)(arguments...)) {
      const char *cause = nullptr;
      Try("cuGetErrorName", status, &cause);
      throw Failure(std::string("CUDA failed in ") + name + " with " + (cause ? cause : "an unknown error"));
    }
  }

  // The driver's version and the cards' compute capabilities, on which the compiler's output depends.
  std::vector<int> fingerprint;

 private:
  Driver() : library_(kCudaDriver) {
    int count = 0, card = 0;
    Call("cuInit", 0u), Call("cuDeviceGetCount", &count), Call("cuDriverGetVersion", &fingerprint.emplace_back());
    for (int k = 0; k < count; ++k) {
      Call("cuDeviceGet", &card, k);
      for (int attribute : {75, 76}) Call("cuDeviceGetAttribute", &fingerprint.emplace_back(), attribute, card);
    }
  }

  Library library_;
};

// The card's primary context is current while this lives, and then the caller's is again.
class InContext {
 public:
  explicit InContext(void *context) { Driver::Find()->Try("cuCtxPushCurrent_v2", context); }
  InContext(const InContext &) = delete;
  InContext &operator=(const InContext &) = delete;
  ~InContext() {
    void *left;
    Driver::Find()->Try("cuCtxPopCurrent_v2", &left);
  }
};

// Handles of the driver, each with the call that releases it.
class Resources {
 public:
  explicit Resources(void *context) : context_(context) {}
  Resources(const Resources &) = delete;
  Resources &operator=(const Resources &) = delete;
  ~Resources() {
    const InContext scope(context_);
    for (auto held = held_.rbegin(); held != held_.rend(); ++held) Driver::Find()->Try(held->first, held->second);
  }

  template <class... Arguments>
  void *Make(const char *make, const char *release, Arguments... arguments) {
    void *handle = nullptr;
    Driver::Find()->Call(make, &handle, arguments...);
    return held_.emplace_back(release, handle).second;
  }

 private:
  void *context_;
  std::vector<std::pair<const char *, void *>> held_;
};

class CudaCode : public Code {
 public:
  explicit CudaCode(const Artefact &artefact) : context(ContextOf(static_cast<int>(artefact.Number("gpu")))), modules_(context) {
    const InContext scope(context);
    std::vector<void *> modules;
    for (std::string_view binary : artefact.Binaries()) modules.push_back(modules_.Make("cuModuleLoadData", "cuModuleUnload", binary.data()));
    for (const auto &[unit, number] : artefact.Rows<Word>("kernels")) {
      const std::string name = "kernel" + std::to_string(number);
      Driver::Find()->Call("cuModuleGetFunction", &kernels.emplace_back(), modules[static_cast<std::size_t>(unit)], name.c_str());
    }
  }

  void *const context;
  std::vector<void *> kernels;

 private:
  static void *ContextOf(int gpu) {
    int card = 0;
    void *context = nullptr;
    Driver::Find()->Call("cuDeviceGet", &card, gpu), Driver::Find()->Call("cuDevicePrimaryCtxRetain", &context, card);
    return context;
  }

  Resources modules_;
};

class Cuda : public Device {
 public:
  Cuda(const Artefact &artefact, void *stream)
      : driver_(*Driver::Find()), code_(artefact.Loaded<CudaCode>()), words_(artefact.Rows<Word>("words")), held_(code_.context) {
    const InContext scope(code_.context);
    const auto bytes = static_cast<std::size_t>(artefact.Number("bytes"));
    stream_ = stream ? stream : held_.Make("cuStreamCreate", "cuStreamDestroy_v2", kNonBlocking);
    memory_ = reinterpret_cast<Wide>(held_.Make("cuMemAlloc_v2", "cuMemFree_v2", bytes));
    driver_.Call("cuMemsetD8Async", memory_, static_cast<unsigned char>(0), bytes, stream_);
    void *graph = held_.Make("cuGraphCreate", "cuGraphDestroy", 0u);
    for (Wide k = 0; k < artefact.Number("handles"); ++k)
      driver_.Call("cuGraphConditionalHandleCreate", &handles_.emplace_back(), graph, code_.context, 0u, 0u);
    const Table<Step> steps = artefact.Rows<Step>("steps");
    Add(graph, steps.begin(), steps.end());
    graph_ = held_.Make("cuGraphInstantiateWithFlags", "cuGraphExecDestroy", graph, 0ull);
  }

  // The driver has taken its copy of pageable memory when this returns.
  void Write(Wide place, const void *from, Wide bytes) override {
    const InContext scope(code_.context);
    driver_.Call("cuMemcpyHtoDAsync_v2", memory_ + place, from, static_cast<std::size_t>(bytes), stream_);
  }

  void Read(Wide place, void *to, Wide bytes) override {
    const InContext scope(code_.context);
    driver_.Call("cuMemcpyDtoHAsync_v2", to, memory_ + place, static_cast<std::size_t>(bytes), stream_);
    driver_.Call("cuStreamSynchronize", stream_);
  }

  void Launch() override {
    // Graphs with conditional nodes can fail if they run at once.
    static std::mutex turn;
    const std::lock_guard<std::mutex> lock(turn);
    const InContext scope(code_.context);
    driver_.Call("cuGraphLaunch", graph_, stream_), driver_.Call("cuStreamSynchronize", stream_);
  }

 private:
  static constexpr unsigned kNonBlocking = 1;
  static constexpr int kConditionalNode = 13;

  // See LaunchTree.flattened.
  struct Step {
    Wide kind, kernel, grid, block, first, count;
  };
  // The driver's CUDA_KERNEL_NODE_PARAMS, and its CUgraphNodeParams for a conditional node.
  struct KernelNode {
    void *function;
    unsigned grid[3], block[3], shared_bytes;
    void **arguments, **extra;
  };
  struct ConditionalNode {
    int kind, reserved[3];
    Wide handle;
    int repeats;
    unsigned bodies;
    void **body, *context;
    Wide unused[26];
  };

  void Add(void *graph, const Step *step, const Step *end) {
    for (void *last = nullptr, *node = nullptr; step < end; last = node, ++step) {
      const std::size_t after = last != nullptr;
      if (step->kind != kLaunch) {
        ConditionalNode settings{kConditionalNode, {}, handles_[static_cast<std::size_t>(step->first)], step->kind == kRepeat, 1, nullptr, code_.context, {}};
        driver_.Call("cuGraphAddNode_v2", &node, graph, &last, static_cast<void *>(nullptr), after, &settings);
        Add(settings.body[0], step + 1, step + 1 + step->count);
        step += step->count;
        continue;
      }
      std::vector<Wide> values;
      std::vector<void *> pointers;
      for (const auto &[kind, value] : Table<Word>{&words_[step->first], static_cast<std::size_t>(step->count)})
        values.push_back(kind == kAddress ? memory_ + value : kind == kHandle ? handles_[static_cast<std::size_t>(value)] : value);
      for (Wide &value : values) pointers.push_back(&value);
      const KernelNode settings{code_.kernels[static_cast<std::size_t>(step->kernel)], {static_cast<unsigned>(step->grid), 1, 1},
                                {static_cast<unsigned>(step->block), 1, 1}, 0, pointers.data(), nullptr};
      driver_.Call("cuGraphAddKernelNode", &node, graph, &last, after, &settings);
    }
  }

  const Driver &driver_;
  const CudaCode &code_;
  const Table<Word> words_;
  Resources held_;
  void *stream_ = nullptr, *graph_ = nullptr;
  Wide memory_ = 0;
  std::vector<Wide> handles_;
};

}  // namespace caspar::detail
