// All that differs among Linux, macOS and Windows: libraries, processes, folders and the processor.
#pragma once
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <thread>
#include <vector>

#include "../error.h"
#include "hash.h"

#ifdef _WIN32
#ifndef NOMINMAX
#define NOMINMAX
#endif
#ifndef WIN32_LEAN_AND_MEAN
#define WIN32_LEAN_AND_MEAN
#endif
#include <windows.h>

#include <random>
#else
#include <dlfcn.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>
#endif
#if defined(__APPLE__)
#include <crt_externs.h>
#elif defined(__linux__)
#include <sched.h>
#include <sys/auxv.h>
#endif
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(_M_X64)
#include <intrin.h>
#endif

namespace caspar::detail {

namespace fs = std::filesystem;

// A variable's value, which is empty if it is not set.
inline std::string Environment(const char *name) {
  const char *value = std::getenv(name);
  return value ? value : "";
}

#if defined(_WIN32)
inline constexpr const char *kCompilerInPrefix = "Scripts/caspar.exe", *kCudaDriver = "nvcuda.dll";
inline constexpr char kPathSeparator = ';';
inline char **EnvironmentEntries() { return _environ; }
inline fs::path UserCache() { return fs::path(Environment("LOCALAPPDATA")) / "caspar" / "caspar" / "Cache"; }
#else
inline constexpr const char *kCompilerInPrefix = "bin/caspar", *kCudaDriver = "libcuda.so.1";
inline constexpr char kPathSeparator = ':';
#if defined(__APPLE__)
inline char **EnvironmentEntries() { return *_NSGetEnviron(); }
inline constexpr const char *kCacheInHome = "Library/Caches";
#else
inline char **EnvironmentEntries() { return environ; }
inline constexpr const char *kCacheInHome = ".cache";
#endif
inline fs::path UserCache() {
  const fs::path chosen = Environment("XDG_CACHE_HOME"), home = Environment("HOME");
  if (chosen.empty() && home.empty()) throw Failure("There is no home folder for the cache. Set CASPAR_CACHE_DIR");
  return (chosen.empty() ? home / kCacheInHome : chosen) / "caspar";
}
#endif

inline int Cores() {
#ifdef __linux__
  cpu_set_t cores;
  if (!sched_getaffinity(0, sizeof cores, &cores)) return CPU_COUNT(&cores);
#endif
  const unsigned count = std::thread::hardware_concurrency();
  return count ? static_cast<int>(count) : 1;
}

// Code is built for this system and this processor's instruction sets, and a cache may be shared among machines.
inline std::string Processor() {
  Hash hash;
  hash.Add(kCompilerInPrefix).Add(sizeof(long));
#if defined(__x86_64__) || defined(_M_X64)
  for (int leaf : {1, 7}) {
    int words[4];
#ifdef __x86_64__
    __cpuid_count(leaf, 0, words[0], words[1], words[2], words[3]);
#else
    __cpuidex(words, leaf, 0);
#endif
    hash.Add(words + (leaf == 1 ? 2 : 1), 2 * sizeof(int));  // the others name the model and the core
  }
#elif defined(__linux__)
  hash.Add(getauxval(AT_HWCAP)).Add(getauxval(AT_HWCAP2));
#endif
#ifdef __APPLE__
  hash.Add("macOS");
#endif
  return hash.Hex();
}

// A shared library. It stays loaded for as long as this lives.
class Library {
 public:
#ifdef _WIN32
  explicit Library(const fs::path &path) : handle_(LoadLibraryExW(path.c_str(), nullptr, path.is_absolute() ? LOAD_WITH_ALTERED_SEARCH_PATH : 0)) {
    if (!handle_) throw Failure("Cannot load " + path.string() + ": error " + std::to_string(GetLastError()));
  }
  ~Library() { FreeLibrary(handle_); }
  void *Address(const std::string &name) const { return reinterpret_cast<void *>(GetProcAddress(handle_, name.c_str())); }
#else
  explicit Library(const fs::path &path) : handle_(dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL)) {
    if (!handle_) throw Failure(std::string("Cannot load a library: ") + dlerror());
  }
  ~Library() { dlclose(handle_); }
  void *Address(const std::string &name) const { return dlsym(handle_, name.c_str()); }
#endif
  Library(const Library &) = delete;
  Library &operator=(const Library &) = delete;

  template <class Function = void>
  Function *Get(const std::string &name) const {
    void *address = Address(name);
    if (!address) throw Failure("A library lacks " + name);
    return reinterpret_cast<Function *>(address);
  }

 private:
#ifdef _WIN32
  HMODULE handle_;
#else
  void *handle_;
#endif
};

// Run `program command folder` to its end. No shell sees any of them.
inline void RunProgram(const fs::path &program, const std::string &command, const fs::path &folder) {
#ifdef _WIN32
  // A path has no quotation marks, and neither of these ends in a backslash.
  std::wstring line = L"\"" + program.wstring() + L"\" " + fs::path(command).wstring() + L" \"" + folder.wstring() + L"\"";
  STARTUPINFOW startup{};
  PROCESS_INFORMATION process{};
  startup.cb = sizeof startup;
  if (!CreateProcessW(program.c_str(), line.data(), nullptr, nullptr, FALSE, 0, nullptr, nullptr, &startup, &process))
    throw Failure("Cannot run " + program.string() + ": error " + std::to_string(GetLastError()));
  WaitForSingleObject(process.hProcess, INFINITE);
  CloseHandle(process.hThread), CloseHandle(process.hProcess);
#else
  std::string words[] = {program.string(), command, folder.string()};
  char *arguments[] = {words[0].data(), words[1].data(), words[2].data(), nullptr};
  pid_t child;
  if (const int error = posix_spawn(&child, arguments[0], nullptr, nullptr, arguments, EnvironmentEntries()))
    throw Failure("Cannot run " + words[0] + ": " + std::generic_category().message(error));
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {}
#endif
}

// A new folder that only this user can enter. It goes, with its files, when this does.
class ScratchFolder {
 public:
  explicit ScratchFolder(const fs::path &parent) {
    std::string name = (fs::absolute(parent) / "caspar-XXXXXX").string();
#ifdef _WIN32
    for (std::random_device random; !fs::create_directory(name += std::to_string(random()));) {}
#else
    if (!mkdtemp(name.data())) throw Failure("Cannot make a folder in " + parent.string() + ": " + std::generic_category().message(errno));
#endif
    path_ = name;
  }
  ScratchFolder(const ScratchFolder &) = delete;
  ScratchFolder &operator=(const ScratchFolder &) = delete;
  ~ScratchFolder() { Remove(); }

  const fs::path &path() const { return path_; }
  void Remove() {
    std::error_code in_use;
    fs::remove_all(path_, in_use);
    if (!in_use) path_.clear();
  }

 private:
  fs::path path_;
};

// It is empty if the file cannot be read.
inline std::string ReadFile(const fs::path &path) {
  std::error_code missing;
  const auto size = fs::file_size(path, missing);
  std::string bytes(missing ? 0 : static_cast<std::size_t>(size), '\0');
  return std::ifstream(path, std::ios::binary).read(bytes.data(), static_cast<std::streamsize>(bytes.size())) ? std::move(bytes) : std::string();
}

inline void WriteFile(const fs::path &path, std::initializer_list<std::string_view> parts) {
  std::ofstream file(path, std::ios::binary);
  for (std::string_view part : parts) file.write(part.data(), static_cast<std::streamsize>(part.size()));
  file.close();
  if (!file) throw Failure("Cannot write " + path.string() + ". Has the disk room?");
}

}  // namespace caspar::detail
