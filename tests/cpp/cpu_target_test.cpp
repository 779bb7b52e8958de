// What the interpreter cannot vouch for: faults, long sums, threads and the compiler's failures.
#include <gtest/gtest.h>

#include <cmath>
#include <numeric>
#include <random>

#include "cpu_rig.h"
#include "support/error.h"
#include "testing/builder.h"
#include "testing/messages.h"

namespace ferrite::testing {
namespace {

using enum DType;

void run(const LoopNest& nest, std::vector<void*> buffers, bool report_faults = true) {
  static const auto target = make_cpu_target(test_compiler(), test_pool(), test_isa());
  run_nest(*target, nest, std::move(buffers), report_faults);
}

// With a width of 1 the ids fill a pack; otherwise each is a scalar.
LoopNest lookup(int64_t count, int64_t width, int64_t size) {
  Builder b(width == 1 ? std::vector<Expr>{count} : std::vector<Expr>{count, width});
  const Expr id = b.checked(b.load(I64, b.axis(0)), size);
  b.store(F32, b.point(), b.load(F32, id * width + b.point() - b.axis(0) * width));
  return b.finish();
}

TEST(CpuFaults, TheFirstBadIndexIsNamed) {
  for (const int64_t width : {1, 3}) {
    std::vector<int64_t> ids(100'000, 4);
    ids[50'001] = 7;
    ids[99'999] = -(int64_t{1} << 40);
    std::vector<float> table(5 * width), out(ids.size() * width);
    const LoopNest nest = lookup(std::ssize(ids), width, 5);
    const std::vector<void*> buffers{ids.data(), table.data(), out.data()};
    EXPECT_EQ(message_of<IndexError>([&] { run(nest, buffers); }),
              "index 7 is out of range for size 5");
    EXPECT_NO_THROW(run(nest, buffers, false));
  }
}

TEST(CpuFaults, AnEmptyTableIsNeverRead) {
  std::vector<int64_t> ids(3);
  std::vector<float> out(3);
  EXPECT_EQ(
      message_of<IndexError>([&] { run(lookup(3, 1, 0), {ids.data(), nullptr, out.data()}); }),
      "index 0 is out of range for size 0");
}

TEST(CpuFaults, DivisionByZeroIsAnErrorButNotInLanesPastTheEnd) {
  Builder b({3});
  const Value x = b.load(I32, b.point());
  const Value divisor =
      b.add({.kind = OpKind::CheckDivisor, .dtype = I32, .args = {x.id, kNoOp, kNoOp}});
  b.store(I32, b.point(), apply(OpKind::TruncDiv, x.like(INT32_MIN), divisor));
  std::vector<int32_t> divisors{2, -1, 1}, out(3);
  run(b.finish(), {divisors.data(), out.data()});
  EXPECT_EQ(out, (std::vector<int32_t>{INT32_MIN / 2, INT32_MIN, INT32_MIN}));
  divisors[2] = 0;
  EXPECT_NE(message_of<UserError>([&] {
              run(b.finish(), {divisors.data(), out.data()});
            }).find("division by zero"),
            std::string::npos);
}

// Added one after another in f32, these come out several percent wrong.
TEST(CpuSums, StayAccurateOnLongRows) {
  constexpr int64_t kLength = 1 << 22;
  for (const int64_t columns : {1, 3}) {
    Builder b({columns}, {kLength});
    const Value x = b.load(F32, b.column() * columns + b.row());
    b.store(F32, b.row(), b.reduce(Reducer::Sum, x));
    std::vector<float> xs(kLength * columns, 0.1F), sums(columns);
    run(b.finish(), {xs.data(), sums.data()});
    for (const float sum : sums) EXPECT_NEAR(sum / (double{0.1F} * kLength), 1, 5e-7);
  }
}

TEST(CpuSums, PrefixesStayAccurate) {
  constexpr int64_t kLength = 1 << 20;
  Builder b({}, {kLength});
  b.store(F32, b.point(), b.scan(Reducer::Sum, b.load(F32, b.point())));
  std::vector<float> xs(kLength, 0.1F), sums(kLength);
  run(b.finish(), {xs.data(), sums.data()});
  EXPECT_NEAR(sums.back() / (double{0.1F} * kLength), 1, 1e-7);
}

TEST(CpuAtomics, AddInTheOrderOfThePoints) {
  constexpr int64_t kCount = 4000, kWidth = 200, kRows = 5;
  Builder b({kCount, kWidth});
  const Expr id = b.checked(b.load(I64, b.axis(0)), kRows);
  b.atomic_add(id * kWidth + b.axis(1), b.load(F32, b.point()));

  std::mt19937 generator(1);
  std::vector<int64_t> ids(kCount);
  std::vector<float> terms(kCount * kWidth), sums(kRows * kWidth), expected(sums.size());
  for (int64_t& row : ids) row = static_cast<int64_t>(generator() % kRows);
  for (int64_t at = 0; at < terms.size(); ++at) {
    terms[at] = std::normal_distribution<float>()(generator);
    expected[ids[at / kWidth] * kWidth + at % kWidth] += terms[at];
  }
  run(b.finish(), {ids.data(), terms.data(), sums.data()});
  EXPECT_EQ(sums, expected);
}

TEST(CpuAtomics, AnIntegerOneYieldsTheOldValue) {
  constexpr int64_t kCount = 100'001;
  Builder b({kCount});
  const Value one = b.index(1);
  const Value ticket = b.add({.kind = OpKind::AtomicAdd,
                              .dtype = I64,
                              .args = {one.id, kNoOp, kNoOp},
                              .index = {0},
                              .ref = 1,
                              .stored = I64});
  b.store(I64, b.point(), ticket);
  std::vector<int64_t> tickets(kCount);
  int64_t counter = 5;
  run(b.finish(), {tickets.data(), &counter});
  EXPECT_EQ(counter, 5 + kCount);
  for (int64_t at = 0; at < kCount; ++at) ASSERT_EQ(tickets[at], 5 + at);
}

TEST(CpuThreads, AreUsedOnlyWhereTheWorkPays) {
  const auto target = make_cpu_target(test_compiler(), test_pool());
  const auto tasks = [&](int64_t count) {
    Builder b({count});
    b.store(F32, b.point(), apply(OpKind::Neg, b.load(F32, b.point())));
    const LoopNest nest = b.finish();
    return target->emit({nest, target->tilings(nest, {}).front()}, {}, "negate").tasks.constant();
  };
  EXPECT_EQ(tasks(10'000), 1);
  EXPECT_GE(tasks(1'000'000), 3);
}

TEST(CpuThreads, ShareAScatterOnlyAlongAnAxisThatKeepsThemApart) {
  constexpr int64_t kSide = 768;
  const auto target = make_cpu_target(test_compiler(), test_pool(), test_isa());
  // Ones are added, so every order gives the same sums, and a race would lose some.
  const auto tasks = [&](int64_t id_stride, int64_t row_stride, int64_t column_stride) {
    Builder b({kSide, kSide});
    const Value id = b.load(I64, column_stride == 0 ? b.point() : b.axis(0));
    const Expr offset =
        b.checked(id, 2) * id_stride + b.axis(0) * row_stride + b.axis(1) * column_stride;
    b.atomic_add(offset, b.index(1).to(F32));
    const LoopNest nest = b.finish();
    std::vector<int64_t> ids(kSide * kSide, 1);
    std::vector<float> sums(2 * kSide + 1);
    run_nest(*target, nest, {ids.data(), sums.data()});
    EXPECT_EQ(std::accumulate(sums.begin(), sums.end(), 0.0), kSide * kSide);
    return target->emit({nest, target->tilings(nest, {}).front()}, {}, "add").tasks.constant();
  };
  EXPECT_GT(tasks(kSide, 0, 1), 1);
  EXPECT_GT(tasks(1, 2, 0), 1);
  EXPECT_EQ(tasks(1, 1, 0), 1);
  EXPECT_EQ(tasks(1, 1, 1), 1);
}

TEST(CpuCompiler, AMissingOneIsNamed) {
  const auto target = make_cpu_target({"/absent/g++"}, {});
  for (const std::string& message : {message_of<UserError>([&] { target->fingerprint(); }),
                                     message_of<UserError>([&] { target->build(""); })}) {
    EXPECT_NE(message.find("/absent/g++"), std::string::npos) << message;
    EXPECT_NE(message.find("CXX"), std::string::npos) << message;
  }
}

TEST(CpuCompiler, AFailedBuildQuotesIt) {
  const auto target = make_cpu_target(test_compiler(), {});
  const std::string message = message_of<UserError>([&] { target->build("#error out of ink\n"); });
  EXPECT_NE(message.find("out of ink"), std::string::npos) << message;
}

TEST(CpuCompiler, TheFingerprintTellsInstructionSetsApart) {
  const auto fingerprint = [](const cpu::Isa& isa) {
    return make_cpu_target(test_compiler(), {}, isa)->fingerprint();
  };
  EXPECT_NE(fingerprint({"one", 16, {}}), fingerprint({"another", 16, {}}));
  EXPECT_NE(fingerprint({"one", 16, {}}), fingerprint({"one", 16, {"-g"}}));
}

}  // namespace
}  // namespace ferrite::testing
