// The writer of the saved format, version 2. docs/saved-format.md specifies it.
#pragma once
#include <filesystem>
#include <fstream>
#include <sstream>

#include "../config.h"
#include "model.h"

namespace caspar::detail {

inline std::string Json(std::string_view text) {
  std::string out = "\"";
  for (char c : text) {
    if (c == '"' || c == '\\' || (c >= 0 && c < 32)) out += {'\\', 'u', '0', '0', char('0' + c / 16), "0123456789abcdef"[c % 16]};
    else out += c;
  }
  return out + '"';
}

inline std::string Json(double x) {
  if (!IsFinite(x)) return IsNan(x) ? R"({"float":"nan"})" : x > 0 ? R"({"float":"inf"})" : R"({"float":"-inf"})";
  std::ostringstream out;
  out.imbue(std::locale::classic()), out.precision(17);
  out << std::showpoint << std::scientific << x;
  return out.str();
}

inline std::string Json(Place place) { return "[" + Json(place.file) + "," + std::to_string(place.line) + "]"; }

class JsonObject {
 public:
  JsonObject &Add(const char *key, const std::string &json) { return text_ += (text_.empty() ? "" : ",") + Json(key) + ":" + json, *this; }
  JsonObject &AddText(const char *key, std::string_view text) { return Add(key, text.empty() ? "null" : Json(text)); }
  template <class T>
  JsonObject &Add(const char *key, const std::optional<T> &number) {
    if constexpr (std::is_integral_v<T>) return number ? Add(key, std::to_string(*number)) : *this;
    else return number && IsFinite(*number) ? Add(key, Json(*number)) : *this;
  }
  std::string Text() const { return "{" + text_ + "}"; }

 private:
  std::string text_;
};

// The saved `settings`. Limits act at run time, so a request to compile has none.
inline std::string Settings(const SolverConfig &config, const Limits &limits = {}) {
  static const char *const methods[] = {"", "lm", "lbfgs", "trust-region", "interior-point", "sqp", "admm"};
  static const char *const targets[] = {"", "cpu", "cuda"};
  JsonObject options, defaults, settings;
  options.AddText("linear_solver", config.linear_solver).AddText("hessian", config.hessian).Add("threads", config.threads);
  options.Add("history", config.lbfgs_history_size).Add("max_registers", config.max_kernel_registers);
  if (config.memory_pool_size_mb) options.Add("memory_limit", Json(1048576.0 * static_cast<double>(*config.memory_pool_size_mb)));
  defaults.Add("max_iter", limits.max_iter).Add("tol", limits.tol).Add("tol_grad", limits.tol_grad).Add("time_limit", limits.time_limit);
  settings.AddText("target", targets[config.target]).Add("device", config.device_id ? std::to_string(*config.device_id) : "null");
  settings.AddText("dtype", config.dtype).AddText("method", methods[config.algorithm]);
  return settings.Add("options", options.Text()).Add("defaults", defaults.Text()).Text();
}

// Members are stored as they are, and always with ZIP64's wide sizes.
class ZipWriter {
 public:
  explicit ZipWriter(const std::filesystem::path &path) : path_(path), file_(path, std::ios::binary) {}

  void Add(const std::string &name, std::string_view head, std::string_view body = {}) {
    const std::uint64_t size = head.size() + body.size(), crc = ~Crc(Crc(~0u, head), body);
    const std::string shared = Fields({{45, 2}, {0, 6}, {33, 2}, {crc, 4}, {kWide, 8}, {name.size(), 2}});
    directory_ += "PK\1\2" + Fields({{45, 2}}) + shared + Fields({{28, 2}, {0, 2}, {0, 8}, {kWide, 4}}) + name;
    directory_ += Fields({{1, 2}, {24, 2}, {size, 8}, {size, 8}, {written_, 8}});
    Write("PK\3\4" + shared + Fields({{20, 2}}) + name + Fields({{1, 2}, {16, 2}, {size, 8}, {size, 8}}));
    Write(head), Write(body), ++members_;
  }

  void Close() {
    const std::uint64_t start = written_, length = directory_.size();
    Write(directory_);
    Write("PK\6\6" + Fields({{44, 8}, {45, 2}, {45, 2}, {0, 8}, {members_, 8}, {members_, 8}, {length, 8}, {start, 8}}));
    Write("PK\6\7" + Fields({{0, 4}, {start + length, 8}, {1, 4}}));
    Write("PK\5\6" + Fields({{0, 4}, {kWide, 4}, {kWide, 8}, {0, 2}}));
    file_.close();
    if (!file_) throw Failure("Cannot write " + path_.string() + ". Is its folder there, and has the disk room?");
  }

 private:
  static constexpr std::uint64_t kWide = ~std::uint64_t();

