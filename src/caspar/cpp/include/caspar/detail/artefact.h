// What the compiler leaves for a model: named sections, which caspar/cpp/artefact.py writes and describes.
#pragma once
#include <map>
#include <memory>
#include <mutex>
#include <sstream>

#include "system.h"

namespace caspar::detail {

using Wide = std::int64_t;

inline constexpr Wide kLayout = 1;

enum WordKind : Wide { kNumber, kAddress, kFunction, kCallee, kHandle, kLaunch, kOnce, kRepeat };
struct Word {
  Wide kind, value;
};
// So many doubles from a byte of the solver's memory on. They are a vector's entries from `entry` on, or those that
// the section "entries" lists from `listed` on.
struct Run {
  Wide place, count, entry, listed;
};
struct Piece {
  Wide place, bytes;
};

template <class T>
struct Table {
  const T *first;
  std::size_t count;

  const T *begin() const { return first; }
  const T *end() const { return first + count; }
  const T &operator[](Wide k) const { return first[k]; }
};

// The binaries, once they are loaded on a device.
struct Code {
  virtual ~Code() = default;
};

class Artefact {
 public:
  explicit Artefact(std::string bytes) : bytes_(std::move(bytes)) {
    for (std::string_view rest = bytes_; !rest.empty();) {
      std::uint64_t lengths[2];
      std::memcpy(lengths, Next(rest, sizeof lengths).data(), sizeof lengths);
      const std::string_view name = Next(rest, lengths[0]);
      sections_[name] = Next(rest, lengths[1]);
    }
    if (!Has("layout") || Number("layout") != kLayout)
      throw Failure("This program was built with the headers of another release than the installed compiler. Build it again");
  }
  Artefact(const Artefact &) = delete;
  Artefact &operator=(const Artefact &) = delete;

  const std::string &bytes() const { return bytes_; }
  bool Has(std::string_view name) const { return sections_.count(name); }
  std::string_view Text(std::string_view name) const { return sections_.at(name); }
  Wide Number(std::string_view name) const { return Rows<Wide>(name)[0]; }

  template <class T>
  Table<T> Rows(std::string_view name) const {
    const std::string_view content = Text(name);
    return {static_cast<const T *>(static_cast<const void *>(content.data())), content.size() / sizeof(T)};
  }

  std::vector<std::string> Words(std::string_view name) const {
    std::vector<std::string> words;
    std::istringstream text{std::string(Text(name))};
    for (std::string word; text >> word;) words.push_back(word);
    return words;
  }

  std::vector<std::string_view> Binaries() const {
    std::vector<std::string_view> binaries;
    for (std::string name; Has(name = "binary " + std::to_string(binaries.size()));) binaries.push_back(Text(name));
    return binaries;
  }

  // All solvers of this artefact share its code.
  template <class DeviceCode>
  const DeviceCode &Loaded() const {
    const std::lock_guard<std::mutex> lock(loading_);
    if (!code_) code_ = std::make_unique<DeviceCode>(*this);
    return static_cast<const DeviceCode &>(*code_);
  }

 private:
  static std::string_view Next(std::string_view &rest, std::uint64_t length) {
    if (length > rest.size() / 8 * 8) throw Failure("The compiler's output is cut short");
    const std::string_view part = rest.substr(0, length);
    rest.remove_prefix((length + 7) / 8 * 8);
    return part;
  }

  std::string bytes_;
  std::map<std::string_view, std::string_view> sections_;
  mutable std::mutex loading_;
  mutable std::unique_ptr<Code> code_;
};

using ArtefactPtr = std::shared_ptr<const Artefact>;

// An artefact's program with a block of memory of its own. Places are bytes within that.
class Device {
 public:
  virtual ~Device() = default;
  virtual void Write(Wide place, const void *from, Wide bytes) = 0;
  virtual void Read(Wide place, void *to, Wide bytes) = 0;
  virtual void Launch() = 0;
};

}  // namespace caspar::detail
