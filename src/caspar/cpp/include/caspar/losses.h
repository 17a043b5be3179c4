// Least squares, and the robust losses of a row's squared norm. A scale is in the residuals' units.
#pragma once
#include "functions.h"

namespace caspar {

class Loss {
 protected:
  Loss(const char *name, const detail::Operand &scale) : name_(name), scale_(scale.node) {
    if (scale_->kind == detail::Kind::kNumber && (!detail::IsFinite(scale_->number) || scale_->number <= 0))
      throw Error(std::string("The scale of ") + name + " must be positive and finite", scale.place);
  }

 private:
  friend Expr least_squares(const detail::Operand &, const Loss &);
  const char *name_;
  detail::NodePtr scale_;
};

// The scale is a number, a parameter, or one for each row.
#define CASPAR_LOSS(Name)                                                      \
  struct Name : Loss {                                                         \
    explicit Name(const detail::Operand &scale = 1.0) : Loss(#Name, scale) {}  \
  };
CASPAR_LOSS(Huber) CASPAR_LOSS(Cauchy) CASPAR_LOSS(SoftL1) CASPAR_LOSS(Tukey) CASPAR_LOSS(Graduated)
#undef CASPAR_LOSS

// Half the sum of the squares.
inline Expr least_squares(const detail::Operand &residuals) { return detail::Result("least_squares", {residuals.node}, {}, residuals.place); }

// Half the sum, over the first axis, of the loss of each row's squared norm.
inline Expr least_squares(const detail::Operand &residuals, const Loss &loss) {
  const Shape &shape = residuals.node->shape, &scales = loss.scale_->shape;
  if (!scales.empty() && (shape.empty() || scales != Shape{shape[0]}))
    throw Error("A loss needs one scale, or one for each row; got shapes " + detail::Text(shape) + " and " + detail::Text(scales), residuals.place);
  return detail::Result("least_squares", {residuals.node, loss.scale_}, {}, residuals.place, std::string("\"") + loss.name_ + "\"");
}

}  // namespace caspar