  // Each is a value and its number of bytes.
  static std::string Fields(std::initializer_list<std::pair<std::uint64_t, int>> fields) {
    std::string bytes;
    for (const auto &[value, count] : fields)
      for (int k = 0; k < count; ++k) bytes += static_cast<char>(value >> 8 * k & 255);
    return bytes;
  }

  static std::uint32_t Crc(std::uint32_t crc, std::string_view bytes) {
    static const std::vector<std::uint32_t> table = [] {
      std::vector<std::uint32_t> remainders;
      for (std::uint32_t k = 0; k < 256; ++k) {
        remainders.push_back(k);
        for (int bit = 0; bit < 8; ++bit) remainders[k] = remainders[k] >> 1 ^ (remainders[k] & 1) * 0xedb88320;
      }
      return remainders;
    }();
    const std::uint32_t *remainders = table.data();
    for (char c : bytes) crc = remainders[(crc ^ static_cast<unsigned char>(c)) & 255] ^ crc >> 8;
    return crc;
  }

  void Write(std::string_view bytes) { file_.write(bytes.data(), static_cast<std::streamsize>(bytes.size())), written_ += bytes.size(); }

  std::filesystem::path path_;
  std::ofstream file_;
  std::string directory_;
  std::uint64_t written_ = 0, members_ = 0;
};

inline void WriteSaved(const std::filesystem::path &path, const Model &model, const Values &values, const std::string &settings, Place place) {
  ZipWriter zip(path);
  std::size_t files = 0;
  const auto array = [&](const Array &value, bool whole = false) {
    if (value.shape().empty()) return Json(*value.data());
    const std::vector<std::int64_t> integers(value.data(), value.data() + whole * value.size());
    std::string header = "{'descr':'<" + std::string(whole ? "i" : "f") + "8','fortran_order':False,'shape':" + Text(value.shape());
    header.insert(header.size() - 1, ",") += "}\n";
    header = std::string("\x93NUMPY\1\0", 8) + static_cast<char>(header.size() % 256) + static_cast<char>(header.size() / 256) + header;
    const void *numbers = whole ? static_cast<const void *>(integers.data()) : value.data();
    zip.Add(std::to_string(files) + ".npy", header, {static_cast<const char *>(numbers), 8 * value.values().size()});
    return "{\"array\":" + std::to_string(files++) + "}";
  };
  const auto ref = [](std::size_t entry) { return "{\"ref\":" + std::to_string(entry) + "}"; };
  const auto argument = [&](const Model::Argument &arg) { return arg.number ? Json(arg.number->number) : ref(arg.entry); };
  const auto list = [](const auto &items, const auto &spell) {
    std::string text;
    for (const auto &item : items) (text += text.empty() ? "" : ",") += spell(item);
    return "[" + text + "]";
  };
  const auto entry = [&](const Model::Entry &e) {
    const Node &node = *e.node;
    const bool unknown = node.kind == Kind::kVariable;
    std::vector<std::string> args;
    for (const Model::Argument &arg : e.args) {
      const bool unbounded = unknown && arg.number && Json(arg.number->number) == Json(args.empty() ? -kInfinity : kInfinity);
      args.push_back(unbounded ? "null" : argument(arg));
    }
    if (!node.literals.empty()) args.push_back(node.literals);
    if (node.stored) {
      const std::size_t *number = model.Find(&node);
      const ArrayPtr value = !number ? node.stored->Get() : (unknown ? values.start : values.inputs)[*number];
      args.push_back(Json(node.kind == Kind::kData ? Describe(node) : node.stored->name));
      args.push_back(array(*value, node.kind == Kind::kIndices));
    }
    if (unknown) {
      const std::optional<Array> mask = model.Fixed(node);
      args.push_back(mask ? array(*mask) : "null"), args.push_back(node.stored->group ? Json(node.stored->group->name) : "null");
    }
    return "[\"call\"," + Json(node.op) + "," + list(args, [](const std::string &arg) { return arg; }) + "," + Json(node.place) + "]";
  };
  const auto leaf = [&](const Node *node) { return ref(model.PlaceOf(node)); };

  JsonObject index;
  index.AddText("format", "caspar-solver").Add("version", "2").Add("settings", settings).Add("written", Json(place));
  index.Add("objective", argument(model.objective)).Add("sign", std::to_string(model.sign));
  index.Add("constraints", list(model.constraints, [&](std::size_t k) { return "[" + ref(k) + ",null,false]"; }));
  index.Add("variables", list(model.variables, leaf)).Add("inputs", list(model.inputs, leaf)).Add("table", list(model.entries, entry));
  zip.Add("solver.json", index.Text());
  zip.Close();
}

}  // namespace caspar::detail
