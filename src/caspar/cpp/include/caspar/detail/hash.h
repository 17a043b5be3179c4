// A hash of 256 bits, for names in the cache and against damage. It is quick, and no defence against an adversary.
#pragma once
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace caspar::detail {

class Hash {
 public:
  static constexpr std::size_t kLength = 64;

  // For a given state it is one-to-one in the word, and the reverse.
  static std::uint64_t Mix(std::uint64_t state, std::uint64_t word) {
    state = (state ^ word) * kOdd;
    return (state ^ state >> 32) * kOdd + 1;
  }

  Hash &Add(std::uint64_t word) {
    const std::uint64_t mixed = Mix(a_, word);
    a_ = b_, b_ = c_, c_ = d_ ^ mixed >> 29, d_ = mixed;
    return *this;
  }

  Hash &Add(const void *bytes, std::size_t count) {
    const char *next = static_cast<const char *>(bytes);
    std::uint64_t w[4], a = a_, b = b_, c = c_, d = d_;
    Add(count);
    // Four chains side by side, written out so that a build without optimisation is quick too.
    for (; count >= sizeof w; count -= sizeof w, next += sizeof w) {
      std::memcpy(w, next, sizeof w);
      a = (a ^ w[0]) * kOdd, b = (b ^ w[1]) * kOdd, c = (c ^ w[2]) * kOdd, d = (d ^ w[3]) * kOdd;
      a = (a ^ a >> 32) * kOdd, b = (b ^ b >> 32) * kOdd, c = (c ^ c >> 32) * kOdd, d = (d ^ d >> 32) * kOdd;
      a ^= a >> 29, b ^= b >> 29, c ^= c >> 29, d ^= d >> 29;
    }
    if (next != bytes) Add(a).Add(b).Add(c).Add(d);
    for (std::size_t taken; count; count -= taken, next += taken) {
      w[0] = 0, taken = count < 8 ? count : 8;
      std::memcpy(w, next, taken);
      Add(w[0]);
    }
    return *this;
  }
  Hash &Add(std::string_view text) { return Add(text.data(), text.size()); }

  std::string Hex() const {
    Hash last = *this;
    for (std::uint64_t round = 0; round < 12; ++round) last.Add(round);
    std::string text;
    for (std::uint64_t word : {last.a_, last.b_, last.c_, last.d_})
      for (int shift = 0; shift < 64; shift += 4) text += "0123456789abcdef"[word >> shift & 15];
    return text;
  }

 private:
  static constexpr std::uint64_t kOdd = 0x9e3779b97f4a7c15;  // 2^64 over the golden ratio
  std::uint64_t a_ = 1, b_ = 2, c_ = 3, d_ = 4;
};

}  // namespace caspar::detail
