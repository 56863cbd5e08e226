// Runs the CUDA passes on the host and compares them with the oracle. test_emulation.py gives the
// arguments, each as name=number. The driver prints the first wrong result and exits with 1.

#include <cstdio>
#include <map>
#include <random>
#include <string>

#include "cases.h"
#include "cuda/context.h"
#include "cuda/divisor.h"
#include "tensors.h"

using namespace tanhexp;
using oracle::Bounded;

namespace {

std::map<std::string, int64_t> options;
Type type, real, parameter;  // Of the full-size tensors, of the arithmetic, and of the per-channel tensors.
std::mt19937_64 generator;
const char* pass_name = "";

Exact draw(double low, double high) { return std::uniform_real_distribution(low, high)(generator); }

void require(bool holds, const char* what, int64_t index = 0, Exact actual = 0, Bounded expected = {}) {
  if (holds) return;
  std::printf("%s\n%s %ld: %.17Lg, expected %.17Lg within %Lg\n", pass_name, what, long{index}, actual,
              expected.value, expected.error);
  std::exit(1);
}

// `actual` was rounded to `stored`, and may have been flushed to zero before.
void expect(const char* what, int64_t index, Exact actual, Bounded expected, const Type& stored) {
  expected.error += stored.ulp(std::abs(expected.value) + expected.error) / 2 + 16 * real.smallest_normal;
  const bool may_overflow = std::abs(expected.value) + expected.error > stored.largest;
  const bool right = std::isnan(expected.value) ? std::isnan(actual)
                     : std::isinf(actual)       ? may_overflow
                                                : std::abs(actual - expected.value) <= expected.error;
  require(right, what, index, actual, expected);
}

// Returns the bytes of the partial sums.
template <class... Work>
size_t run(const Work&... work) {
  std::vector<unsigned char> scratch;
  const auto allocate = [&](size_t bytes) { return scratch.assign(bytes, 0xff), scratch.data(); };
  cuda::run(work..., {nullptr, static_cast<int>(options.at("multiprocessors")), allocate});
  return scratch.size();
}

// A total is rounded to the arithmetic type, and then to the parameter's.
void expect_rounded(const char* what, int64_t index, Exact actual, Bounded expected) {
  expected.error += real.ulp(std::abs(expected.value) + expected.error) / 2;
  if (std::isinf(actual) && std::abs(expected.value) + expected.error > real.largest) return;
  expect(what, index, actual, expected, parameter);
}

// The leading 16 bits are given, and any others are random.
Exact with_leading_bits(uint64_t leading) {
  const int others = 8 * type.bytes - 16;
  return type.decode(leading << others | (generator() & ((uint64_t{1} << others) - 1)));
}

// Half of them have any finite magnitude or are NaN, and half lie where exp() leaves the normal range or
// tanh() saturates.
Exact draw_extreme() {
  const Exact any = with_leading_bits(generator() % 65536), tail = std::log(real.largest) * draw(0.95, 1.2);
  const Exact chosen[] = {tail, -tail, draw(0, 4), draw(-20, 8), 0, type.largest, -type.largest, NAN};
  return generator() % 2 && !std::isinf(any) ? any : chosen[generator() % std::size(chosen)];
}

// Every pass on one shape.
class ShapeCheck {
 public:
  ShapeCheck() {
    for (int k = 0; k < kMaxInputs; ++k) {
      Tensor& input = inputs_.emplace_back(full_size(k == 0 ? "x" : k == 1 ? "second" : "third"));
      for (int64_t i = 0; i < shape_.elements(); ++i)
        input.set(i, k == 0 && extreme_ ? draw_extreme() : draw(-2, 2));
    }
    for (int64_t c = 0; extreme_ && c < shape_.channels; ++c) {
      alpha_.set(c, std::array{1.0, 0.0, -1.0, 4.0, -0.125, 100.0}[generator() % 6]);
      a_.set(c, std::array{0.0, 0.0, 0.5, -3.0, -1000.0}[generator() % 5]);
    }
  }

  void run_every_pass() {
    const PassArguments given{
        {alpha_.as_values(), a_.as_values()},
        {weight_.as_values(), bias_.as_values(), mean_.as_values(), var_.as_values(), kEps},
        {dz_sum_.as_values(), dz_normalised_sum_.as_values(), sums_are_weighted_, kCount},
        dz_is_scaled_,
        {running_mean_.as_values(), running_var_.as_values(), kMomentum}};
    for (const Case& each : cases_of(AllPasses{}, given)) check(each);
  }

