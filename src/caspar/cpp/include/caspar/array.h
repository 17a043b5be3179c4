// Numbers with a shape, row by row. Values go in and come out as these.
#pragma once
#include <initializer_list>
#include <ostream>

#include "detail/containers.h"

namespace caspar {

class Array {
 public:
  // A copy of a number, or of any nest of ranges, Eigen's matrices and Eigen's quaternions.
  template <class T, std::enable_if_t<detail::kHoldsNumbers<T>, int> = 0>
  Array(const T &numbers, Place place = Place::Here()) : shape_(detail::Flatten(numbers, values_, place)) {}
  Array(std::initializer_list<double> numbers) : values_(numbers), shape_{size()} {}
  Array(std::initializer_list<std::initializer_list<double>> rows, Place place = Place::Here())
      : shape_(detail::Flatten(rows, values_, place)) {}

  static Array Full(const Shape &shape, double value, Place place = Place::Here()) {
    Array array(value);
    for (Size length : shape)
      if (length < 0) throw Error("A shape cannot be " + detail::Text(shape), place);
    array.values_.assign(static_cast<std::size_t>(detail::Count(shape)), value), array.shape_ = shape;
    return array;
  }
  static Array Zeros(const Shape &shape, Place place = Place::Here()) { return Full(shape, 0, place); }

  // A copy of numbers that lie row by row.
  template <class T>
  static Array From(const T *numbers, const Shape &shape, Place place = Place::Here()) {
    Array array = Zeros(shape, place);
    array.values_.assign(numbers, numbers + array.size());
    return array;
  }

  const Shape &shape() const { return shape_; }
  Size size() const { return static_cast<Size>(values_.size()); }
  double *data() { return values_.data(); }
  const double *data() const { return values_.data(); }
  const std::vector<double> &values() const { return values_; }

  double operator()(Size i, Place place = Place::Here()) const { return data()[Offset({i}, place)]; }
  double operator()(Size i, Size j, Place place = Place::Here()) const { return data()[Offset({i, j}, place)]; }
  double operator[](detail::Placed<Size> i) const { return (*this)(i.value, i.place); }

  // Row i, with one axis less.
  Array row(Size i, Place place = Place::Here()) const {
    if (shape_.empty() || i < 0 || i >= shape_[0]) throw OutOfRange({i}, place);
    const Shape rest(shape_.begin() + 1, shape_.end());
    return From(data() + i * detail::Count(rest), rest);
  }

  // Into a container with as many axes. What can be resized is.
  template <class T>
  void CopyTo(T &&container, Place place = Place::Here()) const {
    if (detail::Nest<detail::Plain<T>>::kRank != shape_.size())
      throw Error("The container does not have the axes of shape " + detail::Text(shape_), place);
    const double *next = data();
    detail::Fill(container, shape_.data(), next, place);
  }
  template <class T>
  T As(Place place = Place::Here()) const {
    T container{};
    CopyTo(container, place);
    return container;
  }

  friend std::ostream &operator<<(std::ostream &out, const Array &array) {
    if (array.shape_.empty()) return out << array.values_[0];
    out << '[';
    for (Size i = 0; i < array.shape_[0]; ++i) out << (i ? ", " : "") << array.row(i);
    return out << ']';
  }

 private:
  Size Offset(std::initializer_list<Size> index, Place place) const {
    if (index.size() != shape_.size()) throw OutOfRange(index, place);
    Size offset = 0;
    const Size *length = shape_.data();
    for (Size i : index) {
      if (i < 0 || i >= *length) throw OutOfRange(index, place);
      offset = offset * *length++ + i;
    }
    return offset;
  }
  Error OutOfRange(const Shape &index, Place place) const {
    return Error("The index " + detail::Text(index) + " does not fit the shape " + detail::Text(shape_), place);
  }

  std::vector<double> values_;
  Shape shape_;
};

}  // namespace caspar
