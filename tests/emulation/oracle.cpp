#include "oracle.h"

#include <algorithm>
#include <cmath>

namespace oracle {
namespace {

// What docs/accuracy.md allows the halves: u and t relatively, and s absolutely until t is exactly 1.
constexpr Exact kHalfError = 5e-5L, kHalfSech2Error = 1e-4L, kSaturated = 9.02L;

// exp() of this is too large or too small for any dtype to tell from its limit, and its cube still fits
// Exact.
constexpr Exact kFarExponent = 3000;

Exact epsilon;  // Each operation below may round by this much of its operands.

Bounded operator+(Bounded a, Bounded b) {
  return {a.value + b.value, a.error + b.error + epsilon * (std::abs(a.value) + std::abs(b.value))};
}

Bounded operator-(Bounded a, Bounded b) { return a + Bounded{-b.value, b.error}; }

Bounded operator*(Bounded a, Bounded b) {
  const Exact product = a.value * b.value;
  return {product, (std::abs(a.value) + a.error) * b.error + std::abs(b.value) * a.error +
                       epsilon * std::abs(product)};
}

Bounded operator*(Exact a, Bounded b) { return Bounded{a} * b; }

Exact sech2(Exact z) {
  if (std::abs(z) > kFarExponent) return 0;
  const Exact sech = 1 / std::cosh(z);
  return sech * sech;
}

// f(x) = x * g(alpha * x), with g(p) = tanh(exp(p) + a).
class Formula {
 public:
  Formula(Bounded x, Exact alpha, Exact a, const Precision& precision, bool relative_sech2)
      : x_(x), alpha_(alpha) {
    const Exact function_error = precision.stores_halves ? kHalfError : 4 * epsilon;
    const auto flushed = [&](Exact value) { return value < 8 * precision.smallest_normal ? value : 0; };
    const Bounded p = alpha * x;
    const Exact u = std::exp(std::clamp(p.value, -kFarExponent, kFarExponent));
    u_ = {u, u * (function_error + (std::abs(p.value) < kFarExponent ? p.error : 0)) + flushed(u)};

    const Bounded z = u_ + Bounded{a};
    const Exact t = std::tanh(z.value), s = sech2(z.value);
    const Exact nearest = std::max<Exact>(0, std::abs(z.value) - z.error), steepest = sech2(nearest);
    Exact s_error = steepest * (2 * z.error + 2 * function_error + 4 * epsilon * nearest) + flushed(s);
    if (precision.stores_halves && !relative_sech2) s_error += nearest < kSaturated ? kHalfSech2Error : s;
    const Bounded tanh{t, steepest * z.error + function_error * std::abs(t)}, slope{s, s_error};
    tanh_ = {tanh, slope, -2 * tanh * slope, (4 * tanh * tanh - 2 * slope) * slope};
  }

  // The n-th derivative in x, differentiated `in_a` more times in a.
  Bounded derivative(int n, int in_a = 0) const {
    return x_ * term(n, n, in_a) + n * term(n - 1, n - 1, in_a);
  }

  Bounded derivative_in_alpha(int n) const {
    return x_ * (x_ * term(n, n + 1) + 2 * n * term(n - 1, n)) + n * (n - 1) * term(n - 2, n - 1);
  }

 private:
  // alpha^power times the n-th derivative of g, by Faà di Bruno's formula.
  Bounded term(int power, int n, int in_a = 0) const {
    constexpr int kStirling[4][4] = {{1}, {0, 1}, {0, 1, 1}, {0, 1, 3, 1}};
    if (power < 0) return {};
    Bounded sum = n == 0 ? tanh_[in_a] : Bounded{}, u_power = u_;
    for (int k = 1; k <= n; ++k, u_power = u_power * u_) {
      sum = sum + kStirling[n][k] * u_power * tanh_.at(k + in_a);
    }
    for (int i = 0; i < power; ++i) sum = alpha_ * sum;
    return sum;
  }

  Bounded x_, u_;
  Exact alpha_;
  std::array<Bounded, 4> tanh_;  // And its derivatives.
};

}  // namespace

Expected expected(const Description& pass, const Precision& precision, const Arguments& given,
                  const std::array<Exact, 3>& inputs) {
  epsilon = precision.epsilon;
  Expected result;
  const auto output = [&](Bounded value) { result.outputs.at(result.output_count++) = value; };
  const auto term = [&](Bounded value) { result.terms.at(result.term_count++) = value; };

  const Bounded x{inputs[0]}, second{inputs[1]}, grad{inputs[1 + (pass.gate || pass.residual)]};
  const Exact inverse = 1 / std::sqrt(given.var + given.eps);
  const Bounded inverse_deviation{inverse, 2 * epsilon * inverse}, scale = given.weight * inverse_deviation;
  const Bounded normalised = (x - Bounded{given.mean}) * inverse_deviation;
  const auto through_statistics = [&] {
    const Bounded factor = given.sums_are_weighted ? inverse_deviation : scale;
    return 1 / given.count * factor * (Bounded{given.dz_sum} + given.dz_normalised_sum * normalised);
  };
  if (pass.kind == Description::kDxFromDz) {
    output((given.dz_is_scaled ? second : second * scale) - through_statistics());
    return result;
  }

  Bounded z = pass.norm ? given.weight * normalised : x;
  if (pass.norm || pass.bias) z = z + Bounded{given.bias};
  if (pass.residual) z = z + second;
  result.overflows = z.error > 0 && std::abs(z.value) + z.error > precision.largest;
  const int highest_order = pass.order + (pass.kind != Description::kForward);
  const Formula f(z, given.alpha, given.a, precision, highest_order > 1);
  const Bounded up = pass.gate ? second : Bounded{1};
  if (pass.kind == Description::kForward) {
    output(f.derivative(pass.order) * up);
    if (pass.copies_x) output(x);
    return result;
  }

  const Bounded dz = f.derivative(pass.order + 1) * up * grad;
  if (pass.kind == Description::kDxFromGrad) {
    output(dz * scale - through_statistics());
    return result;
  }
  if (!pass.norm || pass.residual) output(dz);
  if (pass.writes_dx) output(dz * scale);
  if (pass.gate) output(f.derivative(pass.order) * grad);
  if (pass.bias || pass.norm) term(dz);
  if (pass.norm) {
    term(dz * normalised);
    // This sum is divided by the deviation only at the end.
    result.overflows |=
        std::abs(dz.value * (x.value - given.mean)) + dz.error * std::abs(x.value) > precision.largest;
  }
  if (pass.learns) {
    term(f.derivative_in_alpha(pass.order) * up * grad);
    term(f.derivative(pass.order, 1) * up * grad);
  }
  return result;
}

Standard standard(Exact x) {
  const Exact p = std::clamp(x, -kFarExponent, kFarExponent), u = std::exp(p), t = std::tanh(u);
  const Exact rest = p * u * sech2(u);
  return {std::max(x, p) * t, t + rest, t + std::abs(rest)};
}

}  // namespace oracle
