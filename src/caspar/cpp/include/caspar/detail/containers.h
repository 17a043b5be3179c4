// Reading and filling the standard library's containers and Eigen's, which are known by their members alone.
#pragma once
#include <cstddef>
#include <iterator>
#include <string>
#include <type_traits>
#include <vector>

#include "../error.h"

namespace caspar {

using Size = std::ptrdiff_t;
using Shape = std::vector<Size>;

namespace detail {

inline Size Count(const Shape &shape) {
  Size count = 1;
  for (Size length : shape) count *= length;
  return count;
}

inline std::string Text(const Shape &shape) {
  std::string text;
  for (Size length : shape) text += (text.empty() ? "" : ", ") + std::to_string(length);
  return "(" + text + ")";
}

template <template <class> class Member, class T, class = void>
struct Has : std::false_type {};
template <template <class> class Member, class T>
struct Has<Member, T, std::void_t<Member<T>>> : std::true_type {};

template <class T> using Plain = std::remove_cv_t<std::remove_reference_t<T>>;
template <class T> using ItemOf = Plain<decltype(*std::begin(std::declval<const T &>()))>;
template <class T> using EntryOf = Plain<decltype(T::IsVectorAtCompileTime, std::declval<const T &>().eval()(0, 0))>;
template <class T> using CoefficientsOf = Plain<decltype(std::declval<const T &>().w(), std::declval<const T &>().coeffs())>;
template <class T> using Squaring = decltype(std::declval<const T &>().square());  // Eigen's arrays have it, and its matrices do not
template <class T> using Resizing = decltype(std::declval<T &>().resize(0));

template <class T> constexpr bool kIsMatrix = Has<EntryOf, T>::value;
template <class T> constexpr bool kIsQuaternion = Has<CoefficientsOf, T>::value;
template <class T> constexpr bool kIsRange = Has<ItemOf, T>::value && !kIsMatrix<T>;

// The type of a nest's innermost entries, and its number of axes.
template <class T, class = void>
struct Nest {
  using Leaf = T;
  static constexpr int kRank = 0;
};
template <class T>
struct Nest<T, std::enable_if_t<kIsRange<T>>> {
  using Leaf = typename Nest<ItemOf<T>>::Leaf;
  static constexpr int kRank = 1 + Nest<ItemOf<T>>::kRank;
};
template <class T>
struct Nest<T, std::enable_if_t<kIsMatrix<T>>> {
  using Leaf = EntryOf<T>;
  static constexpr int kRank = T::IsVectorAtCompileTime ? 1 : 2;
};
template <class T>
struct Nest<T, std::enable_if_t<kIsQuaternion<T>>> : Nest<CoefficientsOf<T>> {};

template <class T> using LeafOf = typename Nest<T>::Leaf;
template <class T> constexpr bool kHoldsNumbers = std::is_arithmetic_v<LeafOf<T>> && !std::is_same_v<LeafOf<T>, char>;

inline void Agree(Size &length, Size found, Place place) {
  if (length >= 0 && length != found)
    throw Error("The rows of a container must be equally long; got " + std::to_string(length) + " and " + std::to_string(found), place);
  length = found;
}

template <class Leaf, class T>
void Append(const T &x, Size *lengths, std::vector<Leaf> &leaves, Place place) {
  if constexpr (kIsQuaternion<T>) {
    Append(x.coeffs(), lengths, leaves, place);
  } else if constexpr (kIsMatrix<T>) {
    const auto &matrix = x.eval();
    Agree(lengths[0], T::IsVectorAtCompileTime ? matrix.size() : matrix.rows(), place);
    if constexpr (!T::IsVectorAtCompileTime) Agree(lengths[1], matrix.cols(), place);
    for (Size i = 0; i < matrix.rows(); ++i)
      for (Size j = 0; j < matrix.cols(); ++j) leaves.push_back(static_cast<Leaf>(matrix(i, j)));
  } else if constexpr (kIsRange<T>) {
    Agree(lengths[0], std::distance(std::begin(x), std::end(x)), place);
    if constexpr (std::is_same_v<ItemOf<T>, Leaf>) leaves.insert(leaves.end(), std::begin(x), std::end(x));
    else for (const ItemOf<T> &item : x) Append(item, lengths + 1, leaves, place);
  } else {
    leaves.push_back(static_cast<Leaf>(x));
  }
}

// List a nest's entries row by row, and return its shape.
template <class Leaf, class T>
Shape Flatten(const T &x, std::vector<Leaf> &leaves, Place place) {
  Shape shape(Nest<T>::kRank, -1);
  Append(x, shape.data(), leaves, place);
  for (Size &length : shape) length = length < 0 ? 0 : length;
  return shape;
}

// The reverse, for a shape with the nest's number of axes.
template <class T>
void Fill(T &x, const Size *lengths, const double *&next, Place place) {
  if constexpr (kIsQuaternion<T>) {
    Fill(x.coeffs(), lengths, next, place);
  } else if constexpr (kIsMatrix<T>) {
    const bool row = T::IsVectorAtCompileTime && T::RowsAtCompileTime == 1;
    Size rows = row ? 1 : lengths[0], columns = !T::IsVectorAtCompileTime ? lengths[1] : row ? lengths[0] : 1;
    if constexpr (std::is_same_v<T, typename T::PlainObject>)
      x.resize(T::RowsAtCompileTime < 0 ? rows : x.rows(), T::ColsAtCompileTime < 0 ? columns : x.cols());
    Agree(rows, x.rows(), place), Agree(columns, x.cols(), place);
    for (Size i = 0; i < rows; ++i)
      for (Size j = 0; j < columns; ++j) x(i, j) = static_cast<EntryOf<T>>(*next++);
  } else if constexpr (kIsRange<T>) {
    Size length = lengths[0];
    if constexpr (Has<Resizing, T>::value) x.resize(static_cast<std::size_t>(length));
    Agree(length, std::distance(std::begin(x), std::end(x)), place);
    for (auto &item : x) Fill(item, lengths + 1, next, place);
  } else {
    x = static_cast<T>(*next++);
  }
}

}  // namespace detail
}  // namespace caspar