  // Folds one total for each channel of each sample in every way, all in one launch.
  void run_folds() {
    pass_name = "folds";
    const int64_t samples = shape_.samples;
    Tensor terms(real, 1, samples * channels_);
    for (int64_t i = 0; i < samples * channels_; ++i) terms.set(i, draw(-1, 1));
    Tensor of_channels = per_channel(channels_), of_groups = per_channel(all_groups_),
           of_all = per_channel(1);
    const void* data = terms.operand().data;
    const ChannelValue one = ChannelValue::constant(1);
    run(Folds{real.dtype,
              3,
              {{data, {samples, channels_, 1}, one, of_channels.as_output()},
               {data, {1, groups_, group_size_, samples}, weight_.as_values(), of_groups.as_output()},
               {data, {1, 1, samples * channels_}, one, of_all.as_output()}}});

    const auto check = [&](const char* what, const Tensor& actual, int64_t count, auto result_of,
                           bool weighted) {
      std::vector<Bounded> sums(count);
      for (int64_t i = 0; i < samples * channels_; ++i) {
        const Exact term = terms[i] * (weighted ? weight_[i % channels_] : 1);
        sums[result_of(i)].value += term;
        sums[result_of(i)].error += (real.ulp(1) + 1e-14) * std::abs(term);
      }
      for (int64_t i = 0; i < count; ++i) expect_rounded(what, i, actual[i], sums[i]);
      require(actual.gaps_are_untouched(), "a gap was written");
    };
    check("sum of channel", of_channels, channels_, [&](int64_t i) { return i % channels_; }, false);
    check("sum of group", of_groups, all_groups_, [&](int64_t i) { return i / group_size_; }, true);
    check("sum of all", of_all, 1, [](int64_t) { return 0; }, false);
  }

 private:
  static constexpr double kEps = 0.125, kCount = 7, kMomentum = 0.25, kRunningStart = 2;

  Tensor full_size(const std::string& name) const {
    return {type, shape_.samples * shape_.outer, shape_.width(), options.at(name + "_gap"),
            options.at(name + "_offset")};
  }

  static Tensor per_channel(int64_t count) { return {parameter, count, 1, options.at("parameter_gap")}; }

  // The values are ones that the arithmetic type holds exactly.
  static Tensor drawn(int64_t count, double low, double high) {
    Tensor values = per_channel(count);
    for (int64_t i = 0; i < count; ++i) values.set(i, real.decode(real.encode(draw(low, high))));
    return values;
  }

  void check(const Case& each) {
    pass_name = each.name;
    Problem problem{type.dtype, shape_};
    problem.group_size = group_size_;
    std::vector<Tensor> outputs(each.outputs, full_size("output"));
    std::vector<Tensor> totals(each.sums, Tensor(real, shape_.samples, shape_.channels));
    std::vector<Tensor> rounded(each.sums, per_channel(shape_.samples * channels_));
    const int64_t absent_outputs = options.at("absent_outputs"), absent_totals = options.at("absent_totals");
    for (int k = 0; k < kMaxInputs; ++k) problem.inputs[k] = inputs_[k].operand();
    if (options.at("in_place") && each.outputs > 0) problem.inputs[0] = (outputs[0] = inputs_[0]).operand();
    for (int k = 0; k < each.outputs; ++k) {
      if (!(absent_outputs >> k & 1)) problem.outputs[k] = outputs[k].operand();
    }
    for (int k = 0; k < each.sums; ++k) {
      if (!(absent_totals >> k & 1)) problem.totals[k].wide = totals[k].operand().data;
      if (options.at("rounded_totals") >> k & 1) problem.totals[k].rounded = rounded[k].as_output();
    }
    const bool moments = each.description.kind == Description::kMoments;
    if (moments && updates_running_) {
      problem.totals[2].rounded = running_mean_.as_output();
      problem.totals[3].rounded = running_var_.as_output();
    }

    const size_t partial_bytes = run(each.pass, problem), allowance = 8192 * options.at("multiprocessors");
    require(partial_bytes <= std::max<size_t>(allowance, shape_.elements() * type.bytes / 4),
            "too many bytes of partial sums:", partial_bytes);
    for (const Tensor& output : outputs) require(output.gaps_are_untouched(), "a gap was written");

    for (int64_t n = 0; n < shape_.samples * shape_.channels; ++n) {
      const Channel channel{n / shape_.channels, n % shape_.channels};
      const std::vector<Bounded> sums =
          moments ? check_moments(channel) : check_elements(each, problem, outputs, channel);
      for (size_t k = 0; k < sums.size(); ++k) {
        if (problem.totals[k].wide) expect("total of channel", n, totals[k][n], sums[k], real);
        if (problem.totals[k].rounded.data)
          expect_rounded("rounded total of channel", n, rounded[k][n], sums[k]);
      }
    }
  }

