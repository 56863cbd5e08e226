// Runs every CUDA pass on the shapes given as arguments, and compares it with the papers' equations.
// Each buffer is exactly as long as its tensor, so that AddressSanitizer sees any stray access.

#include <cstdio>
#include <random>

#include "cuda/launch.h"

using namespace tanhexp;
using Format = cuda::FORMAT;
using Real = Format::Real;
using Stored = Format::Stored;

constexpr double kTolerance = sizeof(Stored) == 2 ? 8e-3 : sizeof(Stored) == 4 ? 5e-6 : 1e-13;
constexpr double kSumTolerance = sizeof(Real) == 4 ? 1e-5 : 1e-13;
std::mt19937 generator;
Real draw() { return std::uniform_real_distribution<Real>(-2, 2)(generator); }

void check(Stage stage, Fusion fusion, Geometry shape, int64_t gap, int in_offset, int out_offset, int sms) {
  const int64_t pitch = shape.width() + gap, length = shape.outer * pitch - gap;
  Problem p{stage, fusion, {}, shape};
  std::vector<Stored> tensors[5];
  for (int k = 0; k < 5; ++k) {
    const int offset = k < 3 ? in_offset : out_offset;
    tensors[k].resize(offset + length);
    for (Stored& element : tensors[k])
      element = Format::part(Format::round(std::array{draw(), Real()}.data()), 0);
    (k < 3 ? p.inputs[k] : p.outputs[k - 3]) = {tensors[k].data() + offset, pitch};
  }
  std::vector<Real> values[8], totals[kMaxSums], scratch;
  for (int k = 0;
       ChannelValue* v : {&p.alpha, &p.a, &p.bias, &p.weight, &p.mean, &p.var, &p.dbias, &p.dweight}) {
    for (int64_t c = 0; c < shape.channels; ++c) values[k].push_back(v == &p.var ? 3 + draw() : draw() / 2);
    *v = {values[k++].data(), 1, 0};
  }
  for (int k = 0; k < kMaxSums; ++k) totals[k].assign(shape.channels, NAN), p.totals[k] = totals[k].data();
  const auto allocate = [&](size_t bytes) {
    return scratch.assign(bytes / sizeof(Real), NAN), scratch.data();
  };
  cuda::run_in<Format>(p, {nullptr, sms, allocate});

  const size_t input_bytes = shape.outer * shape.width() * sizeof(Stored);
  if (input_bytes > 16384u * sms && shape.per_channel() > 8 && scratch.size() * sizeof(Real) >= input_bytes) {
    std::printf("stage %d, fusion %d: the partial sums are as large as the input\n", int(stage), int(fusion));
    std::exit(1);
  }

  const auto expect = [&](double actual, double expected, double error) {
    if (std::abs(actual - expected) <= error) return;
    std::printf("stage %d, fusion %d: %g, expected %g\n", int(stage), int(fusion), actual, expected);
    std::exit(1);
  };
  const bool norm = fusion >= Fusion::kNorm, residual = fusion == Fusion::kNormResidual,
             gated = fusion == Fusion::kGate;
  for (int64_t c = 0, n = shape.per_channel(); c < shape.channels; ++c) {
    const auto of = [&](const ChannelValue& v) -> double { return v.at<Real>(c); };
    double sums[kMaxSums] = {}, magnitudes[kMaxSums] = {};
    std::vector<double> outputs, terms;
    for (int64_t i = 0; i < n; ++i) {
      const int64_t index = i / shape.inner * pitch + c * shape.inner + i % shape.inner;
      const auto at = [&](const Operand& t) -> double {
        return Format::widen(static_cast<Stored*>(t.data)[index]);
      };
      const double x = at(p.inputs[0]), second = at(p.inputs[1]), g = at(p.inputs[1 + (gated || residual)]);
      const double xhat = (x - of(p.mean)) / std::sqrt(of(p.var)),
                   scale = of(p.weight) / std::sqrt(of(p.var));
      const double z = (norm ? xhat * of(p.weight) : x) + (norm || fusion == Fusion::kBias) * of(p.bias) +
                       residual * second;
      const double u = std::exp(of(p.alpha) * z), t = std::tanh(u + of(p.a)),
                   s = std::pow(std::cosh(u + of(p.a)), -2);
      const double up = gated ? second : 1, dz = g * up * (t + of(p.alpha) * z * u * s);
      if (stage == Stage::kForward) {
        outputs = {z * t * up};
      } else if (stage == Stage::kMoments) {
        terms = {x / n, x * x / n};
      } else if (stage == Stage::kNormDxFromGrad || stage == Stage::kNormDxFromDz) {
        outputs = {scale * ((stage == Stage::kNormDxFromDz ? second : dz) -
                            (of(p.dbias) + xhat * of(p.dweight)) / n)};
      } else {
        outputs = {norm ? dz * scale : dz, gated ? g * z * t : dz}, terms = {dz, dz * xhat};
        outputs.resize(1 + (gated || norm)), terms.resize(norm ? 2 : fusion == Fusion::kBias);
        if (stage == Stage::kLearningBackward)
          terms.insert(terms.end(), {g * up * z * z * u * s, g * up * z * s});
      }
      for (int k = 0; double y : outputs)
        expect(at(p.outputs[k++]), y, kTolerance * std::abs(y) + kSumTolerance / 2);
      for (int k = 0; double term : terms) sums[k] += term, magnitudes[k++] += std::abs(term);
    }
    if (stage == Stage::kMoments) sums[1] -= sums[0] * sums[0];
    for (size_t k = 0; k < terms.size(); ++k)
      expect(totals[k][c], sums[k], kSumTolerance * (magnitudes[k] + 0.5));
  }
}

// Arguments: outer, channels, inner, the gap between rows, the inputs' and outputs' offsets, multiprocessors.
int main(int, char** argv) {
  const auto number = [&](int i) { return std::atoi(argv[i]); };
  const auto run = [&](Stage stage, Fusion fusion) {
    check(stage, fusion, {number(1), number(2), number(3)}, number(4), number(5), number(6), number(7));
  };
  for (Fusion fusion : {Fusion::kNone, Fusion::kBias, Fusion::kGate, Fusion::kNorm, Fusion::kNormResidual}) {
    for (Stage stage : {Stage::kForward, Stage::kBackward, Stage::kLearningBackward}) run(stage, fusion);
  }
  for (Stage stage : {Stage::kNormDxFromGrad, Stage::kNormDxFromDz, Stage::kMoments})
    run(stage, Fusion::kNorm);
  std::puts("ok");
}