  int64_t index_of(Channel channel, int64_t i) const {
    const int64_t row = channel.sample * shape_.outer + i / shape_.inner;
    return row * shape_.width() + channel.index * shape_.inner + i % shape_.inner;
  }

  // Returns the sums that the channel should have, or none if nothing is promised.
  std::vector<Bounded> check_elements(const Case& each, const Problem& problem,
                                      const std::vector<Tensor>& outputs, Channel channel) const {
    const int64_t c = channel.index, group = channel.sample * groups_ + c / group_size_;
    const oracle::Arguments arguments{alpha_[c],  a_[c],          bias_[c],
                                      weight_[c], mean_[group],   var_[group],
                                      kEps,       dz_sum_[group], dz_normalised_sum_[group],
                                      kCount,     dz_is_scaled_,  sums_are_weighted_};
    const oracle::Precision precision{real.ulp(1), real.smallest_normal, real.largest, type.bytes == 2};
    std::vector<Bounded> sums(each.sums);
    for (int64_t i = 0; i < shape_.per_channel(); ++i) {
      const int64_t index = index_of(channel, i);
      const oracle::Expected expected = oracle::expected(
          each.description, precision, arguments, {inputs_[0][index], inputs_[1][index], inputs_[2][index]});
      require(expected.output_count == each.outputs && expected.term_count == each.sums,
              "the oracle has other results");
      if (expected.overflows) return {};
      for (int k = 0; k < each.outputs; ++k) {
        if (problem.outputs[k].data)
          expect("output element", index, outputs[k][index], expected.outputs[k], type);
      }
      for (int k = 0; k < each.sums; ++k) {
        sums[k].value += expected.terms[k].value;
        sums[k].error += expected.terms[k].error + sum_error_ * std::abs(expected.terms[k].value);
      }
    }
    return sums;
  }

  std::vector<Bounded> check_moments(Channel channel) const {
    const int64_t count = shape_.per_channel();
    Exact mean = 0, var = 0, spread = 0;
    for (int64_t i = 0; i < count; ++i) mean += inputs_[0][index_of(channel, i)] / count;
    for (int64_t i = 0; i < count; ++i) {
      const Exact deviation = inputs_[0][index_of(channel, i)] - mean;
      var += deviation * deviation / count;
      spread = std::max(spread, std::abs(deviation));
    }
    // The sums are taken about one of the elements.
    const Exact mean_error = sum_error_ * spread, var_error = sum_error_ * (var + spread * spread);
    if (updates_running_) {
      const auto updated = [](Exact observed) {
        return (1 - kMomentum) * kRunningStart + kMomentum * observed;
      };
      const int64_t c = channel.index;
      expect_rounded("running mean", c, running_mean_[c], {updated(mean), mean_error + real.ulp(2)});
      expect_rounded("running variance", c, running_var_[c],
                     {updated(var * count / (count - 1)), var_error + real.ulp(2)});
    }
    return {{mean, mean_error}, {var, var_error}};
  }

  const Geometry shape_{options.at("outer"), options.at("channels"), options.at("inner"),
                        options.at("samples")};
  const int64_t group_size_ = options.at("group_size"), groups_ = shape_.channels / group_size_;
  const int64_t channels_ = shape_.channels, all_groups_ = shape_.samples * groups_;
  const bool extreme_ = options.at("extreme"), dz_is_scaled_ = generator() % 2;
  const bool sums_are_weighted_ = group_size_ > 1,
             updates_running_ = shape_.samples == 1 && shape_.per_channel() > 1;
  const Exact sum_error_ = real.bytes == 4 ? 4e-6 : 1e-14;
  std::vector<Tensor> inputs_;
  Tensor alpha_ = drawn(channels_, -1.5, 1.5), a_ = drawn(channels_, -1, 1);
  Tensor weight_ = drawn(channels_, -1, 1), bias_ = drawn(channels_, -1, 1);
  Tensor mean_ = drawn(all_groups_, -1, 1), var_ = drawn(all_groups_, 1, 5);
  Tensor dz_sum_ = drawn(all_groups_, -1, 1), dz_normalised_sum_ = drawn(all_groups_, -1, 1);
  Tensor running_mean_ = drawn(channels_, kRunningStart, kRunningStart), running_var_ = running_mean_;
};

// Prints the worst errors of the value and of df/dx at alpha = 1 and a = 0, in ulp. The inputs have every
// pattern of their leading 16 bits.
void print_worst_errors() {
  constexpr int kCount = 65536;
  Tensor x(type, 1, kCount), ones = x, value = x, slope = x, learned_slope = x;
  for (int i = 0; i < kCount; ++i) x.set(i, with_leading_bits(i)), ones.set(i, 1);
  if (type.bytes > 2) x.set(1, INFINITY), x.set(2, -INFINITY);
  const Coefficients standard{ChannelValue::constant(1), ChannelValue::constant(0)};
  const auto run_into = [&](const AnyPass& pass, Tensor& output) {
    run(pass, Problem{type.dtype, {1, 1, kCount}, {x.operand(), ones.operand()}, {output.operand()}});
  };
  run_into(Forward<Plain>{{standard}}, value);
  run_into(Backward<Plain, false>{{standard}}, slope);
  run_into(Backward<Plain, true>{{standard}}, learned_slope);

  Exact worst[2] = {};
  for (int i = 0; i < kCount; ++i) {
    const oracle::Standard exact = oracle::standard(x[i]);
    const auto note = [&](Exact& worst, Exact actual, Exact expected, Exact magnitude) {
      require(std::isnan(actual) == std::isnan(x[i]), "NaN at element", i, actual, {expected});
      if (actual == expected || std::isnan(actual)) return;
      // u may be flushed to zero below the normal range.
      const Exact flushed = x[i] < std::log(real.smallest_normal) * 0.999999 ? std::abs(magnitude) : 0;
      worst = std::max(worst, (std::abs(actual - expected) - flushed) / type.ulp(magnitude));
    };
    note(worst[0], value[i], exact.value, exact.value);
    for (const Tensor* each : {&slope, &learned_slope})
      note(worst[1], (*each)[i], exact.slope, exact.slope_magnitude);
  }
  std::printf("%.3Lf %.3Lf\n", worst[0], worst[1]);
}

// No tensor here is large enough to try the divisors on large numbers.
void check_divisors() {
  for (unsigned divisor = 1; divisor <= 256; ++divisor) {
    for (unsigned n = 0; n < 256; ++n) {
      const auto [quotient, remainder] = cuda::SmallDivisor(divisor).divide(n);
      require(quotient == n / divisor && remainder == n % divisor, "a wrong small division by", divisor);
    }
  }
  constexpr int64_t kLargest = std::numeric_limits<int64_t>::max();
  const auto of_any_length = [] { return static_cast<int64_t>(generator() >> (1 + generator() % 63)); };
  for (int i = 0; i < 100'000; ++i) {
    const int64_t near_power = (int64_t{1} << generator() % 63) + static_cast<int>(generator() % 3) - 1;
    const int64_t divisor = std::max<int64_t>(1, i % 2 ? of_any_length() : near_power);
    const int64_t last_multiple = kLargest / divisor * divisor;
    for (const int64_t n :
         {of_any_length(), divisor - 1, divisor, last_multiple - 1, last_multiple, kLargest}) {
      const auto [quotient, remainder] = cuda::Divisor(divisor).divide(n);
      require(quotient == n / divisor && remainder == n % divisor, "a wrong division by", divisor);
    }
  }
}

}  // namespace

int main(int count, char** arguments) {
  for (int i = 1; i < count; ++i) {
    const std::string argument = arguments[i];
    const size_t equals = argument.find('=');
    options[argument.substr(0, equals)] = std::stol(argument.substr(equals + 1));
  }
  type = kTypes[options.at("dtype")], real = type.arithmetic();
  parameter = kTypes[options.at("parameter_dtype")];
  generator.seed(options.at("seed"));
  cuda::exp2_direction = options.at("exp2_direction"), cuda::tanh_direction = options.at("tanh_direction");
  if (options.at("worst_errors")) {
    print_worst_errors();
  } else if (options.at("divisors")) {
    check_divisors();
  } else {
    ShapeCheck check;
    check.run_every_pass();
    check.run_folds();
  }
}
